"""The workloads as one would write them in PyTorch. Importing this needs PyTorch.

Each takes a `Loops`, which says how its trips are run, and gives a function of no arguments that runs them. A product
that needs no state is lifted out of the loop. Only a while loop makes the host read a value.
"""

import functools

import torch
from torch.nn import functional

from bench.runners import placed

_TRIPS_PER_LOOK = 8


class Loops:
    """With `compiles`, a loop's step goes through `torch.compile`. With `graphs`, the loop is a CUDA graph."""

    def __init__(self, compiles, graphs):
        self._compiles, self._graphs = compiles, graphs

    def compiled(self, function):
        return torch.compile(function, fullgraph=True, dynamic=False) if self._compiles else function

    def captured(self, function):
        return _as_graph(function) if self._graphs else function

    def scan(self, step, trips, unroll=1):
        """A function from a state and the scanned inputs to the last state and the stacked rows.

        `step(*state, *inputs)` gives the next state and its rows. Up to `unroll` trips are compiled together, which
        pays where they fuse into one kernel.
        """
        together = max(count for count in range(1, unroll + 1) if trips % count == 0)

        @self.compiled
        def several(state, inputs):
            rows = []
            for trip in range(together):
                state, row = step(*state, *[x[trip] for x in inputs])
                rows.append(row)
            return state, rows

        def loop(state, *inputs):
            rows = []
            for first in range(0, trips, together):
                state, more = several(state, [x[first : first + together] for x in inputs])
                rows += more
            return state, [torch.stack(column) for column in zip(*rows, strict=True)]

        return loop

    def repeat(self, step, start, trips, unroll=1):
        """The runner of a counted loop that has only a state."""
        loop = self.scan(lambda *state: (step(*state), ()), trips, unroll)
        return self.captured(lambda: loop(start)[0])

    def while_loop(self, step, goes_on, start):
        """The data decides the length, so a graph holds a few trips, after which the host reads the condition.

        `step` must not change a state that has finished.
        """
        step, held = self.compiled(step), [x.clone() for x in start]

        @self.captured
        def advance():
            state = held
            for _ in range(_TRIPS_PER_LOOK):
                state = step(*state)
            for old, new in zip(held, state, strict=True):
                old.copy_(new)
            return goes_on(*state)

        def loop():
            for old, new in zip(held, start, strict=True):
                old.copy_(new)
            while advance():
                pass
            return held

        return loop


def _as_graph(function):
    # Libraries set themselves up on first use, which must happen before the capture and off the default stream.
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        function()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        outputs = function()

    # A graph does not keep alive the tensors that it reads, and `function` does.
    def replay(_function=function):
        graph.replay()
        return outputs

    return replay


def scalar_ode(loops, trips, angle, speed, damping, dt):
    def step(q, v):
        v = v.sub(q.sin().add(v, alpha=damping), alpha=dt)
        return q.add(v, alpha=dt), v

    return loops.repeat(step, (angle, speed), trips, unroll=40)


def gru_cell(loops, h0, xs, w, u, bias):
    def step(h, from_x):
        (xr, xz, xn), (hr, hz, hn) = from_x.chunk(3, 1), (h @ u).chunk(3, 1)
        n = torch.addcmul(xn, (xr + hr).sigmoid(), hn).tanh()
        h = torch.lerp(n, h, (xz + hz).sigmoid())
        return (h,), (h,)

    loop = loops.scan(step, len(xs))
    return loops.captured(lambda: _flat(loop((h0,), functional.linear(xs, w.T, bias))))


def library_gru(loops, h0, xs, w, u, bias):
    """`nn.GRU`, which on a GPU is cuDNN's."""
    layer = torch.nn.GRU(len(w), len(u), device=w.device)
    parameters = {"weight_ih_l0": w.T, "weight_hh_l0": u.T, "bias_ih_l0": bias, "bias_hh_l0": torch.zeros_like(bias)}
    layer.load_state_dict(parameters)
    layer.eval()

    def run():
        hs, last = layer(xs, h0[None])
        return last[0], hs

    return loops.captured(run)


def selective_scan(loops, h0, xs, dts, bs, cs, a):
    def step(h, x, dt, b, c):
        h = torch.addcmul((dt * a).exp() * h, dt * x, b)
        return (h,), (h @ c,)

    loop = loops.scan(step, len(xs), unroll=10)
    return loops.captured(lambda: _flat(loop((h0,), xs, dts, bs, cs)))


def heat_stencil(loops, trips, start, rate, remaining, **_):
    def step(u):
        padded = functional.pad(u, (1, 1, 1, 1))
        around = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
        return ((remaining * u).add(around, alpha=rate),)

    return loops.repeat(step, (start,), trips)


def while_solver(loops, reward, tolerance, transitions, go):
    def step(v, going):
        new = torch.where(going, torch.addmv(reward, transitions, v), v)
        return new, (new - v).abs().max() > tolerance

    loop = loops.while_loop(step, lambda _, going: going, (reward, torch.tensor(go, device=reward.device)))
    return lambda: loop()[:1]


