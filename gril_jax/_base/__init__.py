"""What every layer stands on: records and timelines, checks, errors, limits and files."""
