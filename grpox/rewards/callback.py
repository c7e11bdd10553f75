"""The compiled program that calls back for the scores and sums them.

It is a program of its own, on this process's first CPU device: a callback inside the sampler or
the train step would keep those out of the compilation cache. XLA may call back on any thread, and
wraps what a callback raises. So a second thread launches the program, and the callback hands the
work to the caller's thread and waits.
"""

import functools
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

_MIN_ROWS = 16


@dataclass
class _Call:
    shape: tuple[int, int]
    asked: threading.Event = field(default_factory=threading.Event)
    values: Future[np.ndarray] = field(default_factory=Future)
    total: Future[np.ndarray] = field(default_factory=Future)


_calls: dict[int, _Call] = {}
_tickets = itertools.count()


def weighted_total(values: jax.Array, weights: jax.Array, counted: jax.Array) -> jax.Array:
    """[n] weighted sums of [n, K] values, without NaNs; NaN where no counted reward has a value."""
    present = ~jnp.isnan(values) & counted
    total = jnp.where(present, values * weights, 0).sum(axis=1)
    return jnp.where(present.any(axis=1), total, jnp.nan)


def total_through_callback(
    compute: Callable[[], np.ndarray], rows: int, weights: np.ndarray, counted: np.ndarray
) -> np.ndarray:
    """The weighted total of the [rows, K] values from `compute`, which runs on this thread."""
    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out, and JAX has no callbacks without it.
        return np.array(weighted_total(*map(jnp.asarray, (compute(), weights, counted))))
    call = _Call((max(_MIN_ROWS, 1 << (rows - 1).bit_length()), len(weights)))
    padded = np.zeros(call.shape, np.float32)
    launcher = threading.Thread(target=_launch, args=(call, device, weights, counted), daemon=True)
    try:
        launcher.start()
        call.asked.wait()
        if not call.total.done():
            padded[:rows] = compute()
    finally:  # Whatever was raised, Ctrl-C included, the program gets an answer and ends.
        call.values.set_result(padded)
        if launcher.is_alive():
            launcher.join()
    return call.total.result()[:rows]


def _launch(call: _Call, device: jax.Device, weights: np.ndarray, counted: np.ndarray) -> None:
    ticket = next(_tickets) % 2**31
    _calls[ticket] = call
    try:
        with jax.default_device(device), jax.debug_nans(False):  # Here, NaN means "abstained".
            total = _program(np.int32(ticket), weights, counted, shape=call.shape)
            call.total.set_result(np.array(total))
    except BaseException as error:
        call.total.set_exception(error)
    finally:
        del _calls[ticket]
        call.asked.set()


def _ask(ticket: jax.Array) -> np.ndarray:
    call = _calls[int(ticket)]
    call.asked.set()
    return call.values.result()


@functools.partial(jax.jit, static_argnames="shape")
def _program(
    ticket: jax.Array, weights: jax.Array, counted: jax.Array, *, shape: tuple[int, int]
) -> jax.Array:
    values = io_callback(_ask, jax.ShapeDtypeStruct(shape, jnp.float32), ticket)
    return weighted_total(values, weights, counted)
