"""Read-only views of a run. Nothing here imports torch or Ray."""
