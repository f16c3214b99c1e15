# Which package does a docstring come from? A small encoder from the Hub, on a CPU. The data comes from:
#   python examples/docstring_rows.py demo
name: classify
task: {type: classify}
model: {name: sentence-transformers/all-MiniLM-L6-v2}
data: {train: [demo/labels.jsonl], seq_len: 64, eval_fraction: 0.15}
train: {epochs: 2, global_batch: 32, micro_batch: 16}
optimizer: {lr: 2e-4, weight_decay: 0.01}
schedule: {type: linear, warmup: 0.1}
eval: {every: epoch, metric: accuracy, mode: max}
deepspeed: {zero_optimization: {stage: 2}}
cluster: {max_workers: 2}
