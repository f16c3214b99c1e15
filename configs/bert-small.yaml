# BERT on two CPU cores. `make corpus` writes the text.
name: bert-small
task: {type: bert}
model:
  config:
    model_type: bert
    hidden_size: 64
    num_hidden_layers: 2
    num_attention_heads: 4
    intermediate_size: 128
    initializer_range: 0.08
    hidden_dropout_prob: 0.0
    attention_probs_dropout_prob: 0.0
  tokenizer: bytes
data: {train: [demo/corpus.txt], seq_len: 160, eval_fraction: 0.05}
train: {epochs: 10, global_batch: 16, micro_batch: 8}
optimizer: {lr: 3e-3, weight_decay: 0.01}
schedule: {type: warmup_linear_decay_exp, warmup: 0.1, decay_rate: 0.99, decay_steps: 8}
eval: {every: epoch}
checkpoint: {every: epoch, min_improvement: 0.01}
deepspeed: {zero_optimization: {stage: 2}}
cluster: {max_workers: 2}
