"""Recording the sides of a comparison on the spot."""
