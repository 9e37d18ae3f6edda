"""Loops whose bodies are small at their default sizes."""

import numpy as np

from bench.workloads.building import build, weights


def scalar_ode(trips=10_000):
    """A damped pendulum by symplectic Euler. There is next to no arithmetic, so this measures the cost of a trip."""
    text = """pendulum (int64 trips, float angle, float speed) => (float last_angle, float last_speed) {
      last_angle, last_speed = Loop(trips, , angle, speed) <
        body = step (int64 i, bool c, float q, float v) => (bool c1, float q1, float v1) {
          c1 = Identity(c)
          gravity = Sin(q)
          drag = Mul(damping, v)
          force = Add(gravity, drag)
          dv = Mul(dt, force)
          v1 = Sub(v, dv)
          dq = Mul(dt, v1)
          q1 = Add(q, dq)
        }>
    }"""
    return build(text, {"trips": trips, "angle": 1.0, "speed": 0.0}, damping=0.1, dt=1e-3)


def gru_cell(trips=500, size=64, batch=1):
    """A GRU written out in operators, as a custom cell is exported, scanned over a sequence."""
    rng = np.random.default_rng(1)
    state = f"{batch}, {size}"
    text = f"""gru (float[{state}] h0, float[T, {state}] xs) => (float[{state}] last, float[T, {state}] hs) {{
      last, hs = Scan(h0, xs) <num_scan_inputs = 1,
        body = step (float[{state}] h, float[{state}] x) => (float[{state}] h1, float[{state}] row) {{
          from_x = Gemm(x, w, bias)
          from_h = MatMul(h, u)
          xr, xz, xn = Split<axis = 1, num_outputs = 3>(from_x)
          hr, hz, hn = Split<axis = 1, num_outputs = 3>(from_h)
          r0 = Add(xr, hr)
          r = Sigmoid(r0)
          z0 = Add(xz, hz)
          z = Sigmoid(z0)
          reset = Mul(r, hn)
          n0 = Add(xn, reset)
          n = Tanh(n0)
          gap = Sub(h, n)
          kept = Mul(z, gap)
          h1 = Add(n, kept)
          row = Identity(h1)
        }}>
    }}"""
    feeds = {"h0": np.zeros((batch, size)), "xs": rng.standard_normal((trips, batch, size))}
    w, u = weights(rng, size, 3 * size), weights(rng, size, 3 * size)
    return build(text, feeds, w=w, u=u, bias=0.1 * rng.standard_normal(3 * size))


def selective_scan(trips=500, size=64, states=16):
    """A state-space layer whose step size and projections depend on the input."""
    rng = np.random.default_rng(2)
    column, row, state = f"{size}, 1", states, f"{size}, {states}"
    text = f"""ssm (float[{state}] h0, float[T, {column}] xs, float[T, {column}] dts, float[T, {row}] bs,
                    float[T, {row}] cs) => (float[{state}] last, float[T, {size}] ys) {{
      last, ys = Scan(h0, xs, dts, bs, cs) <num_scan_inputs = 4,
        body = step (float[{state}] h, float[{column}] x, float[{column}] dt, float[{row}] b, float[{row}] c)
            => (float[{state}] h1, float[{size}] y) {{
          rate = Mul(dt, a)
          decay = Exp(rate)
          kept = Mul(decay, h)
          drive = Mul(dt, x)
          fresh = Mul(drive, b)
          h1 = Add(kept, fresh)
          y = MatMul(h1, c)
        }}>
    }}"""
    feeds = {
        "h0": np.zeros((size, states)),
        "xs": rng.standard_normal((trips, size, 1)),
        "dts": rng.uniform(0.01, 0.1, (trips, size, 1)),
        "bs": rng.standard_normal((trips, states)),
        "cs": rng.standard_normal((trips, states)),
    }
    return build(text, feeds, a=-rng.uniform(0.5, 4, (size, states)))


def heat_stencil(trips=300, size=64):
    """Explicit diffusion on a square whose border is held at zero."""
    grid = f"float[{size}, {size}]"
    text = f"""heat (int64 trips, {grid} start) => ({grid} last) {{
      last = Loop(trips, , start) <body = step (int64 i, bool c, {grid} u) => (bool c1, {grid} u1) {{
          c1 = Identity(c)
          padded = Pad(u, pads)
          north = Slice(padded, north_from, north_to)
          south = Slice(padded, south_from, south_to)
          west = Slice(padded, west_from, west_to)
          east = Slice(padded, east_from, east_to)
          around = Sum(north, south, west, east)
          inflow = Mul(rate, around)
          kept = Mul(remaining, u)
          u1 = Add(kept, inflow)
        }}>
    }}"""
    corners = {"north": (0, 1), "south": (2, 1), "west": (1, 0), "east": (1, 2)}
    bounds = {f"{side}_from": corner for side, corner in corners.items()}
    bounds |= {f"{side}_to": np.add(corner, size) for side, corner in corners.items()}
    feeds = {"trips": trips, "start": np.random.default_rng(3).random((size, size))}
    return build(text, feeds, pads=[1, 1, 1, 1], rate=0.2, remaining=0.2, **bounds)


