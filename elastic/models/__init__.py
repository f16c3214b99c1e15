"""Model architectures, and how their weights start."""
