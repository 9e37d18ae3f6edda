"""RNN, GRU and LSTM: one product of the inputs for all time steps, then a loop over the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cudaep import _primitives as p
from cudaep._errors import OperandError
from cudaep._graph import Node
from cudaep._ops.activations import NAMED
from cudaep._ops.movement import cut, sequence_lengths
from cudaep._ops.operands import choice, expect_count, expect_rank, on_floats, wants
from cudaep._ops.registry import operator
from cudaep._primitives import Dim, Tensor

Activation = Callable[[Tensor], Tensor]
Cell = Callable[[Tensor, list[Tensor]], list[Tensor]]
"""From one time step's share of the gates, and the state, to the next state. The hidden state comes first."""

Multiply = Callable[[Tensor, Tensor, str, int], Tensor]
"""The product of some rows and a transposed matrix, which is the "W" or the "R" of the direction with this index."""

_ACTIVATIONS = {name.lower(): entry for name, entry in NAMED.items()}
_ACTIVATIONS["affine"] = (lambda x, alpha, beta: x * alpha + beta, {"alpha": 1.0, "beta": 0.0})
_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@dataclass(frozen=True)
class _Direction:
    """The weights and functions of one direction. `recurrence` is R transposed, and the biases are Wb and Rb."""

    index: int
    recurrence: Tensor
    biases: Sequence[Tensor] | None
    activations: Sequence[Activation]

    @property
    def bias(self) -> Tensor | None:
        return None if self.biases is None else self.biases[0] + self.biases[1]

    def gates(self, x: Tensor, count: int) -> list[Tensor]:
        return cut(x, x.rank - 1, [self.recurrence.shape[0]] * count)


MakeCell = Callable[[_Direction], tuple[Cell, Tensor | None]]
"""Gives a cell, and the bias to add to its inputs beforehand."""


@operator("RNN", since=7)
@on_floats
def rnn(
    node: Node,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
) -> list[Tensor | None]:
    def make_cell(direction: _Direction) -> tuple[Cell, Tensor | None]:
        def cell(inputs: Tensor, state: list[Tensor]) -> list[Tensor]:
            return [direction.activations[0](_clip(node, inputs + p.matmul(state[0], direction.recurrence)))]

        return cell, direction.bias

    return _run(node, make_cell, 1, ["Tanh"], x, w, r, b, sequence_lens, {"initial_h": initial_h})


@operator("GRU", since=7)
@on_floats
def gru(
    node: Node,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
) -> list[Tensor | None]:
    def make_cell(direction: _Direction) -> tuple[Cell, Tensor | None]:
        f, g = direction.activations
        hidden, linear_first = direction.recurrence.shape[0], node.attributes["linear_before_reset"]
        for_gates, for_candidate = cut(direction.recurrence, 1, [2 * hidden, hidden])

        def cell(inputs: Tensor, state: list[Tensor]) -> list[Tensor]:
            (h,), (x_update, x_reset, x_candidate) = state, direction.gates(inputs, 3)
            if linear_first:
                product = p.matmul(h, direction.recurrence)
                parts = direction.gates(product if direction.biases is None else product + direction.biases[1], 3)
            else:
                parts = direction.gates(p.matmul(h, for_gates), 2)
            update, reset = f(_clip(node, x_update + parts[0])), f(_clip(node, x_reset + parts[1]))
            recalled = reset * parts[2] if linear_first else p.matmul(reset * h, for_candidate)
            return [(1 - update) * g(_clip(node, x_candidate + recalled)) + update * h]

        return cell, direction.biases[0] if linear_first and direction.biases else direction.bias

    return _run(node, make_cell, 3, ["Sigmoid", "Tanh"], x, w, r, b, sequence_lens, {"initial_h": initial_h})


@operator("LSTM", since=7)
@on_floats
def lstm(
    node: Node,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
) -> list[Tensor | None]:
    return run_lstm(node, _matmul, x, w, r, b, sequence_lens, initial_h, initial_c, peepholes)


def _matmul(rows: Tensor, weights: Tensor, name: str, direction: int) -> Tensor:
    return p.matmul(rows, weights)


def run_lstm(
    node: Node,
    multiply: Multiply,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    sequence_lens: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
) -> list[Tensor | None]:
    def make_cell(direction: _Direction) -> tuple[Cell, Tensor | None]:
        f, g, h = direction.activations
        peeps = None
        if peepholes is not None:
            checked = p.conform(peepholes, [len(_backwards(node)), 3 * direction.recurrence.shape[0]], "P")
            peeps = direction.gates(p.pick(checked, 0, direction.index), 3)

        def cell(inputs: Tensor, state: list[Tensor]) -> list[Tensor]:
            # The order is input, output, forget, cell.
            parts = direction.gates(inputs + multiply(state[0], direction.recurrence, "R", direction.index), 4)

            def gate(k: int, memory: Tensor) -> Tensor:
                return f(_clip(node, parts[k] if peeps is None else parts[k] + peeps[k] * memory))

            admit = gate(0, state[1])
            retain = 1 - admit if node.attributes["input_forget"] else gate(2, state[1])
            memory = retain * state[1] + admit * g(_clip(node, parts[3]))
            return [gate(1, memory) * h(memory), memory]

        return cell, direction.bias

    initial = {"initial_h": initial_h, "initial_c": initial_c}
    return _run(node, make_cell, 4, ["Sigmoid", "Tanh", "Tanh"], x, w, r, b, sequence_lens, initial, multiply)


