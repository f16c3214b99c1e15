"""Running a job on Ray. The only package that imports it."""
