"""`elastic.Trainer`: a script's objects become a task, a config and a callback of the one loop."""
