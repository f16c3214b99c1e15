"""Amending a run, in two halves.

A proposal does all that is slow and all that can be refused, while the run trains on: it checks the config
and the model, and tokenises. Settling it at a step is arithmetic, which the holder of the lease does between
two attempts.
"""
