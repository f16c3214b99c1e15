# RetNet on two CPU cores. `make corpus` writes the text.
name: retnet-small
model:
  config: {model_type: retnet, hidden_size: 96, num_hidden_layers: 2, num_attention_heads: 4}
  tokenizer: bytes
data: {train: [demo/corpus.txt], seq_len: 64, eval_fraction: 0.05}
train: {steps: 300, global_batch: 16, micro_batch: 8}
optimizer: {lr: 5e-3, weight_decay: 0.05}
schedule: {warmup: 20}
eval: {every: 100}
deepspeed: configs/deepspeed/zero2-auto.json
cluster: {max_workers: 2}
