"""The interpreter of Python's syntax tree, and its view of what lies outside the function."""
