"""The workloads, and the functions of test_jit.py, as one would write them in JAX. Importing this needs JAX.

Each takes `unroll`, the trips in one pass of XLA's loop. A product that needs no state is lifted out of the loop.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

UNROLL = 8
"""Enough to spread the cost of a pass of XLA's loop, and still quick to compile."""

_LARGEST_LITERAL_BYTES = 1 << 20
"""A larger weight is an argument. XLA would gain nothing from its values, and compile slowly."""


def _while(goes_on, step, start, unroll):
    """`lax.while_loop`, which has no `unroll`. The later trips of a pass take effect only while the condition holds."""

    def several(state):
        state = step(state)
        for _ in range(unroll - 1):
            going = goes_on(state)
            state = tuple(jnp.where(going, new, old) for new, old in zip(step(state), state, strict=True))
        return state

    return lax.while_loop(goes_on, several, start)


def _repeat(step, start, trips, unroll):
    return lax.scan(lambda state, _: (step(state), None), start, length=trips, unroll=unroll)[0]


def scalar_ode(unroll, trips, angle, speed, damping, dt):
    def step(state):
        q, v = state
        v = v - dt * (jnp.sin(q) + damping * v)
        return q + dt * v, v

    return _repeat(step, (angle, speed), trips, unroll)


def gru_cell(unroll, h0, xs, w, u, bias):
    def step(h, from_x):
        (xr, xz, xn), (hr, hz, hn) = jnp.split(from_x, 3, axis=1), jnp.split(h @ u, 3, axis=1)
        n = jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
        h = n + jax.nn.sigmoid(xz + hz) * (h - n)
        return h, h

    return lax.scan(step, h0, xs @ w + bias, unroll=unroll)


def selective_scan(unroll, h0, xs, dts, bs, cs, a):
    def step(h, row):
        x, dt, b, c = row
        h = jnp.exp(dt * a) * h + dt * x * b
        return h, (h * c).sum(axis=1)  # XLA fuses this with the update, and a product it may not.

    return lax.scan(step, h0, (xs, dts, bs, cs), unroll=unroll)


def associative_scan(unroll, h0, xs, dts, bs, cs, a):
    """The selective scan with no loop: its recurrence is linear, so all trips can be joined as a tree."""

    def join(earlier, later):
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    decays, drives = lax.associative_scan(join, (jnp.exp(dts * a), dts * xs * bs[:, None]))
    hs = decays * h0 + drives
    return hs[-1], (hs * cs[:, None]).sum(axis=2)


def heat_stencil(unroll, trips, start, rate, remaining, **_):
    def step(u):
        padded = jnp.pad(u, 1)
        around = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
        return remaining * u + rate * around

    return [_repeat(step, start, trips, unroll)]


def while_solver(unroll, reward, tolerance, transitions, go):
    def step(state):
        v = reward + transitions @ state[0]
        return v, jnp.abs(v - state[0]).max() > tolerance

    return _while(lambda state: state[1], step, (reward, go), unroll)[:1]


def greedy_decoder(unroll, trips, first, embedding, positions, gain, empty, scale, **weights):
    """JAX's loops keep their shapes, so the cache has its full length from the start, and is masked.

    It never tests for the stop token, so that the loop is counted and can be unrolled. That is in JAX's favour.
    """
    heads, _, depth = empty.shape
    embedding = jnp.asarray(embedding)

    def normal(x):
        return (x - x.mean()) * lax.rsqrt(x.var() + 1e-5) * gain

    def step(state, row):
        (token, keys, values), (i, position) = state, row
        x = embedding[token] + position
        q, k, v = (normal(x) @ weights["w_qkv"]).reshape(3, heads, 1, depth)
        keys, values = (lax.dynamic_update_slice_in_dim(old, new, i, 1) for old, new in ((keys, k), (values, v)))
        scores = jnp.where(jnp.arange(trips) <= i, q @ keys.mT * scale, -jnp.inf)
        x = x + (jax.nn.softmax(scores) @ values).reshape(1, -1) @ weights["w_out"]
        x = x + jax.nn.relu(normal(x) @ weights["w_up"]) @ weights["w_down"]
        token = (x @ weights["w_logits"]).argmax(axis=1)
        return (token, keys, values), token

    cache = jnp.zeros((heads, trips, depth))
    (_, keys, _), tokens = lax.scan(step, (first, cache, cache), (jnp.arange(trips), positions), unroll=unroll)
    return tokens, keys


