"""Text from a model, made fit to compare and to show."""

from __future__ import annotations


def text(field: str | bytes) -> str:
    """A string field as `str`. Protobuf hands it over as bytes when it is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


def domain_name(field: str | bytes) -> str:
    return "" if field == "ai.onnx" else text(field)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
