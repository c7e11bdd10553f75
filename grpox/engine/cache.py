"""The cache on the devices, and the mixer through which the layers write and read it.

| Layer            | Its cache, on each shard                                              |
| Full attention   | Keys and values in the pool's pages, which the scheduler hands out    |
| Window attention | Keys and values in a ring of pages for each slot, written round again |
| Recurrent        | For each slot, one state and the latest inputs of its convolution     |
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from grpox.engine import recurrent
from grpox.engine.passes import Layout
from grpox.engine.sizes import Sizes, is_paged
from grpox.models import sharding
from grpox.models.decoder import Decoder
from grpox.models.mixing import (
    Kept,
    KeyValues,
    Recurrence,
    RecurrentState,
    heads_on_mesh,
    repeat_heads,
)
from grpox.models.ops import paged_attention
from grpox.models.ops.indexing import take_or_zero
from grpox.models.ops.paged_attention import Reads, WholeRows

# `keys` and `values`, or `state` and `recent`. The first axis is split by shard, and the second,
# which holds heads or channels, over the tensor axis.
LayerCache = dict[str, jax.Array]
_BY_ROWS, _BY_ROWS_AND_HEADS = P(sharding.ROWS), P(sharding.ROWS, "tensor")


def cache_shapes(decoder: Decoder, mesh: sharding.AnyMesh, sizes: Sizes) -> list[dict[str, Any]]:
    """The shapes and shardings of each layer's cache."""
    dtype = np.dtype(decoder.dtype)
    if sizes.stores_bits:
        dtype = np.dtype(f"uint{8 * dtype.itemsize}")

    def by_shard(entries: int, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        layout = NamedSharding(mesh, _BY_ROWS_AND_HEADS)
        return jax.ShapeDtypeStruct((sizes.shards * entries, *shape), dtype, sharding=layout)

    def of_layer(cache: KeyValues | RecurrentState) -> dict[str, Any]:
        if isinstance(cache, RecurrentState):
            return {
                "state": by_shard(sizes.slots, cache.shape, np.float32),
                "recent": by_shard(sizes.slots, cache.recent[::-1], np.float32),
            }
        window = cache.window
        pages = sizes.pages if window is None else sizes.slots * sizes.ring_pages(window)
        page = heads_on_mesh(cache, mesh), sizes.page_tokens, cache.head_dim
        return dict.fromkeys(("keys", "values"), by_shard(pages, page, dtype))

    return [of_layer(kind.cache) for kind in decoder.arch.layer_kinds]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def empty_cache(decoder: Decoder, mesh: sharding.AnyMesh, sizes: Sizes) -> list[LayerCache]:
    """Zeros. A page's unwritten end is read too, with weight 0, and so must not hold a NaN."""
    return jax.tree.map(
        lambda x: sharding.place_new(jnp.zeros(x.shape, x.dtype), x.sharding),
        cache_shapes(decoder, mesh, sizes),
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), donate_argnames="cache")
def copy(
    decoder: Decoder,
    mesh: sharding.AnyMesh,
    sizes: Sizes,
    of_pages: bool,
    cache: list[LayerCache],
    pairs: jax.Array,
) -> list[LayerCache]:
    """Copies [pairs, 2] pages of the pool, or else whole slots of the other layers. -1 is none."""

    def copy_entries(array: jax.Array, pairs: jax.Array) -> jax.Array:
        entries = array.reshape(sizes.pages if of_pages else sizes.slots, -1)
        targets = jnp.where(pairs[:, 1] < 0, len(entries), pairs[:, 1])
        return entries.at[targets].set(entries[pairs[:, 0]], mode="drop").reshape(array.shape)

    specs = _BY_ROWS_AND_HEADS, _BY_ROWS
    on_shards = _on_each_device(mesh, copy_entries, specs, _BY_ROWS_AND_HEADS)
    copied = []
    for kind, arrays in zip(decoder.arch.layer_kinds, cache, strict=True):
        if is_paged(kind.cache) == of_pages:
            arrays = {name: on_shards(array, pairs) for name, array in arrays.items()}
        copied.append(arrays)
    return copied


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Access:
    """What a pass writes and reads in each attention layer of one window.

    Attributes:
        write_pages: [N] each token's page, or one past the pool if the token is not live.
    """

    write_pages: jax.Array
    reads: tuple[Reads, ...] | WholeRows


def plan_access(
    mesh: sharding.AnyMesh, sizes: Sizes, layout: Layout[jax.Array], window: int | None
) -> Access:
    """Worked out once a pass, for all layers with this window."""
    plan = functools.partial(_access_on_shard, sizes, window)
    return _on_each_device(mesh, plan, (_BY_ROWS,), _BY_ROWS)(layout)


