"""Python's own operators, objects and functions."""
