# The data comes from:
#   python examples/docstring_rows.py demo
name: similarity
task: {type: "examples.similarity:Similarity"}
model: {name: google/bert_uncased_L-2_H-128_A-2}
data: {train: [demo/pairs.jsonl], seq_len: 64, eval_fraction: 0.1}
train: {epochs: 2, global_batch: 32, micro_batch: 16}
optimizer: {lr: 3e-4}
schedule: {type: linear, warmup: 0.1}
eval: {every: epoch, metric: pearson, mode: max}