def scatter_into_buffer(unroll, trips, start, decay, shape, **_):
    def step(i, state):
        x = state[0] * decay + start
        return x, state[1].at[i].set(x)

    return lax.fori_loop(0, trips, step, (start, jnp.zeros(shape.tolist())), unroll=unroll)[1:]


def one_trip(unroll, trips, start):
    return [_repeat(lambda x: x + start, start, trips, unroll)]


def ode_vmap(unroll, starts, mus, duration, first_wish, tolerance, exponent, safety, least_factor, most_factor, **c):
    def solve(start, mu):
        def slope(y):
            return jnp.stack([y[1], mu * (1 - y[0] * y[0]) * y[1] - y[0]])

        def step(state):
            y, left, wish, steps = state
            h = jnp.minimum(wish, left)
            k1 = slope(y)
            k2 = slope(y + 0.5 * h * k1)
            k3 = slope(y + 0.75 * h * k2)
            y4 = y + h * (c["b1"] * k1 + c["b2"] * k2 + c["b3"] * k3)
            gaps = c["e1"] * k1 + c["e2"] * k2 + c["e3"] * k3 + c["e4"] * slope(y4)
            error = h * jnp.abs(gaps).max() / tolerance
            wish = h * jnp.clip(safety * error**exponent, least_factor, most_factor)
            return jnp.where(error <= 1, y4, y), jnp.where(error <= 1, left - h, left), wish, steps + 1

        first = (start, duration.flat[0], first_wish.flat[0], jnp.float32(0))
        end, _, _, steps = _while(lambda state: state[1] > 0, step, first, unroll)
        return end, steps

    ends, counts = jax.vmap(solve)(starts, mus[:, 0])
    return ends, counts.mean()


def cross_entropy(unroll, mean0, spread0, noises, mixing, goal, shares, least_spread, **_):
    def step(state, noise):
        mean, spread = state
        offsets = spread * noise
        losses = jnp.square((mean + offsets) @ mixing - goal).sum(axis=1)
        ranked = offsets[jnp.argsort(losses)]
        return (mean + shares @ ranked, jnp.sqrt(shares @ (ranked * ranked)) + least_spread), None

    return lax.scan(step, (mean0, spread0), noises, unroll=unroll)[0]


def top_p(unroll, first, draws, embedding, w_logits, nucleus, **_):
    embedding = jnp.asarray(embedding)

    def step(token, draw):
        probabilities = jax.nn.softmax((embedding[token] @ w_logits)[0])
        order = jnp.argsort(-probabilities)
        descending = probabilities[order]
        through = descending.cumsum()
        mass = jnp.where(through - descending < nucleus, descending, 0).sum()
        place = (through < draw * mass).sum()
        return order[place][None], (order[place][None], descending[place])

    return lax.scan(step, first, draws, unroll=unroll)[1]


def convolution(unroll, trips, start, filters, bias):
    return [
        _repeat(lambda x: jnp.tanh(lax.conv(x, filters, (1, 1), "SAME") + bias[:, None, None]), start, trips, unroll)
    ]


def half_product(unroll, trips, start, w):
    return [_repeat(lambda x: jnp.tanh(jnp.matmul(x, w, precision="default")), start, trips, unroll)]


wide_gru = batched_gru = gru_cell
large_stencil = huge_stencil = heat_stencil
wide_selective_scan, wide_decoder = selective_scan, greedy_decoder
ode_map = ode_vmap  # `lax.map` would solve one row after another.


def compile_peer(name, workload, platform, unroll=1):
    """A runner on "cpu" or "gpu", whose first call compiles it, with the trip count and the small weights built in."""
    fixed = {key: x for key, x in workload.constants.items() if x.nbytes <= _LARGEST_LITERAL_BYTES}
    fixed |= {key: int(x) for key, x in workload.feeds.items() if key == "trips"}
    arrays = {key: x for key, x in (workload.feeds | workload.constants).items() if key not in fixed}
    arrays = jax.device_put(arrays, jax.devices(platform)[0])
    function = jax.jit(lambda arrays: list(globals()[name](unroll, **arrays, **fixed)))

    def run():
        outputs = function(arrays)
        for output in outputs:
            output.block_until_ready()
        return outputs

    # On a GPU the default rounds a product's operands to fewer bits than the others use.
    jax.config.update("jax_default_matmul_precision", "highest")
    return run


