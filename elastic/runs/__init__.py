"""A run's folder: storage, lease, journal and metrics."""
