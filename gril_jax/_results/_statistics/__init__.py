"""Means, intervals and differences, and what they show about a result."""
