"""A small Llama: RMS norms, rotary encodings, shared keys, a gated MLP and a head of its own."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

_HEAD_SIZE = 16


def init(key: Array, vocabulary: int, width: int, layers: int) -> dict[str, Any]:
    keys = iter(jax.random.split(key, 2 + 7 * layers))
    shapes = {"query": (1, 1), "key": (1, 0.5), "value": (1, 0.5), "out": (1, 1)}
    shapes |= {"gate": (1, 3), "up": (1, 3), "down": (3, 1)}

    def normal(rows: float, columns: float) -> Array:
        return 0.02 * jax.random.normal(next(keys), (int(rows), int(columns)))

    def block() -> dict[str, Array]:
        matrices = {name: normal(a * width, b * width) for name, (a, b) in shapes.items()}
        return matrices | {"ln_1": jnp.ones(width), "ln_2": jnp.ones(width)}

    ends = {"wte": normal(vocabulary, width), "head": normal(width, vocabulary)}
    return ends | {"blocks": [block() for _ in range(layers)], "ln_f": jnp.ones(width)}


def _norm(x: Array, gain: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * gain


def _rotated(x: Array) -> Array:
    half = _HEAD_SIZE // 2
    angles = jnp.outer(jnp.arange(x.shape[1]), 10_000 ** -(jnp.arange(half) / half))[:, None]
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def forward(params: dict[str, Any], tokens: Array) -> Array:
    # One row for each token, since a CPU multiplies plain matrices fastest.
    x = params["wte"][tokens.ravel()]
    for block in params["blocks"]:
        normed = _norm(x, block["ln_1"])
        query, key, value = (
            (normed @ block[name]).reshape(*tokens.shape, -1, _HEAD_SIZE)
            for name in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(_rotated(query), _rotated(key), value, is_causal=True)
        x += mixed.reshape(x.shape) @ block["out"]
        normed = _norm(x, block["ln_2"])
        x += (jax.nn.silu(normed @ block["gate"]) * (normed @ block["up"])) @ block["down"]
    return (_norm(x, params["ln_f"]) @ params["head"]).reshape(*tokens.shape, -1)
