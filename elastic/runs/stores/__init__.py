"""The kinds of storage behind a `Folder`: a filesystem, S3 and Google Cloud Storage."""
