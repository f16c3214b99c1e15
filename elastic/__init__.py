"""Elastic training on Ray Train and DeepSpeed: an interrupted run is the same run."""
