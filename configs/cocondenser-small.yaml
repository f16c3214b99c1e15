# coCondenser on two CPU cores. It starts from condenser-small:
#   elastic export runs/condenser-small --to exports/condenser-small
name: cocondenser-small
task: {type: cocondenser, n_head_layers: 1, skip_from: 1, late_mlm: true}
model: {name: ./exports/condenser-small}
data: {train: [demo/corpus.txt], seq_len: 64, eval_fraction: 0.05}
train: {steps: 300, global_batch: 16, micro_batch: 8}
optimizer: {lr: 5e-4, weight_decay: 0.01}
schedule: {type: linear, warmup: 0.1}
eval: {every: 100}
deepspeed: {zero_optimization: {stage: 2}}
cluster: {max_workers: 2}
