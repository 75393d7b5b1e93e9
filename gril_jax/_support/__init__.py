"""Checks, errors, limits, fingerprints and timing."""
