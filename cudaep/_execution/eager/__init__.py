"""The eager tier, which runs a graph operator by operator and defines the semantics."""
