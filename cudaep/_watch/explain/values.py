"""The table of a loop's values: name, role, type and place."""

from __future__ import annotations

from collections.abc import Iterator

from cudaep._compiler import LoopFacts, SequenceSpec, Spec, TensorSpec
from cudaep._dtypes import ON_HOST, describe
from cudaep._execution import EagerState, Seen
from cudaep._graph import Node
from cudaep._ops import bodies

Row = tuple[str, str, str, str]

RUN_TIME = "?"


def _rows(
    node: Node, counter: str, condition: str, state: list[tuple[str, str]], rows: list[tuple[str, str]]
) -> Iterator[Row]:
    model = bodies.Iteration(node, [None] * len(state))
    if not model.is_scan:
        yield model.body.inputs[0].name, "trip number", "int64[]", counter
        yield model.body.outputs[0].name, "condition", "bool[]", condition
    for role, values, facts in (("carried", model.carried_inputs, state), ("scan output", model.scan_outputs, rows)):
        # A body that always faults has no rows.
        yield from ((value.name, role, *fact) for value, fact in zip(values, facts, strict=False))


def compiled(node: Node, facts: LoopFacts) -> list[Row]:
    state, rows = ([(_spelled(x.spec), x.place) for x in kept] for kept in (facts.state, facts.rows))
    return list(_rows(node, facts.counter, facts.condition, state, rows))


def _spelled(spec: Spec) -> str:
    if isinstance(spec, TensorSpec):
        return describe(spec.dtype, (RUN_TIME if isinstance(dim, str) else dim for dim in spec.shape))
    if not isinstance(spec, SequenceSpec):
        return "an empty optional"
    if spec.stacked:
        return f"a sequence, stacked as {_spelled(spec.items[0])}"
    return f"a sequence of {len(spec.items)}: {', '.join(dict.fromkeys(map(_spelled, spec.items))) or spec.dtype}"


def eager(node: Node, seen: EagerState, is_cuda: bool) -> list[Row]:
    memory = "device memory" if is_cuda else "host memory"

    def place(x: Seen | None) -> str:
        if x is None:
            return "nowhere"
        if x.shape is None:
            return "a list of arrays"
        return "host memory" if x.is_on_host else f"{memory}, never updated in place"

    unchanging = bodies.Iteration(node, [None] * len(seen.first)).passed_through
    state = [
        (" to ".join(dict.fromkeys(map(_seen, ends))), "never changes" if k in unchanging else place(ends[1]))
        for k, ends in enumerate(zip(seen.first, seen.last, strict=True))
    ]
    homes = ("host memory" if row is not None and row.dtype in ON_HOST else memory for row in seen.rows)
    rows = [
        (_seen(row), f"{home}, an array for each trip, joined at the end")
        for row, home in zip(seen.rows, homes, strict=True)
    ]
    is_read_back = is_cuda and seen.condition is not None and not seen.condition.is_on_host
    condition = "device memory, read through pinned host memory" if is_read_back else "host memory"
    return list(_rows(node, "host memory", condition, state, rows))


def _seen(x: Seen | None) -> str:
    if x is None:
        return "an empty optional"
    return f"a sequence of {x.dtype}" if x.shape is None else describe(x.dtype, x.shape)
