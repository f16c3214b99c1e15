# Prefer "Return" to "Returns". LoRA on a small chat model from the Hub, on a CPU. The data comes from:
#   python examples/docstring_rows.py demo
name: dpo
task: {type: dpo, beta: 0.1}
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 8, alpha: 16}
data: {train: [demo/preferences.jsonl], seq_len: 128, eval_fraction: 0.15}
train: {steps: 16, global_batch: 4, micro_batch: 2}
optimizer: {lr: 3e-4}
schedule: {type: linear, warmup: 2}
eval: {every: 16, generations: 2, max_new_tokens: 16}
deepspeed: {zero_optimization: {stage: 2}}
cluster: {max_workers: 2}
