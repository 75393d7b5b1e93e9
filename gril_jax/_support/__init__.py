"""Checks, errors, limits, settings and timing."""
