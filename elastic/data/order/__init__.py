"""The order of the samples after an amendment. `plan.py` has the order that a run begins with."""
