"""Causal attention over a `PrefixTree`, for the training pass, with one kernel for each platform.

A kernel takes queries, keys and values as float32 [slots, heads, dim] arrays, the tree, the
window if there is one, and the type in which to multiply. The queries are already scaled. No kernel
holds the whole matrix of scores, and each skips the blocks of it that are wholly masked. What it
gives for a padding slot is finite.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from grpox.models.architecture import Architecture
from grpox.models.layers import COSTLY, keep_residual
from grpox.models.ops import blockwise
from grpox.models.ops.indexing import take_or_zero
from grpox.models.ops.prefix_tree import PrefixTree

Kernel = Callable[[jax.Array, jax.Array, jax.Array, PrefixTree, int | None, str], jax.Array]
_Triple = tuple[jax.Array, jax.Array, jax.Array]


def fastest_kernel(
    platform: str, dtype: str, arch: Architecture, native_bfloat16: bool = True
) -> str:
    """The fused kernels multiply in bfloat16, and cuDNN takes only some widths of head.

    cuDNN also refuses cards before Ampere, which are those without `native_bfloat16`.
    """
    if dtype != "bfloat16" or not native_bfloat16:
        return "xla"
    if platform == "tpu":
        return "splash"
    fits_cudnn = arch.head_dim <= 128 and arch.head_dim % 8 == 0
    return "cudnn" if platform == "cuda" and fits_cudnn else "xla"


def splash_block_size(depth: int) -> int:
    """Slots to a block. Even a block that is skipped takes time, so long rows get large blocks."""
    if depth <= 2048:
        return 128
    return 256 if depth <= 16384 else 512


def splash(
    q: jax.Array, k: jax.Array, v: jax.Array, tree: PrefixTree, window: int | None, dtype: str
) -> jax.Array:
    """Pallas' TPU kernel, with one mask for all heads. Other platforms interpret it, slowly."""
    from jax.experimental.pallas.ops.tpu import splash_attention as pallas

    block = splash_block_size(tree.depth)
    tree = tree.padded(block)
    slots = jnp.arange(len(tree.ends))
    # A padding slot sees itself, since the kernel divides by the sum of a query's weights.
    mask = tree.sees(slots, slots, window) | (slots[:, None] == slots)
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    sizes: dict[str, Any] = {f"block_{name}": block for name in names}

    def run(mask: jax.Array, *qkv: jax.Array, interpret: bool) -> jax.Array:
        kernel = pallas.make_splash_mha_single_device(
            mask[None],
            block_sizes=pallas.BlockSizes(**sizes),
            residual_checkpoint_name=COSTLY,
            interpret=interpret,
        )
        # Under `jit` this flag becomes a tracer, which Pallas then tests just to name a scope.
        kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=None)
        return kernel(*qkv)

    padding = (0, len(slots) - len(q)), (0, 0), (0, 0)
    by_head = [jnp.pad(x, padding).swapaxes(0, 1).astype(dtype) for x in (q, k, v)]
    out = jax.lax.platform_dependent(
        mask,
        *by_head,
        tpu=functools.partial(run, interpret=False),
        default=functools.partial(run, interpret=True),
    )
    return out.swapaxes(0, 1)[: len(q)].astype(q.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def cudnn(
    q: jax.Array, k: jax.Array, v: jax.Array, tree: PrefixTree, window: int | None, dtype: str
) -> jax.Array:
    """NVIDIA's kernel, run once for each segment, on the whole sequence that ends with it.

    With a mask the kernel would skip nothing. It does skip what lies beyond a sequence's length.
    """
    qkv = [x.astype(dtype) for x in (q, k, v)]

    def attend_segment(segment: jax.Array, out: jax.Array) -> jax.Array:
        path, length = _path(tree, segment)
        attended = _cudnn_sequence(length, window, *(take_or_zero(x, path) for x in qkv))
        in_segment = jnp.where(path >= tree.segment_starts[segment], path, len(out))
        return out.at[in_segment].set(attended, mode="drop")

    segments = jnp.count_nonzero(tree.segment_lengths)
    return jax.lax.fori_loop(0, segments, attend_segment, jnp.zeros_like(qkv[0])).astype(q.dtype)


def _cudnn_forward(
    q: jax.Array, k: jax.Array, v: jax.Array, tree: PrefixTree, window: int | None, dtype: str
) -> tuple[jax.Array, tuple[_Triple, PrefixTree]]:
    return keep_residual(cudnn(q, k, v, tree, window, dtype), dtype), ((q, k, v), tree)


def _cudnn_backward(
    window: int | None, dtype: str, residuals: tuple[_Triple, PrefixTree], d_out: jax.Array
) -> tuple[jax.Array | None, ...]:
    qkv, tree = [x.astype(dtype) for x in residuals[0]], residuals[1]

    def pull_segment(segment: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        path, length = _path(tree, segment)
        attend = functools.partial(_cudnn_sequence, length, window)
        _, pull = jax.vjp(attend, *(take_or_zero(x, path) for x in qkv))
        in_segment = jnp.where(path >= tree.segment_starts[segment], path, len(d_out))
        gradients = pull(take_or_zero(d_out, in_segment).astype(dtype))
        return [
            total.at[path].add(x, mode="drop") for total, x in zip(sums, gradients, strict=True)
        ]

    segments = jnp.count_nonzero(tree.segment_lengths)
    sums = jax.lax.fori_loop(0, segments, pull_segment, [jnp.zeros(x.shape) for x in qkv])
    return *sums, None


cudnn.defvjp(_cudnn_forward, _cudnn_backward)


def _path(tree: PrefixTree, segment: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The slots of the sequence that ends with a segment, and its length.

    Beyond that length the path holds the number of slots, which is out of range.
    """
    slots, size = jnp.arange(len(tree.ends)), -(-tree.depth // 64) * 64
    last = tree.segment_starts[segment] + tree.segment_lengths[segment] - 1
    places = jnp.where(tree.sees(last[None], slots, None)[0], tree.positions, size)
    return jnp.full(size, len(slots)).at[places].set(slots, mode="drop"), tree.positions[last] + 1


def _cudnn_sequence(
    length: jax.Array, window: int | None, q: jax.Array, k: jax.Array, v: jax.Array
) -> jax.Array:
    return jax.nn.dot_product_attention(
        q[None],
        k[None],
        v[None],
        scale=1.0,
        is_causal=True,
        query_seq_lengths=length[None],
        key_value_seq_lengths=length[None],
        local_window_size=None if window is None else (window - 1, 0),
        implementation="cudnn",
    )[0]


KERNELS: dict[str, Kernel] = {"xla": blockwise.attention, "splash": splash, "cudnn": cudnn}
