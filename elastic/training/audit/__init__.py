"""Catching a worker that computes wrongly, by having others compute the same thing."""
