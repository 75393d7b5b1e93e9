"""Named classes."""
