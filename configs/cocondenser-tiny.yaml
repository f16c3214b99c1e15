# coCondenser from the smallest pretrained BERT, on two CPU cores. The data comes from:
#   python examples/docstring_rows.py demo
name: cocondenser-tiny
task: {type: cocondenser, n_head_layers: 1, skip_from: 1, new_head: true}
model: {name: google/bert_uncased_L-2_H-128_A-2}
data: {train: [demo/documents.jsonl], seq_len: 48, eval_fraction: 0.08}
train: {steps: 200, global_batch: 32, micro_batch: 16}
optimizer: {lr: 1e-3, weight_decay: 0.01}
schedule: {type: linear, warmup: 0.1}
eval: {every: 50}
deepspeed: {zero_optimization: {stage: 2}}
cluster: {max_workers: 2}
