"""Generating tokens with a published step decoder."""

from cudaep._generation.generator import Generator

__all__ = ["Generator"]
