"""What is trained: one file a recipe."""
