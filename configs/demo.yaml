# What `make demo` trains: a small GPT on Python's reference text, which `make corpus` writes.
name: demo
storage: demo/runs
model:
  config: {model_type: gpt2, n_layer: 2, n_embd: 96, n_head: 4, n_positions: 64}
  tokenizer: bytes
data:
  train: [demo/corpus.txt]
  seq_len: 64
train: {steps: 400, global_batch: 24, micro_batch: 12}
optimizer: {lr: 4e-3, weight_decay: 0.01}
schedule: {type: cosine, warmup: 20}
eval: {every: 50}
checkpoint: {every: 25, keep_best: 2, keep_last: 2}
deepspeed: {zero_optimization: {stage: 2}}
cluster: {min_workers: 1, max_workers: 2}
