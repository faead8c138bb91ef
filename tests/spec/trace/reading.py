"""Reads a model from shapes alone, in a short form: "role in>out|stack sizes/interleave"."""

import jax
import jax.numpy as jnp

import optax_mup as mup

B, T, D, H, K, F, V, E = 2, 5, 24, 3, 8, 40, 50, 4
X = jax.ShapeDtypeStruct((B, T, D), jnp.float32)
TOKENS = jax.ShapeDtypeStruct((B, T), jnp.int32)


def shaped(*shapes):
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]


def short(spec):
    if spec.frozen:
        return "frozen"
    ins, outs, stack = (
        "".join(map(str, x)) for x in (spec.in_axes, spec.out_axes, spec.stack_axes)
    )
    text = f"{spec.role} {ins}>{outs}" + f"|{stack}" * bool(stack)
    text += f" {'+'.join(map(str, spec.out_sizes))}" * (len(spec.out_sizes) > 1)
    text += f"/{spec.interleave}" * (spec.interleave > 1)
    return text + f" offset {spec.offset:g}" * bool(spec.offset) + " free" * (not spec.constrained)


def specs(forward, params, *args, **options):
    layout = mup.infer_layout(forward, params, *args, **options)
    assert mup.Layout.from_json(layout.to_json()) == layout
    found = mup.resolve(params, layout=layout)
    assert all(spec.reason for spec in found.values())
    return found


def read(forward, params, *args, **options):
    return {path: short(spec) for path, spec in specs(forward, params, *args, **options).items()}


def roles(layer, *shapes, x=X):
    """Of `layer(x, *params)` on a bare list, with a head after it so that it is not the last."""
    params = shaped(*shapes)
    width = jax.eval_shape(layer, x, *params).shape[-1]

    def forward(params, x):
        return layer(x, *params[:-1]) @ params[-1]

    *found, head = read(forward, params + shaped((width, 7)), x, scales=False).values()
    assert head == "head 0>1"
    return found


def scales(forward, params, *args, **options):
    """Each leaf's scale, or a tuple of those of its pieces, without a first layer's room."""
    found = specs(forward, params, *args, **options).values()
    plain = [(x.scale / x.reading.factor("first_layer"), x.piece_scales) for x in found]
    return [tuple(scale * own for own in pieces) or scale for scale, pieces in plain]


def rms(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def heads(x, size=K):
    return x.reshape(*x.shape[:2], -1, size)


def attend(q, k, v, **options):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, **options).reshape(B, T, -1)


def rotary(x):
    angles = jnp.outer(jnp.arange(T), jnp.exp(-jnp.arange(x.shape[-1] // 2)))[:, None]
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def rotary_in_pairs(x):
    turned = jnp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    return (
        x * jnp.cos(jnp.arange(T))[:, None, None] + turned * jnp.sin(jnp.arange(T))[:, None, None]
    )
