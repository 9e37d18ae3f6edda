"""`check_finite`: a taint analysis whose sources are the nodes that make NaN or an infinity."""

from cudaep._watch.finite.checked_run import CheckedGraph

__all__ = ["CheckedGraph"]
