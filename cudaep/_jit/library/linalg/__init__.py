"""Products, and `numpy.linalg`."""
