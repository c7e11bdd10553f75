"""A plain Llama: one whole sequence at a time, all logits at once, no packing and no cache."""

import jax
import jax.numpy as jnp
import numpy as np


def logits(arch, weights, ids, lora_scale=1.0):
    def norm(x, scale):
        return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + arch.norm_eps) * scale

    def linear(x, name, layer):
        kernel = weights[f"layers/{name}/kernel"][layer]
        if f"layers/{name}/lora_a" in weights:
            a, b = (weights[f"layers/{name}/lora_{which}"][layer] for which in "ab")
            kernel = kernel + lora_scale * a @ b
        return x @ kernel

    def rope(x):
        half = arch.head_dim // 2
        angles = np.arange(len(x))[:, None, None] * arch.rope_theta ** (-np.arange(half) / half)
        turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles).astype(np.complex64)
        return jnp.concatenate([turned.real, turned.imag], -1)

    x = weights["embed"][ids]
    for layer in range(arch.layers):
        h = norm(x, weights["layers/attention_norm/scale"][layer])
        q, k, v = (linear(h, name, layer).reshape(len(ids), -1, arch.head_dim) for name in "qkv")
        k, v = (jnp.repeat(y, arch.heads // arch.kv_heads, axis=1) for y in (rope(k), v))
        scores = jnp.einsum("thd,shd->hts", rope(q), k) / np.sqrt(arch.head_dim)
        scores = jnp.where(np.tri(len(ids), dtype=bool), scores, -jnp.inf)
        mixed = jnp.einsum("hts,shd->thd", jax.nn.softmax(scores), v)
        x = x + linear(mixed.reshape(len(ids), -1), "o", layer)
        h = norm(x, weights["layers/mlp_norm/scale"][layer])
        x = x + linear(
            jax.nn.silu(linear(h, "gate", layer)) * linear(h, "up", layer), "down", layer
        )
    return norm(x, weights["norm/scale"]) @ weights.get("head", weights["embed"]).T


def log_softmax(arch, weights, prompts, tokens, temperature=1.0, lora_scale=1.0):
    """[P, G, T, vocab] the distribution at each step of [P, G, T] completions."""
    groups, rows, steps = tokens.shape
    width = max(map(len, prompts)) + steps
    ids, places = np.zeros((groups, rows, width), int), np.zeros(tokens.shape, int)
    for group, prompt in enumerate(prompts):
        ids[group, :, : len(prompt)] = prompt
        ids[group, :, len(prompt) : len(prompt) + steps] = tokens[group]
        places[group] = len(prompt) - 1 + np.arange(steps)
    run = jax.jit(
        jax.vmap(jax.vmap(lambda w, i: logits(arch, w, i, lora_scale), (None, 0)), (None, 0))
    )
    return jax.nn.log_softmax(
        jnp.take_along_axis(run(weights, ids), places[..., None], 2) / temperature
    )


def logps(arch, weights, prompts, tokens, *settings):
    """[P, G, T] log-probs of the completions' tokens."""
    table = log_softmax(arch, weights, prompts, tokens, *settings)
    return jnp.take_along_axis(table, tokens[..., None], -1)[..., 0]
