"""One set of health rules over the three flows."""
