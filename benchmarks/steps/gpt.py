"""A GPT with the architecture and initialiser of karpathy/nanoGPT, and no concession to muP."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

HEAD_SIZE = 32


def init(key: Array, vocabulary: int, context: int, width: int, layers: int) -> dict[str, Any]:
    keys = iter(jax.random.split(key, 2 + 4 * layers))

    def normal(rows: int, columns: int, std: float = 0.02) -> Array:
        return std * jax.random.normal(next(keys), (rows, columns))

    def block() -> dict[str, Array]:
        small = 0.02 / (2 * layers) ** 0.5
        return {
            "ln_1": jnp.ones(width),
            "qkv": normal(width, 3 * width),
            "out": normal(width, width, small),
            "ln_2": jnp.ones(width),
            "up": normal(width, 4 * width),
            "down": normal(4 * width, width, small),
        }

    tables = {"wte": normal(vocabulary, width), "wpe": normal(context, width)}
    return tables | {"blocks": [block() for _ in range(layers)], "ln_f": jnp.ones(width)}


def _layer_norm(x: Array, gain: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.mean(centred**2, -1, keepdims=True) + 1e-5) * gain


def _attend(fused: Array, context: int) -> tuple[Array, Array]:
    def heads(x: Array) -> Array:
        return x.reshape(-1, context, x.shape[-1] // HEAD_SIZE, HEAD_SIZE).swapaxes(1, 2)

    query, key, value = map(heads, jnp.split(fused, 3, axis=-1))
    logits = jnp.where(jnp.tri(context, dtype=bool), query @ key.mT / HEAD_SIZE**0.5, -jnp.inf)
    return (jax.nn.softmax(logits) @ value).swapaxes(1, 2).reshape(len(fused), -1), logits


def _run(params: dict[str, Any], tokens: Array) -> tuple[Array, list[Array]]:
    # One row for each token, since a CPU multiplies plain matrices fastest.
    x, attention = (params["wte"][tokens] + params["wpe"]).reshape(tokens.size, -1), []
    for block in params["blocks"]:
        mixed, logits = _attend(_layer_norm(x, block["ln_1"]) @ block["qkv"], tokens.shape[1])
        attention.append(logits)
        x += mixed @ block["out"]
        hidden = jax.nn.gelu(_layer_norm(x, block["ln_2"]) @ block["up"], approximate=False)
        x += hidden @ block["down"]
    return (_layer_norm(x, params["ln_f"]) @ params["wte"].T).reshape(*tokens.shape, -1), attention


def forward(params: dict[str, Any], tokens: Array) -> Array:
    return _run(params, tokens)[0]


def largest_logits(params: dict[str, Any], tokens: Array) -> Array:
    """Of attention, by layer and head."""
    return jnp.stack(_run(params, tokens)[1]).max((1, 3, 4))
