"""A decoder-only transformer, with muP's factors on its attention and its residual branches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh

from optax_mup._lab.config import ACTIVE_EXPERTS, Config
from optax_mup._lab.train.attention import Implementation, attend, implementation
from optax_mup._lab.train.placement import by_sequence

_ROTARY_BASE = 10_000.0
# muP scales attention logits by Θ(1 / head size). The constant makes that the usual
# 1 / sqrt(head size) at the default head size.
_BASE_HEAD_SIZE = 32
# Recomputed in the backward pass. JAX would otherwise store five arrays of its input's size.
_gelu = jax.checkpoint(jax.nn.gelu, prevent_cse=False)


def _rotate(x: Array) -> Array:
    """Rotary position encoding."""
    half = x.shape[-1] // 2
    angles = jnp.outer(jnp.arange(x.shape[1]), _ROTARY_BASE ** -(jnp.arange(half) / half))[:, None]
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    a, b = x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


def _linear(config: Config, rngs: nnx.Rngs) -> dict[str, Any]:
    return {"use_bias": False, "dtype": config.compute_dtype, "rngs": rngs}


def _scale(query: Array) -> float:
    return _BASE_HEAD_SIZE**0.5 / query.shape[-1]


class Logits(nnx.Module):
    """A module only so that the coordinate check sees the logits. Training ignores its result."""

    def __call__(self, query: Array, key: Array) -> Array:
        logits = jnp.einsum("bthk,bshk->bhts", query, key).astype(jnp.float32)
        return logits * _scale(query)


class Attention(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs, attention: Implementation) -> None:
        self.implementation: Implementation = attention
        heads, how = (config.heads, config.head_size), _linear(config, rngs)
        self.query = nnx.LinearGeneral(config.width, heads, **how)
        self.key = nnx.LinearGeneral(config.width, heads, **how)
        self.value = nnx.LinearGeneral(config.width, heads, **how)
        self.logits = Logits()
        self.out = nnx.LinearGeneral(heads, config.width, axis=(-2, -1), **how)

    def __call__(self, x: Array) -> Array:
        query, key = _rotate(self.query(x)), _rotate(self.key(x))
        self.logits(query, key)
        return self.out(attend(query, key, self.value(x), _scale(query), self.implementation))


class Mlp(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.up = nnx.Linear(config.width, 4 * config.width, **_linear(config, rngs))
        self.down = nnx.Linear(4 * config.width, config.width, **_linear(config, rngs))

    def __call__(self, x: Array) -> tuple[Array, None]:
        return self.down(_gelu(self.up(x))), None


class ExpertLayer(nnx.Module):
    """One square matrix for each expert."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        draw = nnx.initializers.lecun_normal(batch_axis=0)
        self.kernel = nnx.Param(draw(rngs.params(), (config.experts, config.width, config.width)))
        self.dtype = config.compute_dtype

    def __call__(self, x: Array) -> Array:
        return jnp.einsum("btei,eio->bteo", *(a.astype(self.dtype) for a in (x, self.kernel[...])))


class Mixture(nnx.Module):
    """Experts with no balancing loss, so that their load shows what the optimizer does alone.

    Every expert computes every token, and the gates drop the rest. That suits only small models.
    """

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.router = nnx.Linear(config.width, config.experts, use_bias=False, rngs=rngs)
        self.experts = nnx.data({name: ExpertLayer(config, rngs) for name in ("up", "down")})

    def __call__(self, x: Array) -> tuple[Array, Array]:
        scores = self.router(x)
        count = scores.shape[-1]
        best, chosen = lax.top_k(scores, ACTIVE_EXPERTS)
        picks = jax.nn.one_hot(chosen, count)
        gates = jnp.einsum("btk,btke->bte", jax.nn.softmax(best), picks)
        hidden = jax.nn.gelu(self.experts["up"](jnp.repeat(x[:, :, None], count, axis=2)))
        mixed = jnp.sum(gates[..., None] * self.experts["down"](hidden), axis=2)
        return mixed, picks.mean(axis=(0, 1, 2))


class Signals(NamedTuple):
    """Statistics of what a block's attention and MLP output. The model stacks them by block."""

    mean_square: Array
    largest: Array
    # The share of the tokens that goes to each expert.
    load: Array | None


class Block(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs, attention: Implementation) -> None:
        self.attention_norm = nnx.RMSNorm(config.width, rngs=rngs)
        self.attention = Attention(config, rngs, attention)
        self.mlp_norm = nnx.RMSNorm(config.width, rngs=rngs)
        self.mlp = (Mixture if config.experts else Mlp)(config, rngs)
        self.branch = 1 / config.layers

    def __call__(self, x: Array) -> tuple[Array, Signals]:
        attended = self.attention(self.attention_norm(x)).astype(x.dtype)
        x = x + self.branch * attended
        fed, load = self.mlp(self.mlp_norm(x))
        fed = fed.astype(x.dtype)
        both = jnp.stack([attended, fed])
        signals = Signals(jnp.mean(both**2, (1, 2, 3)), jnp.max(jnp.abs(both), (1, 2, 3)), load)
        return by_sequence(x + self.branch * fed), signals


def _stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


class Transformer(nnx.Module):
    """The residual stream, the norms and the logits are float32 at any `compute_dtype`."""

    def __init__(
        self, config: Config, vocabulary: int, rngs: nnx.Rngs, mesh: Mesh | None = None
    ) -> None:
        attention = implementation(config, mesh)
        self.remat = config.remat
        self.embed = nnx.Embed(vocabulary, config.width, rngs=rngs)
        blocks = [Block(config, rngs, attention) for _ in range(config.layers)]
        self.blocks: Any = _stack(blocks) if config.scan_layers else nnx.data(blocks)
        self.final_norm = nnx.RMSNorm(config.width, rngs=rngs)
        self.head = nnx.Linear(config.width, vocabulary, **_linear(config, rngs))

    def features(self, tokens: Array) -> tuple[Array, Signals]:
        """The input of the head, and the blocks' statistics."""

        def apply(x: Array, block: Block) -> tuple[Array, Signals]:
            return block(x)

        x, scanned = by_sequence(self.embed(tokens)), isinstance(self.blocks, Block)
        # `prevent_cse` stops XLA from undoing the recomputation. A scan does that by itself.
        run = jax.checkpoint(apply, prevent_cse=not scanned) if self.remat else apply
        if scanned:
            x, signals = lax.scan(run, x, self.blocks)
        else:
            each = []
            for block in self.blocks:
                x, own = run(x, block)
                each.append(own)
            signals = _stack(each)
        return self.final_norm(x), signals

    def logits(self, features: Array) -> Array:
        return self.head(features).astype(jnp.float32)
