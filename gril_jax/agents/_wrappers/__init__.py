"""Actors that stand around any other actor."""
