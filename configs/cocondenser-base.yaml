# coCondenser with 2,048 documents a step. Point data.train at the corpus to search. It starts from condenser-base:
#   elastic export runs/condenser-base --to exports/condenser-base
name: cocondenser-base
task: {type: cocondenser, n_head_layers: 2, skip_from: 6, late_mlm: true}
model: {name: ./exports/condenser-base}
data: {train: [corpus/], seq_len: 128}
train: {epochs: 8, global_batch: 2048, micro_batch: 32, precision: bf16}
optimizer: {lr: 1e-4, weight_decay: 0.01}
schedule: {type: linear, warmup: 0.1}
eval: {every: 500}
deepspeed: {zero_optimization: {stage: 1}}
cluster: {max_workers: 8}
