"""Posterior sampling: the `Sampler`, its parts, and the agents that are made of them."""
