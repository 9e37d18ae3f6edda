"""`numpy.random`."""
