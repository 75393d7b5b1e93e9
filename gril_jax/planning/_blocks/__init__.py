"""Belief planning for large POMDPs, on the host, within blocks of states."""
