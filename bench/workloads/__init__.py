"""Loop models for measuring. Each function takes `trips` and, where it has one, the `size` of its state.

Weights and feeds are seeded, so the same arguments give the same workload everywhere.
"""

import inspect

from bench.workloads.building import Workload as Workload
from bench.workloads.ensembles import ode_map, ode_vmap
from bench.workloads.small import (
    greedy_decoder,
    gru_cell,
    heat_stencil,
    list_append,
    one_trip,
    scalar_ode,
    scatter_into_buffer,
    selective_scan,
    while_solver,
)
from bench.workloads.wide import (
    batched_gru,
    convolution,
    cross_entropy,
    half_product,
    huge_stencil,
    large_stencil,
    top_p,
    wide_decoder,
    wide_gru,
    wide_selective_scan,
)

WORKLOADS = {}


def _listed(*builders):
    named = {builder.__name__: builder for builder in builders}
    WORKLOADS.update(named)
    return tuple(named)


SMALL_BODIES = _listed(scalar_ode, gru_cell, selective_scan, heat_stencil, while_solver, greedy_decoder)
OVERHEADS = _listed(list_append, scatter_into_buffer, one_trip)
ENSEMBLES = _listed(ode_vmap, ode_map)
MIDDLING_BODIES = _listed(cross_entropy, top_p, wide_selective_scan, batched_gru, wide_decoder)
LARGE_BODIES = _listed(wide_gru, large_stencil, huge_stencil, convolution, half_product)

WIDE = ENSEMBLES + MIDDLING_BODIES + LARGE_BODIES
TIMED_ON_A_GPU = SMALL_BODIES + WIDE


def tiny(name, trips=12):
    """The same model at a size that the simulator runs at once."""
    builder = WORKLOADS[name]
    return builder(trips, **({"size": 8} if "size" in inspect.signature(builder).parameters else {}))
