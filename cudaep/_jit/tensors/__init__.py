"""Immutable values of the model, with the types, the shapes and the indexing of NumPy."""
