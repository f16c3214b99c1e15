"""The `elastic` command: parse, call, print."""
