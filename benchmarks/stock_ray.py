"""The peer of `benchmarks.recovery`: stock Ray Train, with DeepSpeed's own checkpoints.

It takes an elastic config, so that the model, data, batch and precision are the same. Each rank appends a
line to `steps.jsonl` after each step, which is how the benchmark knows whom to kill and when it is back.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import ray
import ray.train
from ray.train.torch import TorchTrainer

SAVE_EVERY = 50


def train(config: dict) -> None:
    import deepspeed
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    context, settings = ray.train.get_context(), config["train"]
    rank, workers = context.get_world_rank(), context.get_world_size()
    passes = settings["global_batch"] // settings["micro_batch"] // workers
    torch.set_num_threads(settings["threads"])
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config["model"]["config"]))
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=config["optimizer"]["lr"]),
        config={
            "train_micro_batch_size_per_gpu": settings["micro_batch"],
            "gradient_accumulation_steps": passes,
            "gradient_clipping": 1.0,
            "steps_per_print": 10**9,
            # The default buckets are of 5e8 elements, which would cost this small model dearly.
            "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**6, "allgather_bucket_size": 10**6},
        },
    )
    step = 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            step = engine.load_checkpoint(folder)[1]["step"]

    text, length = Path(config["data"]["train"][0]).read_bytes(), config["data"]["seq_len"]
    blocks = torch.tensor(list(text[: len(text) // length * length])).view(-1, length)
    who = {"rank": rank, "pid": os.getpid(), "node_id": ray.get_runtime_context().get_node_id()}
    engine.train()
    with open(Path(config["storage"], "steps.jsonl"), "a", buffering=1) as log:
        while step < settings["steps"]:
            step += 1
            order = torch.Generator().manual_seed(step)
            chosen = torch.randint(len(blocks), (workers, passes, settings["micro_batch"]), generator=order)
            for indices in chosen[rank]:
                batch = blocks[indices].to(engine.device)
                loss = engine(input_ids=batch, labels=batch).loss
                engine.backward(loss)
                engine.step()
            log.write(json.dumps({"step": step, "time": time.time(), **who}) + "\n")
            if step % SAVE_EVERY == 0:
                with tempfile.TemporaryDirectory() as folder:
                    engine.save_checkpoint(folder, client_state={"step": step})
                    torch.distributed.barrier()
                    ray.train.report({"loss": loss.item()}, ray.train.Checkpoint.from_directory(folder))


def main() -> None:
    config = json.loads(Path(sys.argv[1]).read_text())
    least, most = config["cluster"]["min_workers"], config["cluster"]["max_workers"]
    ray.init(os.environ["RAY_ADDRESS"])
    TorchTrainer(
        train,
        train_loop_config=config,
        scaling_config=ray.train.ScalingConfig(num_workers=most if least == most else (least, most)),
        run_config=ray.train.RunConfig(
            name=config["name"],
            storage_path=config["storage"],
            failure_config=ray.train.FailureConfig(max_failures=config["cluster"]["max_failures"]),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
        ),
    ).fit()


if __name__ == "__main__":
    main()
