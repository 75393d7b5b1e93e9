"""What an agent is, what it is given to prepare with, and what it may ask of a class."""
