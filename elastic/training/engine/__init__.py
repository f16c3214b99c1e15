"""Sharded training state on DeepSpeed. The only package that imports it."""
