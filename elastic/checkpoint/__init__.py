"""The checkpoint format: saving, loading and retention."""
