"""Branches and loops, and the merging of what their paths leave in variables and objects."""
