"""Emission: from statements to source, with a dialect each for C and CUDA. No text of a model reaches it."""
