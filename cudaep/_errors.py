"""The exceptions. Each class says who is at fault, and those that name the module `cudaep` are public."""

from typing import TypeVar


def printable(text: str) -> str:
    """A text with control codes, line breaks and the like spelled out, so that a terminal obeys none."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class Error(Exception):
    """The base of cudaep's errors. Its message is plain text, whatever a model's names hold.

    `node` is the path of the node at fault, `loop` that of the innermost loop around it, and `trip` that loop's trip,
    counted from 0. A run that was stopped has the outermost loop. Each is None where it does not apply.
    """

    __module__ = "cudaep"

    def __init__(
        self, *args: object, node: str | None = None, loop: str | None = None, trip: int | None = None
    ) -> None:
        super().__init__(*args)
        self.node, self.loop, self.trip = node, loop, trip

    def __str__(self) -> str:
        return printable(super().__str__())


class ModelError(Error):
    """The model cannot be read, or breaks the ONNX specification."""

    __module__ = "cudaep"


class UnsupportedError(Error):
    """The model or the call is valid, but uses something that cudaep lacks."""

    __module__ = "cudaep"


class FeedError(Error):
    """A feed or another argument does not fit the model."""

    __module__ = "cudaep"


class DeviceError(Error):
    """A device, its toolchain or its memory is missing or has failed."""

    __module__ = "cudaep"

    def __str__(self) -> str:
        # A compiler's log keeps its lines, and holds no text from a model. A subclass's message may name a node.
        if type(self) is DeviceError:
            return "\n".join(map(printable, Exception.__str__(self).split("\n")))
        return super().__str__()


class RunError(Error):
    """A node has failed, a run has outgrown its memory, or `check_finite` has found a NaN or an infinity."""

    __module__ = "cudaep"


class StoppedError(Error):
    """A run was cancelled, or has reached its timeout or its most trips."""

    __module__ = "cudaep"


class OperandError(Error):
    """An operator refuses its operands. The tier that ran it adds the place, and raises a `RunError`."""


class UncompilableError(Error):
    """The compiled tier cannot express something that the eager tier can run."""


Kind = TypeVar("Kind", bound=Error)


def reworded(error: Kind, message: str) -> Kind:
    """The same error with another message."""
    return type(error)(message, node=error.node, loop=error.loop, trip=error.trip)
