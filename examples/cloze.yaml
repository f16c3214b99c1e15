# Run from the repository's root, where `examples.cloze` can be imported. `make corpus` writes the text.
name: cloze
task: {type: "examples.cloze:Cloze", width: 64}
model: {config: {vocab_size: 361}, tokenizer: bytes}
data: {train: [demo/corpus.txt], seq_len: 16, eval_fraction: 0.05}
train: {steps: 300, global_batch: 256, micro_batch: 64}
optimizer: {lr: 1e-2}
eval: {every: 100}
cluster: {max_workers: 2}
