# T5 on two CPU cores. `make corpus` writes the text.
name: t5-small
task: {type: t5}
model:
  config:
    model_type: t5
    d_model: 64
    d_kv: 16
    d_ff: 128
    num_layers: 2
    num_heads: 4
    feed_forward_proj: gated-gelu
    dropout_rate: 0.0
  tokenizer: bytes
data: {train: [demo/corpus.txt], seq_len: 64, eval_fraction: 0.05}
train: {steps: 400, global_batch: 16, micro_batch: 8}
optimizer: {type: rms_adamw, lr: 0.02, eps: 1e-6}
schedule: {type: cosine, warmup: 40, start_lr: 0.01, final_lr: 1e-5}
eval: {every: 100}
deepspeed: {zero_optimization: {stage: 2}}
cluster: {max_workers: 2}