def greedy_decoder(loops, trips, first, embedding, positions, gain, empty, scale, **weights):
    """The cache has its full length from the start, and is masked, so that one compiled step serves all trips.

    It never tests for the stop token, which a CUDA graph could not do. That is in PyTorch's favour.
    """
    heads, _, depth = empty.shape
    keys, values = (empty.new_zeros(heads, trips, depth) for _ in range(2))
    places = torch.arange(trips, device=empty.device)[:, None]
    masks = empty.new_full((trips, trips), -torch.inf).triu(1)

    def step(token, place, position, mask):
        x = functional.embedding(token, embedding) + position
        q, k, v = (functional.layer_norm(x, gain.shape, gain) @ weights["w_qkv"]).view(3, heads, 1, depth)
        keys.index_copy_(1, place, k)
        values.index_copy_(1, place, v)
        mixed = torch.baddbmm(mask, q, keys.mT, alpha=scale).softmax(-1) @ values
        x = torch.addmm(x, mixed.view(1, -1), weights["w_out"])
        x = torch.addmm(x, (functional.layer_norm(x, gain.shape, gain) @ weights["w_up"]).relu(), weights["w_down"])
        token = (x @ weights["w_logits"]).argmax(1)
        return (token,), (token,)

    loop = loops.scan(step, trips)
    return loops.captured(lambda: [*loop((first,), places, positions, masks)[1], keys])


def ode_vmap(loops, starts, mus, duration, first_wish, tolerance, exponent, safety, least_factor, most_factor, **c):
    """The two coordinates lie apart, so that a step is elementwise throughout. With no time left, a step is empty."""
    mu = mus[:, 0]

    def force(x, v):
        return mu * (1 - x * x) * v - x

    def step(x, v, left, wish, steps):
        h = torch.minimum(wish, left)
        a1 = force(x, v)
        v2 = v + 0.5 * h * a1
        a2 = force(x + 0.5 * h * v, v2)
        v3 = v + 0.75 * h * a2
        a3 = force(x + 0.75 * h * v2, v3)
        x4 = x + h * (c["b1"] * v + c["b2"] * v2 + c["b3"] * v3)
        v4 = v + h * (c["b1"] * a1 + c["b2"] * a2 + c["b3"] * a3)
        gap_x = c["e1"] * v + c["e2"] * v2 + c["e3"] * v3 + c["e4"] * v4
        gap_v = c["e1"] * a1 + c["e2"] * a2 + c["e3"] * a3 + c["e4"] * force(x4, v4)
        error = h * torch.maximum(gap_x.abs(), gap_v.abs()) / tolerance
        accepted, wish = error <= 1, h * (safety * error**exponent).clamp(least_factor, most_factor)
        x, v = torch.where(accepted, x4, x), torch.where(accepted, v4, v)
        return x, v, torch.where(accepted, left - h, left), wish, steps + (left > 0)

    start = (
        *starts.T.contiguous(),
        *(x.flatten().expand_as(mu).clone() for x in (duration, first_wish, c["no_steps"])),
    )
    loop = loops.while_loop(step, lambda *state: (state[2] > 0).any(), start)

    def run():
        x, v, _, _, steps = loop()
        return torch.stack([x, v], 1), steps.mean()

    return run


def cross_entropy(loops, mean0, spread0, noises, mixing, goal, shares, least_spread, **_):
    def step(mean, spread, noise):
        offsets = spread * noise
        losses = ((mean + offsets) @ mixing - goal).square().sum(1)
        ranked = offsets.index_select(0, losses.argsort())
        return (torch.addmm(mean, shares, ranked), (shares @ ranked.square()).sqrt() + least_spread), ()

    loop = loops.scan(step, len(noises))
    return loops.captured(lambda: loop((mean0, spread0), noises)[0])


def top_p(loops, first, draws, embedding, w_logits, nucleus, **_):
    def step(token, draw):
        descending, order = (functional.embedding(token, embedding) @ w_logits)[0].softmax(0).sort(descending=True)
        through = descending.cumsum(0)
        mass = (descending * (through - descending < nucleus)).sum()
        place = (through < draw * mass).sum(0, keepdim=True)
        token = order.gather(0, place)
        return (token,), (token, descending.gather(0, place)[0])

    loop = loops.scan(step, len(draws))
    return loops.captured(lambda: loop((first,), draws)[1])


def convolution(loops, trips, start, filters, bias):
    return loops.repeat(lambda x: (functional.conv2d(x, filters, bias, padding=1).tanh(),), (start,), trips)


def half_product(loops, trips, start, w):
    return loops.repeat(lambda x: ((x @ w).tanh(),), (start,), trips)


def _flat(state_and_rows):
    return [x for part in state_and_rows for x in part]


wide_gru = batched_gru = gru_cell
large_stencil = huge_stencil = heat_stencil
wide_selective_scan, wide_decoder, ode_map = selective_scan, greedy_decoder, ode_vmap


def compile_peer(name, workload, device, compiles=False, graphs=False):
    """A runner on "cpu" or "cuda", which compiles and captures on its first call."""

    def tensor(x):
        return torch.tensor(x, device=device)

    # TF32 would round a product's operands to fewer bits than the others use.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    if compiles:
        torch.compiler.reset()  # All loops share their code, of which it keeps only a few versions.
    arguments = {key: x if torch.is_tensor(x) else int(x) for key, x in placed(workload.feeds, tensor).items()}
    arguments |= {key: tensor(x) if x.ndim else x.item() for key, x in workload.constants.items()}
    runner = functools.cache(lambda: globals()[name](Loops(compiles, graphs), **arguments))

    @torch.no_grad()
    def run():
        outputs = runner()()
        if device == "cuda":
            torch.cuda.synchronize()
        return outputs

    return run