def wave(unroll, start, steps):
    def step(state):
        before, u = state
        bend = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        return u, before.at[1:-1, 1:-1].set(2 * u[1:-1, 1:-1] - before[1:-1, 1:-1] + 0.2 * bend)

    return _repeat(step, (start, start), steps, unroll)[1]


def lu(unroll, matrix):
    """A slice cannot shrink from trip to trip, so the whole matrix is updated under a mask, as in JAX's own LU."""
    index = jnp.arange(len(matrix))

    def step(k, a):
        column = jnp.where(index > k, a[:, k] / a[k, k], a[:, k])
        update = jnp.outer(jnp.where(index > k, column, 0), jnp.where(index > k, a[k], 0))
        return (a - update).at[:, k].set(column)

    return lax.fori_loop(0, len(matrix) - 1, step, matrix, unroll=unroll)


def lorenz(unroll, y, steps):
    def slope(s):
        return jnp.array([10 * (s[1] - s[0]), s[0] * (28 - s[2]) - s[1], s[0] * s[1] - 8 / 3 * s[2]])

    def step(y, _, h=0.002):
        k1 = slope(y)
        k2 = slope(y + h / 2 * k1)
        k3 = slope(y + h / 2 * k2)
        y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + h * k3))
        return y, y

    return lax.scan(step, y, length=steps, unroll=unroll)[1]


def neurons(unroll, drive, steps):
    def step(state):
        voltage, spikes = state
        voltage += 0.1 * (drive - voltage)
        fired = voltage > 1
        return jnp.where(fired, voltage - drive, voltage), spikes + fired

    return _repeat(step, (jnp.zeros_like(drive), jnp.zeros(len(drive), int)), steps, unroll)[1]


def forward(unroll, emissions, transitions):
    def step(alpha, emission):
        alpha = emission * (alpha @ transitions)
        alpha /= alpha.sum()
        return alpha, alpha

    return jnp.concatenate([emissions[:1], lax.scan(step, emissions[0], emissions[1:], unroll=unroll)[1]])


def knapsack(unroll, weights, values, capacity):
    """The inner loop reads only what it has not yet written, so it is one array expression."""

    def step(best, item):
        weight, value = item
        padded = jnp.pad(best, (capacity + 1, 0), constant_values=-jnp.inf)
        return jnp.maximum(best, lax.dynamic_slice_in_dim(padded, capacity + 1 - weight, capacity + 1) + value), None

    return lax.scan(step, jnp.zeros(capacity + 1), (weights, values), unroll=unroll)[0]


def gauss_seidel(unroll, start, sweeps):
    def row(i, u):
        def point(j, u):
            return u.at[i, j].set(0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]))

        return lax.fori_loop(1, u.shape[1] - 1, point, u, unroll=unroll)

    return _repeat(lambda u: lax.fori_loop(1, u.shape[0] - 1, row, u), start, sweeps, 1)


def _escape_time(unroll, size, most, pixel):
    i, j = divmod(pixel, size)

    def goes_on(state):
        x, y, count = state
        return (count < most) & (x * x + y * y <= 4)

    def step(state):
        x, y, count = state
        return x * x - y * y + 3 * j / size - 2, 2 * x * y + 3 * i / size - 1.5, count + 1

    return _while(goes_on, step, (0.0, 0.0, 0), unroll)[2]


def mandelbrot(unroll, size, most):
    """All pixels step together until the last has escaped."""
    return jax.vmap(functools.partial(_escape_time, unroll, size, most))(jnp.arange(size * size)).reshape(size, size)


def mandelbrot_map(unroll, size, most):
    """One pixel after another, which wastes no step."""
    return lax.map(functools.partial(_escape_time, unroll, size, most), jnp.arange(size * size)).reshape(size, size)


def compile_twin(name, arguments, unroll=1):
    """A function from NumPy's arrays to one, with the integers among `arguments` built in. It needs `enable_x64`."""
    counts = [place for place, x in enumerate(arguments) if isinstance(x, int)]
    function = jax.jit(functools.partial(globals()[name], unroll), static_argnums=counts)
    return lambda *arguments: np.asarray(function(*arguments))
