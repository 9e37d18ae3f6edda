"""A case, which is a model with its feeds, and the hypothesis strategy that draws one."""

import pickle
from dataclasses import dataclass

import hypothesis
import numpy as np
import onnx
from hypothesis import HealthCheck, Phase, Verbosity
from onnx import helper

from tests.properties import control, plans
from tests.properties import operands as o
from tests.properties.graphs import INT64, OPSET, Dim, Scope, Value, random_array

_SETTINGS = hypothesis.settings(
    # The simplest example, and one drawn afresh. Of a longer run, many would be small or near copies of earlier ones.
    max_examples=2,
    phases=[Phase.generate, Phase.shrink],
    database=None,
    deadline=None,
    report_multiple_bugs=False,
    print_blob=False,
    verbosity=Verbosity.quiet,  # A plan's bytes tell a reader nothing.
    suppress_health_check=list(HealthCheck),
)


@dataclass
class Case:
    """A model, and the feeds of each of its runs."""

    model: onnx.ModelProto
    feeds: list[dict[str, np.ndarray]]
    tolerances: list[float]
    """Absolute, for each output. Most are 0."""

    def as_python(self):
        """An expression that gives this case again, with the model as ONNX text."""
        runs = "".join(
            "    {" + ", ".join(f"{name!r}: {_as_python(x)}" for name, x in feeds.items()) + "},\n"
            for feeds in self.feeds
        )
        text = onnx.printer.to_text(self.model)
        return f"Case(onnx.parser.parse_model('''\n{text}\n'''), [\n{runs}], {self.tolerances})"


def _as_python(array):
    return f"np.array({array.astype(INT64).ravel().tolist()}, {array.dtype.name!r}).reshape({array.shape})"


def _input(scope):
    dtype = o.random_dtype(scope)
    shape = list(o.random_shape(scope, scope.one_of(1, 2, 2, 3), scope.one_of(16, 300, 2000, 20_000)))
    if scope.chance(0.3):
        shortest = shape.index(min(shape, key=lambda dim: dim if isinstance(dim, int) else 1000))
        shape[shortest] = Dim(scope.one_of(1, 1, 2, 0), scope.one_of(3, 6, 17))
    return scope.input(Value("", dtype, tuple(shape)))


def _feeds(scope, trips):
    limit, *others = scope.inputs
    feeds, sizes = {limit.name: np.array(trips, INT64)}, {}
    for x in others:
        shape = [
            dim if isinstance(dim, int) else sizes.setdefault(dim, scope.integer(dim.low, dim.high)) for dim in x.shape
        ]
        feeds[x.name] = random_array(scope, x.dtype, shape)
    return feeds


def _limits(scope):
    """The trip count of each run."""
    # The first shapes are compiled in, the second make them variables, and the rest reuse that program.
    first = control.MOST_TRIPS if scope.chance(0.99) else scope.integer(1, control.MOST_TRIPS)
    later = [scope.one_of(2, 3, 5), scope.one_of(0, 0, -1, 1), 4]
    # Shrinking can take only a choice that drawing could have made, so fewer trips and runs are rare but possible.
    return [first, *(trips for trips in later if scope.chance(0.99))]


def build(plan):
    scope = Scope(plan.choices)
    limits = _limits(scope)
    scope.pool.append(scope.input(Value("", INT64, (), control.MOST_TRIPS)))
    for choices in plan.inputs:
        with scope.following(choices):
            scope.pool.append(_input(scope))
    control.compute(scope, plan.before + plan.loops)
    results = list(scope.unread)
    control.compute(scope, plan.after)
    outputs = [*results, *scope.unread, *scope.sequences, scope.one_of(*scope.pool[::-1])]
    outputs = list({x.name: x for x in outputs}.values())
    model = helper.make_model(scope.graph(outputs), opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)
    return Case(model, [_feeds(scope, trips) for trips in limits], [x.error for x in outputs])


def try_seed(seed, test):
    """Call `test` with the simplest case and with the seed's. An error is that of the smallest case that fails."""
    failures = {}

    @hypothesis.seed(seed)
    @_SETTINGS
    @hypothesis.given(plans.models())
    def on_plan(plan):
        # Many plans build the same case, and a test of one may compile for seconds.
        if (key := pickle.dumps(case := build(plan))) not in failures:
            try:
                test(case)
                failures[key] = None
            except Exception as error:
                failures[key] = error, error.__traceback__
        if failures[key]:
            error, traceback = failures[key]
            raise error.with_traceback(traceback)

    on_plan()


def generate(seed):
    """The seed's case. It is the same each time, for one version of hypothesis."""
    cases = []
    try_seed(seed, cases.append)
    return cases[-1]
