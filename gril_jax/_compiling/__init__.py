"""Devices, tracing and compiling, and the cache of compiled programs."""
