"""The problems that have a name, such as RiverSwim and the tiger."""
