"""The `cudaep` command. Each subcommand is a module with `configure(parser)` and `run(arguments)`."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

from cudaep._cli import bench, demo, doctor, explain, profile, run
from cudaep._errors import Error
from cudaep._graph import printable
from cudaep._version import __version__

_COMMANDS = {"run": run, "explain": explain, "profile": profile, "bench": bench, "demo": demo, "doctor": doctor}
_INTERRUPTED, _PIPE_CLOSED = 130, 141
"""What a shell reports for SIGINT and SIGPIPE."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _say("warning", message)
            _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except Error as error:
        _say("error", error)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more at exit, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    return 0


def _say(kind: str, message: object) -> None:
    print(f"cudaep: {kind}:", *map(printable, str(message).split()), file=sys.stderr)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse the arguments. Inputs may follow options too, which argparse's subcommands do not allow."""
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest:
        if "inputs" not in arguments or any(word.startswith("-") for word in rest):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        arguments.inputs = [*arguments.inputs, *rest]
    return arguments


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cudaep", description="Run ONNX models whose time goes into loops.")
    parser.add_argument("--version", action="version", version=f"cudaep {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="command")
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser
