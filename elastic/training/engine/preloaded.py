"""Importing this preloads a fork server, which can be given only the names of modules."""

from elastic.training.engine.preload import preload

preload(("gpt2", "llama", "bert", "t5"))
