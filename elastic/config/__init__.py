"""The run config: its schema, and how it is read."""
