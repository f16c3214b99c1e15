# BERT-large, with 336 million parameters. Point the data sets at your corpora.
name: bert-large
task: {type: bert, max_predictions_per_seq: 80}
model:
  config:
    model_type: bert
    vocab_size: 30522
    hidden_size: 1024
    num_hidden_layers: 24
    num_attention_heads: 16
    intermediate_size: 4096
  tokenizer: google-bert/bert-base-uncased
data:
  train:
    - {name: wikipedia, files: [corpus/wikipedia/]}
    - {name: books, files: [corpus/books/]}
  mixing: size
  seq_len: 512
train: {steps: 187000, global_batch: 1024, micro_batch: 16, precision: bf16}
optimizer: {lr: 2e-4, eps: 1e-6, weight_decay: 0.01, bias_correction: false}
schedule: {type: warmup_linear_decay_exp, warmup: 0.02, decay_rate: 0.99, decay_steps: 1000}
eval: {every: epoch}
checkpoint: {min_improvement: 0.01}
deepspeed: {zero_optimization: {stage: 1}}
cluster: {max_workers: 64}
