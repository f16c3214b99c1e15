# RetNet with 2.65 billion parameters. Point data.train at your corpus.
name: retnet-2.7b
model:
  config:
    model_type: retnet
    architecture: classic
    vocab_size: 50257
    hidden_size: 2560
    num_hidden_layers: 32
    num_attention_heads: 10
  tokenizer: openai-community/gpt2
data: {train: [corpus/], seq_len: 2048}
train: {epochs: 4, global_batch: 84, micro_batch: 12, precision: bf16, activation_checkpointing: true}
optimizer: {lr: 6e-4, weight_decay: 0.05}
schedule: {warmup: 375}
eval: {every: 1000}
deepspeed: configs/deepspeed/zero2-auto.json
cluster: {max_workers: 7}
