"""The benchmark of published models. `__main__` says how to run it."""
