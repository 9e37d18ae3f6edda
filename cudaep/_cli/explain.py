"""Show a model's inputs and outputs, and the tier that each of its loops gets, without running it."""

from __future__ import annotations

import argparse

from cudaep._cli import common
from cudaep._dtypes import describe
from cudaep._graph import printable


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    parser.add_argument("--source", action="store_true", help="add the generated code")


def run(arguments: argparse.Namespace) -> None:
    opened = common.open_model(arguments)
    session = opened.session
    explanation = session.explain(opened.feeds or None, source=arguments.source)
    for title, values in (
        ("Inputs", session.get_inputs()),
        ("Inputs with a default", session.get_overridable_initializers()),
        ("Outputs", session.get_outputs()),
    ):
        if values:
            print(f"{title}:")
        for x in values:
            spelled = describe(x.type, ("?" if size is None else size for size in x.shape)) if x.shape else x.type
            print(printable(f"  {x.name}: {spelled}"))
    print(explanation)
