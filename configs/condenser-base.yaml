# Condenser from BERT-base: 110 million parameters, and 14 million in the head. Point data.train at your corpus.
name: condenser-base
task: {type: condenser, n_head_layers: 2, skip_from: 6, late_mlm: true}
model: {name: google-bert/bert-base-uncased}
data: {train: [corpus/], seq_len: 128}
train: {epochs: 8, global_batch: 1024, micro_batch: 64, precision: bf16}
optimizer: {lr: 1e-4, weight_decay: 0.01}
schedule: {type: linear, warmup: 0.1}
eval: {every: 2000}
deepspeed: {zero_optimization: {stage: 1}}
cluster: {max_workers: 8}