def _run(
    node: Node,
    make_cell: MakeCell,
    gates: int,
    default_activations: list[str],
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    sequence_lens: Tensor | None,
    initial: dict[str, Tensor | None],
    multiply: Multiply = _matmul,
) -> list[Tensor | None]:
    expect_rank(x, 3, "X")
    expect_rank(r, 3, "R")
    backwards, batch_first = _backwards(node), int(bool(node.attributes.get("layout")))
    x = p.move_axis(x, batch_first, 0)
    (steps, batch, features), count = x.shape, len(backwards)
    hidden = node.attributes.get("hidden_size", r.shape[2])
    w, r = p.conform(w, [count, gates * hidden, features], "W"), p.conform(r, [count, gates * hidden, hidden], "R")
    b = None if b is None else p.conform(b, [count, 2 * gates * hidden], "B")
    state_shape = [batch, count, hidden] if batch_first else [count, batch, hidden]
    states = [
        p.full(state_shape, 0, x.dtype) if s is None else p.conform(s, state_shape, n) for n, s in initial.items()
    ]
    lengths = _uneven_lengths(sequence_lens, batch, steps)
    activations = _activations(node, default_activations, count)

    results = []
    for index, backward in enumerate(backwards):
        biases = None if b is None else cut(p.pick(b, 0, index), 0, [gates * hidden] * 2)
        cell, bias = make_cell(_Direction(index, p.transpose(p.pick(r, 0, index), [1, 0]), biases, activations[index]))
        inputs = multiply(x, p.transpose(p.pick(w, 0, index), [1, 0]), "W", index)
        start = [p.pick(state, batch_first, index) for state in states]
        results.append(
            _unroll(cell, inputs if bias is None else inputs + bias, start, lengths, backward, wants(node, 0))
        )
    joined = list(zip(*results, strict=True))
    y = p.move_axis(p.stack(joined.pop(), 1), 2, 0 if batch_first else 2) if wants(node, 0) else None
    return [y, *(p.stack(finals, batch_first) for finals in joined)]


def _unroll(
    cell: Cell, inputs: Tensor, start: list[Tensor], lengths: Tensor | None, backward: bool, keep: bool
) -> list[Tensor]:
    """The last state and, if `keep`, the hidden state at every time step."""
    steps = inputs.shape[0]

    def step(index: Dim, state: list[Tensor]) -> list[Tensor]:
        time = steps - 1 - index if backward else index
        following = cell(p.pick(inputs, 0, time), state)
        if lengths is None:
            return following
        running = lengths > time
        return [p.where(running, new, old) for new, old in zip(following, state, strict=True)]

    results = p.repeat(steps, step, start, keep=int(keep))
    finals, history = results[: len(start)], [p.flip(y, 0) if backward else y for y in results[len(start) :]]
    if lengths is None:
        return finals + history
    # As in onnxruntime, an empty sequence ends in zeros and not in its initial state.
    finals = [p.where(lengths > 0, final, 0) for final in finals]
    return finals + [p.where(p.positions(y.shape, 0) < lengths, y, 0) for y in history]


def _backwards(node: Node) -> tuple[bool, ...]:
    return _BACKWARDS[choice(node, "direction", _BACKWARDS)]


def _clip(node: Node, x: Tensor) -> Tensor:
    limit = node.attributes.get("clip")
    return x if limit is None else p.minimum(p.maximum(x, -limit), limit)


def _uneven_lengths(sequence_lens: Tensor | None, batch: Dim, steps: Dim) -> Tensor | None:
    """The lengths as a column, or None where every sequence is known to be whole."""
    if sequence_lens is None:
        return None
    lengths = sequence_lengths(sequence_lens, batch, steps)
    values = p.known(lengths)
    whole = values is not None and isinstance(steps, int) and steps > 0 and (values == steps).all()
    return None if whole else p.unsqueeze(lengths, [1])


def _activations(node: Node, defaults: list[str], directions: int) -> list[list[Activation]]:
    """Each direction's functions. Those that have an alpha or a beta take them from the node's lists in turn."""
    each = len(defaults)
    # RNN's default lists two functions, even for one direction.
    names = (node.attributes.get("activations") or defaults * directions)[: each * directions]
    expect_count(names, each * directions, "activations")
    given = {key: iter(node.attributes.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    functions: list[Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise OperandError(f"expected an activation among {', '.join(_ACTIVATIONS)}, found {name!r}")
        function, parameters = _ACTIVATIONS[name.lower()]
        functions.append(functools.partial(function, **{k: next(given[k], v) for k, v in parameters.items()}))
    return [functions[k * each : (k + 1) * each] for k in range(directions)]
