"""Primitives that are fast when mapped over many runs. Only these may differ by platform."""
