"""Check and time cudaep beside onnxruntime on published models, and print a Markdown table.

    pip install ".[ort]" -r bench/published/requirements.txt
    CUDAEP_PRETRAINED=1 python -m bench.published [MODEL ...]

A model that is not yet in the folder is downloaded by name, and exported or quantised if need be. CUDAEP_PRETRAINED=1
allows that. The status is 1 if any model fails or gives another result than onnxruntime.
"""

import argparse
import os
import re
import sys
from pathlib import Path

from bench.published.measurement import compare, in_fresh_process
from bench.published.models import MODELS, prepare
from bench.tables import markdown_table, milliseconds

HEADER = ("Model", "cudaep, ms", "onnxruntime, ms", "Ratio", "First result, s", "Compiling, s", "Peak MB", "Difference")


def cells(comparison):
    ours, theirs, compiling, difference = comparison
    ratio = round(theirs.warm / ours.warm, 2)
    return [
        milliseconds(ours.warm),
        milliseconds(theirs.warm),
        f"**{ratio:.2f}**" if ratio < 1 else f"{ratio:.2f}",
        f"{ours.first:.2f} / {theirs.first:.2f}",
        f"{compiling:.1f}",
        f"{ours.peak_bytes / 1e6:,.0f} / {theirs.peak_bytes / 1e6:,.0f}",
        f"{difference:.0e}",
    ]


def parse(argv, names=tuple(MODELS)):
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cudaep-models")
    parser = argparse.ArgumentParser(
        "python -m bench.published", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="MODEL", default=list(names), help=", ".join(names))
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N, for both runtimes")
    parser.add_argument("--folder", type=Path, default=cache, help="where the models are kept (%(default)s)")
    parser.add_argument("--seconds", type=float, default=3, help="for how long each runtime is timed (%(default)s)")
    arguments = parser.parse_args(argv)
    if not re.fullmatch(r"cpu|cuda(:\d+)?", arguments.device):
        parser.error(f"expected the device cpu, cuda or cuda:N, found {arguments.device}")
    if unknown := [name for name in arguments.models if name not in names]:
        parser.error(f"there is no model {', '.join(unknown)}; choose from {', '.join(names)}")
    missing = [name for name in arguments.models if not (arguments.folder / name).exists()]
    if missing and not os.environ.get("CUDAEP_PRETRAINED"):
        parser.error(f"{arguments.folder} lacks {', '.join(missing)}; set CUDAEP_PRETRAINED=1 to download")
    return arguments


def main(argv=None):
    arguments, rows, status = parse(argv), [], 0
    for name in arguments.models:
        model, folder = MODELS[name], arguments.folder / name
        try:
            if not folder.exists():
                # A child's peak memory starts from its parent's, so the exporters must stay out of this process.
                in_fresh_process(prepare, model, folder)
            row = cells(compare(model, folder, arguments.device, arguments.seconds))
            print(name, *row, sep=" | ", file=sys.stderr)
        except Exception as error:  # The other models are still worth their rows.
            row, status = ["failed", *[""] * (len(HEADER) - 2)], 1
            print(f"{name}: {type(error).__name__}: {error}", file=sys.stderr)
        rows.append([f"`{name}`", *row])
    print(markdown_table(HEADER, rows))
    return status


if __name__ == "__main__":
    sys.exit(main())
