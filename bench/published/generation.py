"""Check and time `cudaep.Generator` beside a Python loop around onnxruntime, and print a Markdown table.

    python -m bench.published.generation [MODEL ...]

It takes the options of `python -m bench.published`, and the decoders that that has downloaded.
"""

import statistics
import timeit

import numpy as np

from bench.published import jobs
from bench.published.__main__ import parse
from bench.published.measurement import FEWEST_TIMED_JOBS, in_fresh_process
from bench.published.models import INPUTS, MODELS
from bench.published.runtimes import onnxruntime_on
from bench.tables import markdown_table, milliseconds

DECODERS = [name for name, model in MODELS.items() if model.job in (jobs.decode, jobs.transcribe)]


def timed(job, seconds):
    """A job's result, and the median of its times after that first one."""
    result, times = job(), []
    while len(times) < FEWEST_TIMED_JOBS or sum(times) < seconds:
        times.append(timeit.timeit(job, number=1))
    return result, statistics.median(times)


def generate(files, inputs, device, seconds):
    import cudaep

    generator = cudaep.Generator(*files[::-1], device=device)
    prompt = inputs.pop("input_ids")[:, : jobs.PROMPT]
    return timed(lambda: generator.generate(prompt, jobs.STEPS, eos=(), encoder_feeds=inputs or None), seconds)


def follow(job, files, inputs, device, seconds):
    """onnxruntime's logits before each of the tokens in `inputs`."""
    sessions = list(map(onnxruntime_on(device), files))
    return timed(lambda: job(*sessions, inputs), seconds)


def main(argv=None):
    arguments, rows = parse(argv, DECODERS), []
    for name in arguments.models:
        model, folder = MODELS[name], arguments.folder / name
        files, inputs = [folder / x for x in model.files], dict(np.load(folder / INPUTS))
        tokens, ours = in_fresh_process(generate, files, inputs, arguments.device, arguments.seconds)
        inputs["input_ids"] = np.concatenate([inputs["input_ids"][:, : jobs.PROMPT], tokens], 1)
        logits, theirs = in_fresh_process(follow, model.job, files, inputs, arguments.device, arguments.seconds)
        same = sum(row.argmax() == token for row, token in zip(logits, tokens[0], strict=True))
        rows.append([f"`{name}`", milliseconds(ours), milliseconds(theirs), f"{theirs / ours:.2f}", str(same)])
    print(markdown_table(("Model", "Generator, ms", "onnxruntime, ms", "Ratio", "Same tokens"), rows))


if __name__ == "__main__":
    main()