def _access_on_shard(sizes: Sizes, window: int | None, layout: Layout[jax.Array]) -> Access:
    live, positions, slots = layout.live, layout.positions, layout.slots
    columns, count = positions // sizes.page_tokens, len(positions)

    def of_tiles(x: jax.Array, tiles: jax.Array) -> jax.Array:
        """A value for each of the tiles' tokens, and 0 where there is none."""
        return take_or_zero(x, tiles)

    def reads(tiles: jax.Array, first: jax.Array, end: jax.Array) -> Reads:
        tables_of_tiles = tables[of_tiles(slots, tiles[:, 0])]
        trip = sizes.trip(count, tiles.shape[1])
        return paged_attention.list_reads(
            tiles, tables_of_tiles, first, end, sizes.page_tokens, trip
        )

    tiles, groups = layout.tiles, layout.groups
    end = of_tiles(jnp.where(live, columns + 1, 0), tiles).max(1)
    work: tuple[Reads, ...] | WholeRows
    if window is None:
        tables, pool_pages = layout.page_tables, sizes.pages
        if layout.is_decode and sizes.decode_kernel != "xla":
            work = WholeRows(tables[slots], jnp.where(live, positions + 1, 1), sizes.decode_kernel)
        else:
            work = (reads(tiles, of_tiles(layout.shared_pages, tiles[:, 0]), end),)
            if len(groups):
                shared = of_tiles(jnp.where(live, layout.shared_pages, 0), groups).max(1)
                work += (reads(groups, jnp.zeros_like(shared), shared),)
    else:
        ring = sizes.ring_pages(window)
        tables = ring * jnp.arange(sizes.slots)[:, None] + jnp.arange(sizes.pages_per_row) % ring
        pool_pages = ring * sizes.slots
        earliest = jnp.maximum(0, of_tiles(positions, tiles[:, 0]) - window + 1)
        work = (reads(tiles, earliest // sizes.page_tokens, end),)
    return Access(jnp.where(live, tables[slots, columns], pool_pages), work)


@dataclasses.dataclass(frozen=True)
class CacheMixer:
    """The `Mixer` of one layer in one pass. It hands back the layer's new cache.

    Attributes:
        access: None in a recurrent layer.
    """

    mesh: sharding.AnyMesh
    dtype: str
    layout: Layout[jax.Array]
    access: Access | None
    arrays: LayerCache

    @property
    def positions(self) -> jax.Array:
        return self._by_shard(self.layout.positions)

    @property
    def is_real(self) -> jax.Array:
        return self._by_shard(self.layout.live)

    def attend(
        self, cache: KeyValues, q: jax.Array, k: jax.Array, v: jax.Array
    ) -> tuple[jax.Array, Kept]:
        def on_device(qkv: Any, pools: LayerCache, positions: jax.Array, access: Access) -> Any:
            q, k, v = qkv

            def write(pool: jax.Array, new: jax.Array) -> jax.Array:
                bits = jax.lax.bitcast_convert_type(new.astype(self.dtype), pool.dtype)
                offsets = positions % pool.shape[2]
                return paged_attention.write(pool, access.write_pages, offsets, bits)

            keys, values = write(pools["keys"], k), write(pools["values"], v)
            out = paged_attention.attend(
                q, positions, keys, values, access.reads, cache.window, self.dtype
            )
            return out, {"keys": keys, "values": values}

        k, v = (repeat_heads(x, heads_on_mesh(cache, self.mesh)) for x in (k, v))
        specs = _BY_ROWS_AND_HEADS, _BY_ROWS_AND_HEADS, _BY_ROWS, _BY_ROWS
        out, pools = _on_each_device(self.mesh, on_device, specs, _BY_ROWS_AND_HEADS)(
            _flat((q, k, v)), self.arrays, self.layout.positions, self.access
        )
        return self._by_shard(out), pools

    def convolve(self, x: jax.Array, taps: jax.Array) -> tuple[jax.Array, Kept]:
        specs = _BY_ROWS, _BY_ROWS_AND_HEADS, _BY_ROWS_AND_HEADS, P(None, "tensor")
        on_shards = _on_each_device(self.mesh, recurrent.convolve, specs, _BY_ROWS_AND_HEADS)
        out, recent = on_shards(self.layout, self.arrays["recent"], _flat(x), taps)
        return self._by_shard(out), {"recent": recent}

    def recur(
        self, cache: RecurrentState, recurrence: Recurrence, inputs: Any
    ) -> tuple[jax.Array, Kept]:
        on_device = functools.partial(recurrent.recur, recurrence)
        specs = _BY_ROWS, _BY_ROWS_AND_HEADS, _BY_ROWS_AND_HEADS
        on_shards = _on_each_device(self.mesh, on_device, specs, _BY_ROWS_AND_HEADS)
        out, states = on_shards(self.layout, self.arrays["state"], _flat(inputs))
        return self._by_shard(out), {"state": states}

    def _by_shard(self, x: jax.Array) -> jax.Array:
        return x.reshape(sharding.row_shards(self.mesh), -1, *x.shape[1:])


def _flat(tree: Any) -> Any:
    """[shards * tokens, ...] arrays from [shards, tokens, ...] ones."""
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), tree)


def _on_each_device(
    mesh: sharding.AnyMesh, function: Callable[..., Any], in_specs: Any, out_specs: Any
) -> Callable[..., Any]:
    """Runs `function` on each device's own part, so that its loops can differ in length."""
    if mesh.size == 1:
        return function
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )
