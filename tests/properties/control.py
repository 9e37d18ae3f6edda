"""Loop, Scan and If, and the bodies inside them."""

from dataclasses import replace
from functools import partial

from tests.properties import arithmetic, movement, plans
from tests.properties import operands as o
from tests.properties.graphs import (
    BOOL,
    INT64,
    Dim,
    Value,
    between,
    high,
    is_static,
    least_elements,
    low,
    most_elements,
)

MOST_TRIPS = 6
_MOST_INNER_TRIPS = 3
_MOST_REPEATS = 2
_COUNTER, _FLAG = Value("", INT64, ()), Value("", BOOL, (), 1)
_ACCEPT_ERRORS = arithmetic.ACCEPT_ERRORS | movement.ACCEPT_ERRORS


def compute(scope, steps):
    """Add the steps of a plan, each on values that are there by then."""
    for step in steps:
        with scope.following(step.choices):
            match step:
                case plans.Operation():
                    _operate(scope, step.build)
                case plans.Branch():
                    _branch(scope, step)
                case plans.Loop():
                    (_scan if step.is_scan else _loop)(scope, step)


def _operand(scope, operation, least):
    return o.pick(scope, lambda x: (operation in _ACCEPT_ERRORS or not x.error) and most_elements(x.shape) >= least)


def _operate(scope, operation):
    """Add the operation, if a value is found that suits it."""
    # Conditions and checksums supply scalars enough.
    for least in (scope.one_of(1, 2, 5), 2, 2, 1):
        x = _operand(scope, operation, least)
        if x and (result := operation(scope, x)) is not None:
            scope.offer(result)
            return


def _leftovers(scope):
    """The values that nothing reads. They would be dropped as dead code, and never tested."""
    return list(dict.fromkeys(scope.unread))


def _joined(a, b):
    shape = tuple(
        x if x == y else Dim(min(low(x), low(y)), max(high(x), high(y))) for x, y in zip(a.shape, b.shape, strict=True)
    )
    return replace(a, shape=shape, bound=max(a.bound, b.bound), error=max(a.error, b.error))


def _if(scope, arms):
    """The result of an If. Each arm takes its scope and returns a value; a checksum of its other work is offered."""
    condition, graphs, results = o.condition(scope), [], []
    for arm in arms:
        inner = scope.child()
        result, total = arm(inner), inner.constant(0)
        for x in _leftovers(inner):
            if not x.error:
                total = inner.apply("Add", total, o.checksum(inner, x), bound=total.bound + 1009)
        results.append((result, total))
        graphs.append(inner.graph(results[-1]))
    names = scope.emit("If", [condition], 2, then_branch=graphs[0], else_branch=graphs[1])
    result, total = (scope.named(name, _joined(a, b)) for name, a, b in zip(names, *results, strict=True))
    if total.bound > 1:
        scope.offer(total)
    return result


def _branch(scope, plan):
    dtype, shape = o.random_dtype(scope), o.pick(scope).shape

    def arm(steps, inner):
        compute(inner, steps)
        own = [x for x in inner.unread if x.rank == len(shape) and not x.error]
        if own:
            return o.cast(inner, own[-1], dtype)
        return o.tensor(inner, dtype, shape)

    scope.offer(_if(scope, [partial(arm, steps) for steps in plan.arms]))


def _repeated(scope, state, old):
    """An inner loop that goes on with the outer loop's state."""
    trips = scope.node("Mod", o.tensor(scope, INT64, ()), _MOST_REPEATS + 1)
    body = scope.child()
    body.pool.append(body.input(_COUNTER))
    going, inner = body.input(_FLAG), body.input(state.anew())
    new = _advance(body, state, inner, may_repeat=False)
    graph = body.graph([going, replace(inner, name=new.name)])
    return scope.named(scope.node("Loop", trips, "", old, body=graph), state.anew())


def _advance(scope, state, old, may_repeat=True):
    """The carried value after at most `_MOST_REPEATS` steps."""
    form = scope.one_of(*["plain"] * 7, "if", "if", "loop") if scope.depth < plans.DEEPEST else "plain"
    if form == "if":
        arms = [lambda inner: _advance(inner, state, old, may_repeat), lambda inner: old]
        if scope.chance(0.3):
            arms[1] = lambda inner: state.step(inner, old)
        new = _if(scope, scope.shuffled(arms))
    elif form == "loop" and may_repeat:
        new = _repeated(scope, state, old)
    else:
        new = state.step(scope, old)
    return scope.named(new.name, state.anew())


