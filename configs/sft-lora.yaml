# LoRA on a small chat model from the Hub, on a CPU. The data comes from:
#   python examples/docstring_chats.py demo/chats.jsonl
name: sft-lora
task: {type: sft, packing: true}
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 8, alpha: 16, dropout: 0.05}
data: {train: [demo/chats.jsonl], seq_len: 128, eval_fraction: 0.06}
train: {steps: 20, global_batch: 2, micro_batch: 1}
optimizer: {lr: 1e-3}
schedule: {type: cosine, warmup: 2}
eval: {every: 10}
checkpoint: {every: 5}
deepspeed: {zero_optimization: {stage: 2}}
cluster: {max_workers: 2}
