# Check this file with `elastic check CONFIG`, then run it with `elastic train CONFIG`.
# The same command resumes it. Any key can be overridden: `elastic train CONFIG optimizer.lr=1e-4`.
# Relative paths are relative to the working directory.

name: my-run            # the run lives at <storage>/<name>
storage: runs           # a folder that every node shares, s3://... or gs://...
seed: 0

task:
  type: causal_lm       # sft, dpo, classify, seq2seq, mlm, bert, t5, condenser, cocondenser, or package.module:Class

model:
  # A small GPT with random weights, which needs no download.
  config: {model_type: gpt2, n_layer: 2, n_embd: 128, n_head: 4, n_positions: 256}
  tokenizer: bytes
  # To fine-tune instead, replace the two keys above with a Hub id or a folder:
  # name: HuggingFaceTB/SmolLM2-135M-Instruct
  # lora: {r: 16}

data:
  train: [data/train.txt]   # files, folders or globs: text, JSON Lines, JSON, CSV, Parquet or Arrow
  # eval: [data/held-out.txt]   # the default is a stable split of the training documents
  text_field: text          # the column that holds the text
  seq_len: 128

train:
  steps: 500            # or epochs; `elastic extend` makes a run longer later
  global_batch: 12      # samples in a step, at any number of workers
  micro_batch: 2        # samples in a forward pass; what one worker's memory must hold
  precision: fp32       # bf16 on a recent GPU

optimizer:
  lr: 1e-3              # about 2e-5 to fine-tune, or 2e-4 with LoRA
  weight_decay: 0.01

schedule:
  type: cosine          # constant, linear, wsd, inverse_sqrt, ...
  warmup: 0.05          # steps, or a ratio of the run

# The keys below may change between attempts. The keys above define the run.

eval:
  every: 100            # steps, or epoch

checkpoint:
  every: auto           # steps, a duration such as 10m, epoch, or auto
  keep_best: 1
  keep_last: 2

deepspeed:              # inline, or the path of a ds_config.json
  zero_optimization: {stage: 2}

cluster:
  min_workers: 1        # below this many, the run waits
  max_workers: 2

tracking:
  tensorboard: true     # written to <storage>/<name>/tensorboard
  wandb: false
  mlflow: false
