"""Recipes that learn from raw text, beside `causal_lm`."""
