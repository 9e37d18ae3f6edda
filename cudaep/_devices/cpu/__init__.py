"""The `cpu` device: NumPy for the eager tier, and generated C for the compiled tier."""
