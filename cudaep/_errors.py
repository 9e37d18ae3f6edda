"""The exceptions. Only `Error` is public; the subclasses tell the layers, and a traceback, who is at fault."""


def printable(text: str) -> str:
    """A text with control codes, line breaks and the like spelled out, so that a terminal obeys none."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class Error(Exception):
    """The base of everything that cudaep raises. Its message is plain text, whatever a model's names hold."""

    __module__ = "cudaep"

    def __str__(self) -> str:
        return printable(super().__str__())


class ModelError(Error):
    """The model cannot be read, or breaks the ONNX specification."""


class UnsupportedError(Error):
    """The model is valid, but uses something that cudaep lacks."""


class FeedError(Error):
    """An argument of a session or a run does not fit the model."""


class DeviceError(Error):
    """A device, its toolchain or its memory is missing or has failed."""

    def __str__(self) -> str:
        # A compiler's log keeps its lines, and holds no text from a model. A subclass's message may name a node.
        if type(self) is DeviceError:
            return "\n".join(map(printable, Exception.__str__(self).split("\n")))
        return super().__str__()


class RunError(Error):
    """A node failed. The message holds its path and the trip."""


class StoppedError(Error):
    """A run was cancelled, or has reached its timeout or its most trips."""


class OperandError(Error):
    """An operator refuses its operands. The tier that ran it adds the place, and raises a `RunError`."""


class UncompilableError(Error):
    """The compiled tier cannot express something that the eager tier can run."""
