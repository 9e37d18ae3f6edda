"""Solve a small equation with an ONNX Loop, compiled and eagerly, then check and time the result."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx.parser

from cudaep._cli import benchmark, common
from cudaep._devices import NoCompilerError, asnumpy
from cudaep._dtypes import HostArray
from cudaep._errors import Error
from cudaep._session import InferenceSession

_LARGEST_ERROR = 1e-4
_SECONDS_PER_TIMING = 0.25

_SIDE = 16

_POISSON = """
<ir_version: 10, opset_import: ["": 21]>
poisson (float[{n}, {n}] source, float tolerance, int64 most_trips) => (float[{n}, {n}] u, float[?] residuals) {{
  zero = Sub(source, source)
  first_rr = ReduceSumSquare<keepdims = 0>(source)
  first_norm = Sqrt(first_rr)
  go = Greater(first_norm, tolerance)
  [conjugate_gradients] u, last_r, last_p, last_rr, residuals = Loop(most_trips, go, zero, source, source, first_rr) <
    body = step (int64 i, bool c, float[{n}, {n}] x, float[{n}, {n}] r, float[{n}, {n}] p, float rr)
        => (bool again, float[{n}, {n}] x1, float[{n}, {n}] r1, float[{n}, {n}] p1, float rr1, float norm) {{
      down = MatMul(difference, p)
      across = MatMul(p, difference)
      ap = Add(down, across)
      products = Mul(p, ap)
      curvature = ReduceSum<keepdims = 0>(products)
      alpha = Div(rr, curvature)
      dx = Mul(alpha, p)
      x1 = Add(x, dx)
      dr = Mul(alpha, ap)
      r1 = Sub(r, dr)
      rr1 = ReduceSumSquare<keepdims = 0>(r1)
      beta = Div(rr1, rr)
      kept = Mul(beta, p)
      p1 = Add(r1, kept)
      norm = Sqrt(rr1)
      again = Greater(norm, tolerance)
    }}>
}}"""


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    model, feeds = _poisson_model(), _poisson_feeds()
    eager = InferenceSession(model, arguments.device, "eager")
    compiled = InferenceSession(model, eager.device, "compiled")
    expected = solve_directly(feeds["source"])
    print(f"Poisson's equation on a {_SIDE} x {_SIDE} grid, by conjugate gradients in an ONNX Loop.")
    print(f"Device: {common.device_name(eager)}")

    sessions: dict[str, Any] = {}
    try:
        _show("compiled", compiled, feeds, expected)
        sessions["cudaep, compiled"] = compiled
    except NoCompilerError as error:
        if eager.device == "sim":  # It needs the compiler for its eager kernels too.
            raise
        print(f"\nThe compiled tier is left out, and loops run eagerly, which is much slower: {error}")
    _show("eager", eager, feeds, expected)
    sessions["cudaep, eager"] = eager

    if eager.device == "sim":
        print(f"\n{benchmark.NOT_TIMED}")
        return
    if (peer := _onnxruntime(model.SerializeToString())) is not None:
        _check("onnxruntime", peer.run(None, feeds)[0], expected)
        sessions["onnxruntime (CPU)"] = peer
    benchmark.print_table(
        {name: benchmark.median_seconds(x, feeds, _SECONDS_PER_TIMING) for name, x in sessions.items()}
    )
    if peer is None:
        print("  To see the time of onnxruntime beside these, run pip install onnxruntime.")


def _show(tier: str, session: InferenceSession, feeds: Mapping[str, HostArray], expected: HostArray) -> None:
    solution, residuals = map(asnumpy, session.run(None, feeds))
    error = _check(f"the {tier} tier", solution, expected)
    print(f"\ntier={tier!r}")
    print(f"  explain(): {session.explain()}".replace("\n", "\n  "))
    print(f"  last_run: {common.counts(session)}")
    print(f"  The residual fell from {residuals[0]:.2g} to {residuals[-1]:.2g} in {len(residuals)} trips.")
    print(f"  Correct: within {error:.1e} of numpy.linalg.solve.")


def _check(who: str, solution: HostArray, expected: HostArray) -> float:
    error = float(np.abs(solution - expected).max())
    if not error <= _LARGEST_ERROR:  # NaN fails too.
        raise Error(f"{who} is wrong: expected to be within {_LARGEST_ERROR} of numpy.linalg.solve, found {error:.2g}")
    return error


def _onnxruntime(model: bytes) -> Any:
    try:
        onnxruntime = importlib.import_module("onnxruntime")
    except ImportError:
        return None
    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


def _second_difference() -> HostArray:
    return 2 * np.eye(_SIDE) - np.eye(_SIDE, k=1) - np.eye(_SIDE, k=-1)


def _poisson_model() -> onnx.ModelProto:
    """Conjugate gradients for Poisson's equation on a square, until the residual is small."""
    proto = onnx.parser.parse_model(_POISSON.format(n=_SIDE))
    proto.graph.initializer.append(onnx.numpy_helper.from_array(_second_difference().astype(np.float32), "difference"))
    return proto


def _poisson_feeds() -> dict[str, HostArray]:
    return {
        "source": np.random.default_rng(0).standard_normal((_SIDE, _SIDE), np.float32),
        "tolerance": np.array(1e-5, np.float32),
        "most_trips": np.array(10_000, np.int64),
    }


def solve_directly(source: HostArray) -> HostArray:
    """The solution by elimination on the assembled matrix, in float64, which shares no step with the model's."""
    difference, identity = _second_difference(), np.eye(_SIDE)
    matrix = np.kron(difference, identity) + np.kron(identity, difference)
    return np.linalg.solve(matrix, source.astype(np.float64).ravel()).reshape(_SIDE, _SIDE)
