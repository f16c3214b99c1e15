"""Imports that a process can do ahead of time, before it is forked into workers."""

import importlib
import os

from elastic.training.setup.allocator import huge_page_setting


def preload(*model_types: str) -> None:
    """Import the loop, and these models or modules. It starts no thread and does not initialise CUDA."""
    # Otherwise asking whether there is a GPU initialises the driver, which a fork cannot inherit.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    os.environ.update(huge_page_setting())
    import torch
    from transformers import CONFIG_MAPPING, MODEL_MAPPING

    from elastic.tasks.registry import BUILT_IN, task_class

    # DeepSpeed asks for the GPU's capabilities as it is imported.
    if not torch.cuda.is_available():
        importlib.import_module("elastic.training.worker")
        importlib.import_module("elastic.training.engine.adapter").import_what_start_up_would()
    for name in BUILT_IN:
        task_class(name)
    for model_type in model_types:
        if "." in model_type:
            importlib.import_module(model_type)
        elif model_type in CONFIG_MAPPING:
            MODEL_MAPPING.get(CONFIG_MAPPING[model_type], None)
    # The first random fill of a meta tensor, and the first optimizer, each import much of torch.
    torch.optim.SGD([torch.empty(1, device="meta").normal_()])
