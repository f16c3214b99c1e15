# T5 v1.1 base, with 248 million parameters, by the nanoT5 recipe. Point data.train at English C4.
name: t5-base
task: {type: t5}
model:
  config:
    model_type: t5
    vocab_size: 32128
    d_model: 768
    d_kv: 64
    d_ff: 2048
    num_layers: 12
    num_heads: 12
    feed_forward_proj: gated-gelu
    dropout_rate: 0.0
  tokenizer: google-t5/t5-small
data: {train: [corpus/], seq_len: 512}
train: {steps: 65536, global_batch: 128, micro_batch: 16, precision: bf16}
optimizer: {type: rms_adamw, lr: 0.02, eps: 1e-6, clip: 1.0}
schedule: {type: cosine, warmup: 10000, start_lr: 0.01, final_lr: 1e-5}
eval: {every: 2000}
deepspeed: {zero_optimization: {stage: 1}}
cluster: {max_workers: 8}
