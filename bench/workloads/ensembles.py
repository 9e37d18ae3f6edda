"""Van der Pol oscillators that differ in their damping, each solved with steps of its own.

The method is Bogacki and Shampine's pair of orders 3 and 2. The slowest oscillator takes roughly `trips` steps. Both
forms give the final states, and the mean number of steps, which shows that a peer has done the same work.
"""

import numpy as np

from bench.workloads.building import build

_CONSTANTS = {
    "one": 1.0,
    "zero": 0.0,
    "half": 1 / 2,
    "three_quarters": 3 / 4,
    **{f"b{k}": b for k, b in enumerate([2 / 9, 1 / 3, 4 / 9], 1)},
    **{f"e{k}": e for k, e in enumerate([-5 / 72, 1 / 12, 1 / 9, -1 / 8], 1)},
    "tolerance": 1e-5,
    "exponent": -1 / 3,
    "safety": 0.9,
    "least_factor": 0.2,
    "most_factor": 5.0,
    "last_axis": [-1],
    "go": True,
}


def _slope(name, at):
    return f"""
      {name}_x, {name}_v = Split<axis = -1, num_outputs = 2>({at})
      {name}_square = Mul({name}_x, {name}_x)
      {name}_room = Sub(one, {name}_square)
      {name}_gain = Mul(mu, {name}_room)
      {name}_push = Mul({name}_gain, {name}_v)
      {name}_force = Sub({name}_push, {name}_x)
      {name} = Concat<axis = -1>({name}_v, {name}_force)"""


_STEP = f"""
      h = Min(wish, left)
      {_slope("k1", "y")}
      h2 = Mul(half, h)  d2 = Mul(h2, k1)  y2 = Add(y, d2)
      {_slope("k2", "y2")}
      h3 = Mul(three_quarters, h)  d3 = Mul(h3, k2)  y3 = Add(y, d3)
      {_slope("k3", "y3")}
      bk1 = Mul(b1, k1)  bk2 = Mul(b2, k2)  bk3 = Mul(b3, k3)  slope = Sum(bk1, bk2, bk3)
      d4 = Mul(h, slope)  y4 = Add(y, d4)
      {_slope("k4", "y4")}
      ek1 = Mul(e1, k1)  ek2 = Mul(e2, k2)  ek3 = Mul(e3, k3)  ek4 = Mul(e4, k4)  gaps = Sum(ek1, ek2, ek3, ek4)
      sizes = Abs(gaps)
      gap = ReduceMax(sizes, last_axis)
      estimate = Mul(h, gap)
      error = Div(estimate, tolerance)
      accepted = LessOrEqual(error, one)
      y1 = Where(accepted, y4, y)
      shortened = Sub(left, h)
      left1 = Where(accepted, shortened, left)
      ideal = Pow(error, exponent)
      cautious = Mul(safety, ideal)
      factor = Clip(cautious, least_factor, most_factor)
      wish1 = Mul(h, factor)
      steps1 = Add(steps, one)"""
"""One attempt, from the state `y`, the time that is `left` and the `wish` for a step. It takes a row or all rows."""


def _ensemble(text, trips, size, rows):
    rng = np.random.default_rng(12)
    feeds = {"starts": rng.uniform(-2, 2, (size, 2)), "mus": rng.uniform(0.1, 2, (size, 1))}
    first = {"duration": trips / 40, "first_wish": 0.01, "no_steps": 0.0}
    header = f"ensemble (float[{size}, 2] starts, float[{size}, 1] mus) => (float[{size}, 2] ends, float mean_steps)"
    return build(header + text, feeds, **_CONSTANTS, **{name: np.full((*rows, 1), x) for name, x in first.items()})


def ode_vmap(trips=200, size=10_000):
    """As `vmap` of a while loop is exported: one loop over all rows, which freezes those that have finished."""
    pair, column = f"float[{size}, 2]", f"float[{size}, 1]"
    text = f"""{{
      mu = Identity(mus)
      ends, lefts, wishes, counts = Loop(, go, starts, duration, first_wish, no_steps) <
        body = step (int64 i, bool c, {pair} y, {column} left, {column} wish, {column} steps)
            => (bool again, {pair} new_y, {column} new_left, {column} new_wish, {column} new_steps) {{
          {_STEP}
          active = Greater(left, zero)
          new_y = Where(active, y1, y)
          new_left = Where(active, left1, left)
          new_wish = Where(active, wish1, wish)
          new_steps = Where(active, steps1, steps)
          unfinished = Greater(new_left, zero)
          flags = Cast<to = 6>(unfinished)
          any = ReduceMax<keepdims = 0>(flags)
          again = Cast<to = 9>(any)
        }}>
      mean_steps = ReduceMean<keepdims = 0>(counts)
    }}"""
    return _ensemble(text, trips, size, [size])


def ode_map(trips=200, size=10_000):
    """As a map is exported: a Scan over the rows that carries nothing, around a while loop."""
    text = f"""{{
      ends, counts = Scan(starts, mus) <num_scan_inputs = 2,
        body = solve (float[2] start, float[1] mu) => (float[2] end, float[1] count) {{
          end, last_left, last_wish, count = Loop(, go, start, duration, first_wish, no_steps) <
            body = step (int64 i, bool c, float[2] y, float[1] left, float[1] wish, float[1] steps)
                => (bool again, float[2] y1, float[1] left1, float[1] wish1, float[1] steps1) {{
              {_STEP}
              unfinished = Greater(left1, zero)
              again = Squeeze(unfinished)
            }}>
        }}>
      mean_steps = ReduceMean<keepdims = 0>(counts)
    }}"""
    return _ensemble(text, trips, size, [])
