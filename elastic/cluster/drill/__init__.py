"""`elastic drill`: train once undisturbed and once under faults, and compare."""
