"""A mixture of gated MLPs, at a cost in proportion to the routes taken. No token is dropped.

A route is one token's visit to one expert. The routes are sorted by expert and cut into tiles, each
of one expert. A loop runs a few tiles in each trip, until none is left. Axes: g tiles, m the routes
of a tile, i inputs, o outputs.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from grpox.models.int8 import as_float
from grpox.models.ops.indexing import take_or_zero
from grpox.models.ops.matmul import batched_matmul


class Projection(NamedTuple):
    """[experts, inputs, outputs] kernels and, if they are int8, their [experts, outputs] steps."""

    kernels: jax.Array
    steps: jax.Array | None


class Experts(NamedTuple):
    """The experts on one device."""

    gate: Projection
    up: Projection
    down: Projection


@dataclasses.dataclass(frozen=True)
class Tiling:
    """`size` routes make a tile, and `per_trip` tiles a trip."""

    size: int
    per_trip: int

    @classmethod
    def choose(cls, routes: int, experts: int, devices: int) -> Self:
        """The largest tiles whose padding is at most half of the routes, however those fall.

        Each expert pads its last tile, and each of the devices that share them its last trip.
        """
        per_trip = max(1, min(16, experts // devices // 4, routes // devices // 4))
        size = max(1, min(512, routes // (2 * (experts + devices * per_trip))))
        return cls(size - size % 8 if size > 8 else size, per_trip)


class Schedule(NamedTuple):
    """The routes in the order of their experts.

    Attributes:
        order: [routes] their indices.
        route_ends, tile_ends: [experts] where each expert's routes end in it, and its tiles.
    """

    order: jax.Array
    route_ends: jax.Array
    tile_ends: jax.Array

    @classmethod
    def of(cls, routes: jax.Array, experts: int, tiling: Tiling) -> Self:
        """For [tokens, k] routes. One that is not below `experts` is left out."""
        loads = (routes.reshape(-1, 1) == jnp.arange(experts)).sum(0)
        tiles = -(-loads // tiling.size)
        return cls(jnp.argsort(routes.ravel()), jnp.cumsum(loads), jnp.cumsum(tiles))

    def trips(self, tiling: Tiling) -> jax.Array:
        return -(-self.tile_ends[-1] // tiling.per_trip)

    def trip(self, number: jax.Array, tiling: Tiling) -> tuple[jax.Array, jax.Array]:
        """Each tile's expert, and its [g, m] routes. Padding is out of range."""
        tiles = number * tiling.per_trip + jnp.arange(tiling.per_trip)
        experts = (tiles[:, None] >= self.tile_ends[:-1]).sum(1)
        first_routes, first_tiles = (jnp.pad(x, (1, 0))[experts] for x in self[1:])
        starts = first_routes + (tiles - first_tiles) * tiling.size
        places = starts[:, None] + jnp.arange(tiling.size)
        is_real = places < self.route_ends[experts, None]
        return experts, jnp.where(is_real, self.order[places], len(self.order))


def _run_tiles(dtype: str, x: jax.Array, shares: jax.Array, experts: Experts) -> jax.Array:
    """shares * down(silu(gate(x)) * up(x)), for [g, m, hidden] inputs and each tile's expert."""

    def project(x: jax.Array, projection: Projection) -> jax.Array:
        y = batched_matmul(x, projection.kernels, dtype)
        return y if projection.steps is None else y * projection.steps[:, None]

    inner = jax.nn.silu(project(x, experts.gate)) * project(x, experts.up)
    return project(shares[..., None] * inner, experts.down)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def mix(
    tiling: Tiling, dtype: str, x: jax.Array, shares: jax.Array, experts: Experts, routes: jax.Array
) -> jax.Array:
    """For [tokens, hidden] inputs, the sum of the outputs of each token's experts.

    `routes` names [tokens, k] experts, and `shares` weighs them. A route beyond these experts adds
    nothing. Like a recomputed layer, the backward pass runs the first two projections again.
    """
    schedule = Schedule.of(routes, len(experts.gate.kernels), tiling)

    def run_trip(number: jax.Array, total: jax.Array) -> jax.Array:
        places, operands = _gather(dtype, *schedule.trip(number, tiling), x, shares, experts)
        return total.at[places[0]].add(_run_tiles(dtype, *operands), mode="drop")

    return jax.lax.fori_loop(0, schedule.trips(tiling), run_trip, jnp.zeros_like(x))


def _mix_forward(tiling: Tiling, dtype: str, *operands: Any) -> tuple[jax.Array, Any]:
    return mix(tiling, dtype, *operands), operands


def _mix_backward(tiling: Tiling, dtype: str, operands: Any, d_out: jax.Array) -> tuple[Any, ...]:
    x, shares, experts, routes = operands
    schedule = Schedule.of(routes, len(experts.gate.kernels), tiling)
    is_quantized = experts.gate.steps is not None

    def pull_trip(number: jax.Array, sums: tuple[Any, ...]) -> tuple[Any, ...]:
        places, operands = _gather(dtype, *schedule.trip(number, tiling), x, shares, experts)
        _, pull = jax.vjp(functools.partial(_run_tiles, dtype), *operands)
        d_x, d_shares, d_experts = pull(take_or_zero(d_out, places[0]))
        parts = d_x, d_shares, None if is_quantized else d_experts
        return tuple(
            jax.tree.map(lambda total, x, at=at: total.at[at].add(x, mode="drop"), totals, part)
            for totals, part, at in zip(sums, parts, places, strict=True)
        )

    # Where the experts are frozen, nothing reads their sum, and the compiler removes it.
    zeros = jax.tree.map(jnp.zeros_like, (x, shares.ravel(), None if is_quantized else experts))
    d_x, d_shares, d_experts = jax.lax.fori_loop(0, schedule.trips(tiling), pull_trip, zeros)
    return d_x, d_shares.reshape(shares.shape), d_experts, None


mix.defvjp(_mix_forward, _mix_backward)


def _gather(
    dtype: str,
    chosen: jax.Array,
    visits: jax.Array,
    x: jax.Array,
    shares: jax.Array,
    experts: Experts,
) -> tuple[tuple[jax.Array, ...], tuple[Any, ...]]:
    """Where a trip finds its inputs, its shares and its experts, and a copy of each."""
    tokens = visits // shares.shape[1]
    of_tiles = jax.tree.map(lambda weights: as_float(weights[chosen], dtype), experts)
    return (tokens, visits, chosen), (
        take_or_zero(x, tokens),
        take_or_zero(shares.ravel(), visits),
        of_tiles,
    )
