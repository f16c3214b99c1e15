"""Reading what other trainers save. Each format becomes a `Foreign`, whose tensors are not read yet."""
