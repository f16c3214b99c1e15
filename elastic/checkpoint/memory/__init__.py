"""Copies of the state in memory that outlives the workers. They are shortcuts, and are checked before use."""
