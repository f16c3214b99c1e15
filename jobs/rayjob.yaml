# A run on Kubernetes, with KubeRay 1.6. Never launched.
#
#   docker build -f jobs/Dockerfile -t registry.example.com/elastic:0.1.0 . && docker push registry.example.com/elastic:0.1.0
#   kubectl create configmap elastic-run --from-file=run.yaml
#   kubectl apply -f jobs/rayjob.yaml
#
# run.yaml needs `storage` and its data in a bucket that the service account may use.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: elastic
spec:
  entrypoint: sh /opt/elastic/jobs/kuberay-entrypoint.sh /etc/elastic/run.yaml cluster.device=gpu
  # Each retry is a new cluster, which goes on from storage. This is what replaces a dead head.
  backoffLimit: 20
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          # Keep this pod off spot machines, with your cluster's own label for them.
          serviceAccountName: elastic
          containers:
            - name: ray-head
              image: registry.example.com/elastic:0.1.0
              env:
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "600"}
                - {name: RAY_health_check_period_ms, value: "1000"}
                - {name: RAY_health_check_timeout_ms, value: "5000"}
                - {name: RAY_health_check_failure_threshold, value: "5"}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: run, mountPath: /etc/elastic}
          volumes:
            - name: run
              configMap: {name: elastic-run}
    workerGroupSpecs:
      # KubeRay replaces a pod that is lost. The run goes on with those that are left, and grows back.
      - groupName: gpu
        replicas: 8
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: elastic
            # An evicted pod drains its Ray node, and the run saves and leaves it within this time.
            terminationGracePeriodSeconds: 120
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: registry.example.com/elastic:0.1.0
                env:
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110"}
                resources:
                  requests: {cpu: "6", memory: 24Gi, nvidia.com/gpu: 1}
                  limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: 1}
