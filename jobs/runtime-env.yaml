# For `ray job submit --runtime-env`, on a cluster that was not started from configs/cluster.
env_vars:
  # `ray job stop` otherwise kills the driver 3 seconds after asking it to save.
  RAY_JOB_STOP_WAIT_TIME_S: "600"