def while_solver(trips=300, size=64):
    """A Markov chain's discounted values by fixed-point iteration. The data stops it, after about `trips` trips."""
    rng = np.random.default_rng(4)
    vector = f"float[{size}]"
    text = f"""values ({vector} reward, float tolerance) => ({vector} last) {{
      last = Loop(, go, reward) <body = step (int64 i, bool c, {vector} v) => (bool again, {vector} v1) {{
          future = MatMul(transitions, v)
          v1 = Add(reward, future)
          change = Sub(v1, v)
          sizes = Abs(change)
          largest = ReduceMax<keepdims = 0>(sizes)
          again = Greater(largest, tolerance)
        }}>
    }}"""
    # The change shrinks by the discount on each trip. The tolerance lies between two trips, so rounding picks neither.
    discount = 0.01 ** (1 / trips)
    transitions = rng.random((size, size))
    transitions *= discount / transitions.sum(axis=1, keepdims=True)
    reward = rng.uniform(0.5, 1.5, size)
    change = np.linalg.matrix_power(transitions, trips) @ reward
    feeds = {"reward": reward, "tolerance": change.max() / np.sqrt(discount)}
    return build(text, feeds, transitions=transitions, go=True)


def greedy_decoder(trips=128, size=64, heads=4, vocabulary=256):
    """One transformer layer that feeds on its own best token. Its KV cache starts empty and grows by Concat."""
    rng = np.random.default_rng(5)
    depth = size // heads
    cache = f"float[{heads}, ?, {depth}]"
    text = f"""decoder (int64 trips, int64[1] first, int64[1] stop) => (int64[?, 1] tokens, {cache} keys) {{
      last, keys, values, tokens = Loop(trips, go, first, empty, empty) <
        body = step (int64 i, bool c, int64[1] token, {cache} ks, {cache} vs)
            => (bool again, int64[1] best, {cache} ks1, {cache} vs1, int64[1] row) {{
          word = Gather(embedding, token)
          place = Gather(positions, i)
          x = Add(word, place)
          normal = LayerNormalization(x, gain)
          qkv = MatMul(normal, w_qkv)
          by_head = Reshape(qkv, head_shape)
          q, k, v = Split<axis = 0, num_outputs = 3>(by_head)
          ks1 = Concat<axis = 1>(ks, k)
          vs1 = Concat<axis = 1>(vs, v)
          turned = Transpose<perm = [0, 2, 1]>(ks1)
          scores = MatMul(q, turned)
          scaled = Mul(scores, scale)
          attention = Softmax(scaled)
          mixed = MatMul(attention, vs1)
          joined = Reshape(mixed, row_shape)
          attended = Gemm(joined, w_out, x)
          normal2 = LayerNormalization(attended, gain)
          wide = MatMul(normal2, w_up)
          active = Relu(wide)
          y = Gemm(active, w_down, attended)
          logits = MatMul(y, w_logits)
          best = ArgMax<axis = 1, keepdims = 0>(logits)
          row = Identity(best)
          stopped = Equal(best, stop)
          going = Not(stopped)
          again = Squeeze(going)
        }}>
    }}"""
    return build(
        text,
        # No token is the stop token, so that the length is `trips` although the model tests for it.
        {"trips": trips, "first": [1], "stop": [vocabulary]},
        go=True,
        empty=np.zeros((heads, 0, depth)),
        embedding=rng.standard_normal((vocabulary, size)),
        positions=rng.standard_normal((trips, size)),
        gain=np.ones(size),
        head_shape=[3 * heads, 1, depth],
        row_shape=[1, size],
        scale=depth**-0.5,
        w_qkv=weights(rng, size, 3 * size),
        w_out=weights(rng, size, size),
        w_up=weights(rng, size, 4 * size),
        w_down=weights(rng, 4 * size, size),
        w_logits=weights(rng, size, vocabulary),
    )


def list_append(trips=1000, size=32):
    """`rows.append(x)` and then `stack(rows)`, which is quadratic if each append copies the list."""
    vector = f"float[{size}]"
    text = f"""append (int64 trips, {vector} start) => (float[?, {size}] stacked) {{
      empty = SequenceEmpty<dtype = 1>()
      last, filled = Loop(trips, , start, empty) <
        body = step (int64 i, bool c, {vector} x, seq({vector}) rows) => (bool c1, {vector} x1, seq({vector}) rows1) {{
          c1 = Identity(c)
          kept = Mul(x, decay)
          x1 = Add(kept, start)
          rows1 = SequenceInsert(rows, x1)
        }}>
      stacked = ConcatFromSequence<axis = 0, new_axis = 1>(filled)
    }}"""
    return build(text, {"trips": trips, "start": np.random.default_rng(6).random(size)}, decay=0.99)


def scatter_into_buffer(trips=1000, size=32):
    """`buffer[i] = x`, which is quadratic if each update copies the buffer."""
    vector, table = f"float[{size}]", f"float[{trips}, {size}]"
    text = f"""scatter (int64 trips, {vector} start) => ({table} filled) {{
      zeros = ConstantOfShape(shape)
      last, filled = Loop(trips, , start, zeros) <
        body = step (int64 i, bool c, {vector} x, {table} rows) => (bool c1, {vector} x1, {table} rows1) {{
          c1 = Identity(c)
          kept = Mul(x, decay)
          x1 = Add(kept, start)
          where = Unsqueeze(i, first_axis)
          rows1 = ScatterND(rows, where, x1)
        }}>
    }}"""
    feeds = {"trips": trips, "start": np.random.default_rng(7).random(size)}
    return build(text, feeds, decay=0.99, shape=[trips, size], first_axis=[0])


def one_trip(trips=1, size=8):
    """A loop that does almost nothing, once: what a call costs."""
    vector = f"float[{size}]"
    text = f"""once (int64 trips, {vector} start) => ({vector} last) {{
      last = Loop(trips, , start) <body = step (int64 i, bool c, {vector} x) => (bool c1, {vector} x1) {{
          c1 = Identity(c)
          x1 = Add(x, start)
        }}>
    }}"""
    return build(text, {"trips": trips, "start": np.linspace(0, 1, size)})
