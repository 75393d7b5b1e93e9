"""What a class of environments is, to the rest of the package and to users."""
