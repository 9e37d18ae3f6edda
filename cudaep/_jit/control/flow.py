"""Branches and loops: the interpreter's paths, as Ifs and Loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir

from cudaep._building import Region
from cudaep._dtypes import INT64
from cudaep._jit.control.merging import Merge, Variable
from cudaep._jit.objects.arrays import Buffer, Object, buffer_of, standing_for
from cudaep._jit.objects.containers import Column, Columns
from cudaep._jit.objects.conversion import truth
from cudaep._jit.objects.unions import UNUSED, Union
from cudaep._jit.tensors.shapes import Length, known
from cudaep._jit.tensors.tensor import INT64_RANGE, Operand, Tensor, cast, python_number, require, tensor
from cudaep._jit.tensors.variants import either
from cudaep._jit.trace import Path, Place, Raised, Refusal, Shown, Unsettled, current

Condition = Tensor | bool

_MOST_PEELED = 3
"""So many of a loop's first trips may differ in their types from the later ones."""

_MOST_PASSES = 12
"""A body is traced so often at most, while what changes in it spreads from variable to variable."""


def branch(
    condition: Condition, then: Callable[[], Any], otherwise: Callable[[], Any], loop: Place | None = None
) -> Any:
    """The result of one of two functions. With a `loop`, the first makes its trips and the second makes none."""
    if not isinstance(condition := truth(condition), Tensor):
        return then() if condition else otherwise()
    trace, result = current(), Variable("", UNUSED)
    since, paths = trace.tick(), list[Path]()
    # A trip count stays an input, though a constant one might let the loop be unrolled.
    causes = (condition.value,) * (loop is None)
    for arm, other, is_avoided in ((then, otherwise, ~condition), (otherwise, then, condition)):
        paths.append(Path(Region(trace.builder.region), trace.state.copy()))
        try:
            with trace.on(paths[-1]):
                result.set(arm())
        except Raised as error:
            require(is_avoided, error.problem, error.place)
            trace.avoided.append(error)
            return other()
        except Refusal as refusal:
            refusal.causes += causes
            raise
    merge = Merge((paths[1], paths[0]), since, trace.builder.region, loop, causes=causes)
    trace.builder.branch(
        condition.value, [x.region for x in paths], [(x.second, x.first, x.merged) for x in merge.phis]
    )
    trace.state = merge.state
    return trace.state.contents.pop(result)


def select(condition: Condition, a: Operand, b: Operand) -> Operand:
    """One of two scalars that are both there already."""
    if not isinstance(condition := truth(condition), Tensor):
        return a if condition else b
    result, buffers = either(condition, a, b), list(filter(None, map(buffer_of, (a, b))))
    return standing_for(result, buffers) if buffers else result


def loop(count: Length | None, going: Condition, body: Callable[[Length], Condition], name: str = "Loop") -> None:
    """Call `body` with 0, 1, 2 and so on: at most `count` times, and while the last condition that it gave is true."""
    _Loop(count, body, name).run(0, going)


class _Loop:
    """A loop that is being traced. Its first trips are peeled until the types of its variables settle."""

    def __init__(self, count: Length | None, body: Callable[[Length], Condition], name: str) -> None:
        self._count, self._body, self._name, self._place = count, body, name, current().place

    def run(self, done: int, going: Condition) -> None:
        """Trace the trips after the first `done`."""
        current().move_to(self._place)
        going = truth(going)
        starts = going if self._count is None else truth((tensor(self._count) > done) & going)
        if starts is False:
            return
        if not self._settle(done, going):
            branch(starts, lambda: self.run(done + 1, self._body(done)), lambda: None, self._place)

    def _settle(self, done: int, going: Condition) -> bool:
        """Make a Loop of the trips after the first `done`, unless the next one is to be peeled."""
        trace, builder = current(), current().builder
        entry, since = Path(builder.region, trace.state), trace.tick()
        head: Merge | None = None
        for _ in range(_MOST_PASSES):
            region = builder.body([phi.merged for phi in head.phis] if head else [])
            end = Path(region, (head or entry).state.copy())
            trace.loops.append(self._place)
            try:
                with trace.on(end):
                    later = truth(self._body(self._index(region, done)))
            except Raised:
                # Peeled, the trip raises only if the loop makes it.
                if head is not None and done == _MOST_PEELED:
                    raise
                return False
            except Unsettled:
                # The first pass is the next trip itself, so what fails there would fail when peeled.
                if head is None or done == _MOST_PEELED:
                    raise
                return False
            finally:
                trace.loops.pop()
            merge = Merge((entry, end), since, entry.region, self._place, is_head=True, is_strict=done < _MOST_PEELED)
            if merge.form == (head.form if head else []):
                break
            head = merge
        else:
            raise Refusal("the types of this loop's variables do not settle; give each its last type before the loop")
        count = None if self._count is None else cast(tensor(self._count) - done if done else self._count, INT64).value
        node = builder.loop(
            count, (tensor(going).value, None if later is True else tensor(later).value), region, merge.phis
        )
        node.name = f"{builder.label} {self._name}"
        if head is not None:
            with trace.on(Path(region, head.state)):
                trace.shown += [x for cell in head.changed for x in _shown(getattr(cell, "name", ""), cell.get(), done)]
        trace.state = merge.state
        return True

    def _index(self, body: Region, done: int) -> Length:
        most = INT64_RANGE[1] if self._count is None else known(self._count) or tensor(self._count).bounds[1]
        trip = Tensor(INT64, (), (body.graph.inputs[0],))
        return python_number(trip + done if done else trip, (done, min(most, 2**62) - 1))  # type: ignore[return-value]


def _shown(name: str, value: Any, peeled: int, tag: ir.Value | None = None) -> Iterator[Shown]:
    if isinstance(value, Union):
        yield from _shown(name, value.other, peeled, value.tag.value)
    elif isinstance(value, Object | Columns):
        yield from _shown(name, value.get() if isinstance(value, Object) else value.tree, peeled, tag)
    elif isinstance(value, tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _shown(name and f"{name}[{key!r}]", item, peeled, tag)
    elif isinstance(value, Tensor | Column) and name:
        yield Shown(name, value.parts, tag, peeled)


def repeat(count: Length, step: Callable[..., tuple[Tensor, ...]], *carried: Tensor) -> tuple[Tensor, ...]:
    """What some tensors are after `count` trips of `carried = step(index, *carried)`. They keep their types."""
    cells = [Buffer(x) for x in carried]

    def body(index: Length) -> bool:
        for cell, new in zip(cells, step(index, *(x.read() for x in cells)), strict=True):
            cell.set(new)
        return True

    loop(count, True, body)
    return tuple(cell.read() for cell in cells)
