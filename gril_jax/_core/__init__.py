"""Records, timelines and random streams; checks, errors, limits and settings."""