class _Carried:
    """The carried values of one loop. Neighbours may share a state, and then trade places."""

    def __init__(self, scope, plan, trips):
        self._scope, self._plan, self.states, self.initial = scope, plan, [], []
        self._most_items = 2 + trips * _MOST_REPEATS
        for carried in plan.carried:
            with scope.following(carried.start):
                is_shared = scope.chance(0.45) and self.states
                self.states.append(self.states[-1] if is_shared else carried.kind(scope, trips * _MOST_REPEATS))
                self.initial.append(self.states[-1].start())

    def enter(self, body):
        self._old = [body.input(state.anew()) for state in self.states]
        body.pool += [x for x in self._old if not x.is_sequence]

    def trip(self, body):
        compute(body, self._plan.before)
        new, readable, sources = [], [], []
        for k, (carried, state, old) in enumerate(zip(self._plan.carried, self.states, self._old, strict=True)):
            peers = [j for j, other in enumerate(self.states) if other is state]
            with body.following(carried.update):
                sources.append(body.one_of(*peers) if body.unless(0.8) else peers[peers.index(k) - 1])
                is_kept, offers_old = body.chance(0.4 if len(peers) > 1 else 0.05), body.chance(0.5)
                new.append(old if is_kept else _advance(body, state, old))
            readable.append(old if offers_old else new[-1])
        # The old values stay in the pool, so some are read after their update.
        body.pool += [x for x in readable if not x.is_sequence]
        compute(body, self._plan.after)
        return [new[source] for source in sources]

    def leave(self, names):
        scope = self._scope
        for name, state in zip(names, self.states, strict=False):
            final = scope.named(name, state.anew())
            if final.is_sequence and (scope.depth or scope.chance(0.7)):
                axis = scope.integer(0, final.rank)
                shape = (*final.shape[:axis], Dim(1, self._most_items), *final.shape[axis:])
                attributes = {"axis": axis, "new_axis": 1}
                final = scope.apply("ConcatFromSequence", final, attributes=attributes, shape=shape, is_sequence=False)
            scope.offer(final)


def _rows(body, suits=lambda x: True):
    """The scan outputs. A value whose shape may change between trips leaves as a checksum."""
    wanted = _leftovers(body) + [body.one_of(*body.pool[-6:]) for _ in range(body.one_of(0, 0, 1, 2))]

    def fits(x):
        return body.is_outer(x.shape) and x.rank < 4 and most_elements(x.shape) <= 3000 and suits(x)

    return [x if fits(x) else o.checksum(body, x) for x in wanted]


def _trip_count(scope):
    """A scalar, which may be zero or negative, and its upper bound."""
    if scope.depth == 0:
        return MOST_TRIPS if scope.chance(0.25) else scope.inputs[0], MOST_TRIPS
    most = _MOST_INNER_TRIPS
    if scope.chance(0.5):
        return scope.node("Mod", o.tensor(scope, INT64, ()), most + 1), most
    return scope.one_of(1, most, most, 0), most


def _loop(scope, plan):
    form = scope.one_of("for", "for", "for", "break", "both", "while")
    limit, most = _trip_count(scope)
    carried, body = _Carried(scope, plan, most), scope.child()
    trip, going = body.input(_COUNTER, bound=most), body.input(_FLAG)
    body.pool.append(trip)
    carried.enter(body)
    new = carried.trip(body)
    if form != "for":
        going = o.condition(body, odds=5)
    if form == "while":
        going = body.apply("And", going, body.node("Less", body.node("Add", trip, 1), limit))
        limit = scope.one_of("", movement.END)
    first = o.condition(scope, odds=7) if form in ("both", "while") else ""
    rows = _rows(body)
    names = scope.emit("Loop", [limit, first, *carried.initial], len(new + rows), body=body.graph([going, *new, *rows]))
    carried.leave(names)
    trips = Dim(0, most)
    for name, row in zip(names[len(new) :], rows, strict=True):
        stacked = scope.named(name, row, shape=(trips, *row.shape))
        if not is_static(row.shape):
            # After no trips, onnxruntime gives 0 for each dimension that is not declared.
            stacked = scope.apply("Reshape", stacked, scope.sizes(stacked.shape), attributes={"allowzero": 1})
        scope.offer(stacked)


def _scan(scope, plan):
    # onnxruntime refuses to scan nothing.
    most = 8 if scope.depth == 0 else 3
    lengths = [dim for x in scope.pool for dim in x.shape if low(dim) and high(dim) <= most]
    length = scope.one_of(*lengths, between(most, most))
    carried, body = _Carried(scope, plan, high(length)), scope.child()
    carried.enter(body)
    sources, axes = [], []
    for _ in range(scope.one_of(1, 1, 2)):
        shape = tuple(dim for dim in o.random_shape(scope, scope.one_of(0, 1, 1, 2), 300) if low(dim))
        axes.append(axis := scope.integer(0, len(shape)))
        sources.append(o.tensor(scope, o.random_dtype(scope), (*shape[:axis], length, *shape[axis:])))
        body.offer(body.input(sources[-1], shape=shape))
    new = carried.trip(body)
    rows = _rows(body, lambda x: least_elements(x.shape)) or [o.checksum(body, new[0])]
    row_axes = [scope.integer(0, row.rank) for row in rows]
    names = scope.emit(
        "Scan",
        [*carried.initial, *sources],
        len(new + rows),
        body=body.graph(new + rows),
        num_scan_inputs=len(sources),
        scan_input_axes=axes,
        scan_input_directions=[scope.one_of(0, 1) for _ in sources],
        scan_output_axes=row_axes,
        scan_output_directions=[scope.one_of(0, 1) for _ in rows],
    )
    carried.leave(names)
    for name, row, axis in zip(names[len(new) :], rows, row_axes, strict=True):
        scope.offer(scope.named(name, row, shape=(*row.shape[:axis], length, *row.shape[axis:])))
