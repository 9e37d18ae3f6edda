"""Child processes that report as they go, so that what they finished outlives a crash or a deadline."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
POLL_SECONDS = 0.01

_RECORDS = "CUDAEP_CHECK_RECORDS"


def send(**record):
    """For the child. Libraries print to its standard output, so records have a file of their own."""
    with open(os.environ[_RECORDS], "a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")


class Child:
    """`python ARGUMENTS` in the checkout. One that `takes_orders` reads them from its standard input."""

    def __init__(self, arguments, scratch, takes_orders=False, **environment):
        folder = Path(tempfile.mkdtemp(dir=scratch))
        self._records, self._log, self._taken = folder / "records", folder / "log", 0
        self._records.touch()
        environment |= {
            _RECORDS: str(self._records),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=os.environ | environment,
                stdin=subprocess.PIPE if takes_orders else subprocess.DEVNULL,
                bufsize=0,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def tell(self, order):
        with contextlib.suppress(BrokenPipeError):  # It has ended, which `status` will say.
            self._process.stdin.write(f"{json.dumps(order)}\n".encode())

    def status(self):
        """None while it runs. Ask before `receive`, or its last records may be missed."""
        return self._process.poll()

    def receive(self):
        lines = self._records.read_text(encoding="utf-8").split("\n")[self._taken : -1]
        self._taken += len(lines)
        return list(map(json.loads, lines))

    def last_words(self):
        output = self._log.read_text(encoding="utf-8", errors="replace").strip()[-1500:]
        return f"the process ended with status {self.status()}\n{output}".strip()

    def stop(self):
        """Ends it and the compilers that it started."""
        if self.status() is None:
            if hasattr(os, "killpg"):
                os.killpg(self._process.pid, signal.SIGKILL)
            else:
                self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # One that is stuck in the driver may never go.
                self._process.wait(1)
        if self._process.stdin:
            self._process.stdin.close()
