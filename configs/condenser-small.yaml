# Condenser on two CPU cores, from random weights. `make corpus` writes the text.
name: condenser-small
task: {type: condenser, n_head_layers: 1, skip_from: 1, late_mlm: true}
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
data: {train: [demo/corpus.txt], seq_len: 64, eval_fraction: 0.05}
train: {steps: 400, global_batch: 16, micro_batch: 8}
optimizer: {lr: 1e-3, weight_decay: 0.01}
schedule: {type: linear, warmup: 0.1}
eval: {every: 200}
deepspeed: {zero_optimization: {stage: 2}}
cluster: {max_workers: 2}
