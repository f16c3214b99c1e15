"""Recipes that learn from answers, labels and preferences."""
