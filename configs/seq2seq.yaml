# Name a function from its docstring. LoRA on a small T5 from the Hub, on a CPU. The data comes from:
#   python examples/docstring_rows.py demo
name: seq2seq
task: {type: seq2seq, prefix: "name: ", max_target_len: 12, generate: true}
model:
  name: google-t5/t5-small
  lora: {r: 8, alpha: 16}
data: {train: [demo/names.jsonl], seq_len: 48, eval_fraction: 0.08}
train: {epochs: 1, global_batch: 16, micro_batch: 8}
optimizer: {lr: 3e-3}
schedule: {type: linear, warmup: 0.1}
eval: {every: epoch, metric: rougeL, mode: max, generations: 4}
deepspeed: {zero_optimization: {stage: 2}}
cluster: {max_workers: 2}
