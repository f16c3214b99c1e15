"""Warm starts: Ray's workers are forked from a process that has done the slow imports."""
