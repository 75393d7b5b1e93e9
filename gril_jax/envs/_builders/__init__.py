"""Classes from a user's arrays and functions."""
