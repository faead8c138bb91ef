"""Attention as people write it. Each case is `(params, logits)`, with `logits(params, x)`.

`x` is (positions, width), and the logits are (heads, positions, positions), after any layers' axis.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from tests import references as ref

WIDTH, HEADS, SIZE, POSITIONS = 16, 4, 8, 6
ANGLES = np.float32(np.arange(POSITIONS)[:, None] * 0.3 ** np.arange(SIZE // 2))[:, None]


def drawn(**shapes):
    return {name: ref.gaussian(*x, seed=i) for i, (name, x) in enumerate(shapes.items())}


def rms(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-12)


def cut(x):
    return x.reshape(POSITIONS, -1, SIZE)


def dot(q, k):
    return jnp.einsum("thk,shk->hts", q, k) / SIZE**0.5


def halves(x, stretch=1.0):
    cos, sin = (stretch * np.tile(f(ANGLES), 2) for f in (np.cos, np.sin))
    return x * cos + jnp.concatenate([-x[..., SIZE // 2 :], x[..., : SIZE // 2]], -1) * sin


def pairs(x):
    cos, sin, even, odd = jnp.cos(ANGLES), jnp.sin(ANGLES), x[..., ::2], x[..., 1::2]
    return jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(x.shape)


def as_complex(x):
    x = x.reshape(*x.shape[:-1], -1, 2)
    x = jax.lax.complex(x[..., 0], x[..., 1]) * jnp.exp(1j * jnp.asarray(ANGLES))
    return jnp.stack([x.real, x.imag], -1).reshape(*x.shape[:-1], -1)


def in_part(x):
    a, b, rest = jnp.split(x, [2, 4], -1)
    cos, sin = jnp.cos(ANGLES[..., :2]), jnp.sin(ANGLES[..., :2])
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1)


def by_vmap(x):
    """As Equinox's rotary encoding is used."""
    cos, sin = (np.tile(f(ANGLES[:, 0]), 2) for f in (np.cos, np.sin))
    return jax.vmap(lambda y: y * cos + jnp.concatenate([-y[:, 4:], y[:, :4]], 1) * sin, 1, 1)(x)


def separate(rotate=lambda x: x, keys=HEADS, norm=rms):
    def logits(p, x):
        x = norm(x) * p["gain"]
        q, k = rotate(cut(x @ p["q"])), rotate(cut(x @ p["k"]))
        return dot(q, jnp.repeat(k, HEADS // keys, 1))

    return drawn(gain=(WIDTH,), q=(WIDTH, HEADS * SIZE), k=(WIDTH, keys * SIZE)), logits


def grouped():
    def logits(p, x):
        x = rms(x) * (1 + p["gain"])
        q, k = (x @ p["q"].T).reshape(POSITIONS, 2, 2, SIZE), jnp.einsum("td,hdk->thk", x, p["k"])
        return jnp.einsum("thgk,shk->hgts", 0.5 * q, k).reshape(HEADS, POSITIONS, POSITIONS)

    return drawn(gain=(WIDTH,), q=(HEADS * SIZE, WIDTH), k=(2, WIDTH, SIZE)), logits


def fused(split, keys=HEADS, biased=False):
    def logits(p, x):
        x = nn.LayerNorm(use_bias=biased).apply({"params": p["norm"]}, x)
        q, k, _ = split(x @ p["qkv"] + p["bias"] if biased else x @ p["qkv"])
        return dot(cut(q), jnp.repeat(cut(k), HEADS // keys, 1))

    outputs = (HEADS + 2 * keys) * SIZE
    norm = drawn(scale=(WIDTH,), **({"bias": (WIDTH,)} if biased else {}))
    more = {"bias": (outputs,)} if biased else {}
    return drawn(qkv=(WIDTH, outputs), **more) | {"norm": norm}, logits


def thirds(x):
    return jnp.split(x, 3, -1)


def by_head(x):
    return jnp.unstack(x.reshape(POSITIONS, HEADS, 3, SIZE), axis=2)


def normed(gain=(SIZE,), offset=0, rotate=halves):
    def logits(p, x):
        def one(name):
            y = x @ p[name]
            y = rms(y if gain == (HEADS * SIZE,) else cut(y))
            return rotate(cut(y * (offset + p[f"{name}_gain"])))

        return dot(one("q"), one("k"))

    shape = (WIDTH, HEADS * SIZE)
    return drawn(q=shape, k=shape, q_gain=gain, k_gain=gain), logits


def folded(x, gain, shift):
    """As Keras writes a layer norm."""
    inverse = jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-12) * gain
    return x * inverse + (-x.mean(-1, keepdims=True) * inverse + shift)


def crossed():
    def logits(p, x):
        unit = x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-12)
        return dot(cut(folded(x, p["gain"], p["shift"]) @ p["q"]), cut(3 * unit @ p["k"]))

    shape = (WIDTH, HEADS * SIZE)
    return drawn(gain=(WIDTH,), shift=(WIDTH,), q=shape, k=shape), logits


def tied():
    def logits(p, x):
        both = cut(rms(x) @ p["q"])
        return dot(both, both)

    return drawn(q=(WIDTH, HEADS * SIZE)), logits


def attended(logits):
    """A whole layer, in which the tracer finds the attention."""
    return lambda p, x: x + (jax.nn.softmax(logits(p, x)) @ x).mean(0)


def stacked(case, layers=3):
    """Returns the forward pass too. Every layer's logits are those for the same input."""
    one, logits = case
    sizes = np.float32([1, 0.01, 2] * layers)[:layers]
    params = jax.tree.map(
        lambda x: np.stack([size * np.roll(x, i) for i, size in enumerate(sizes)]), one
    )

    def forward(params, x):
        return jax.lax.scan(lambda x, p: (attended(logits)(p, x), None), x, params)[0]

    return params, jax.vmap(logits, (0, None)), forward


CASES = {
    "separate": separate(),
    "standardized": separate(norm=jax.nn.standardize),
    "shared keys": separate(keys=2),
    "one key": separate(keys=1),
    "grouped": grouped(),
    "fused": fused(thirds),
    "fused by head": fused(by_head),
    "fused and shared": fused(lambda x: jnp.split(x, [32, 48], -1), keys=2),
    "biases": fused(thirds, biased=True),
    "rotary": separate(halves, keys=2),
    "rotary pairs": separate(pairs),
    "rotary complex": separate(as_complex),
    "rotary by vmap": separate(by_vmap, keys=2),
    "rotary in part": separate(in_part),
    "rotary stretched": separate(lambda x: halves(x, 1.3)),
    "normed": normed(),
    "normed from 1": normed(offset=1, rotate=lambda x: x),
    "normed by head": normed((HEADS, SIZE)),
    "normed whole": normed((HEADS * SIZE,)),
    "crossed": crossed(),
    "tied": tied(),
    "scanned": stacked(fused(thirds, biased=True)),
    "scanned normed": stacked(normed()),
}
