"""Each construction as a plain function of a bare list of shapes, so that no name can help."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from jax.experimental import pallas as pl

import optax_mup as mup
from tests.spec.trace.reading import (
    TOKENS,
    B,
    D,
    E,
    F,
    H,
    K,
    T,
    V,
    X,
    attend,
    heads,
    read,
    rms,
    roles,
    rotary,
    rotary_in_pairs,
    shaped,
)


def conv(x, w, layout="WIO", groups=1):
    numbers = ("NWC", layout, "NWC")
    return lax.conv_general_dilated(x, w, (1,), "SAME", None, None, numbers, groups)


@jax.custom_vjp
def quantised(x, w):
    return x @ jnp.round(w * 127).astype(jnp.int8).astype(x.dtype) / 127


quantised.defvjp(lambda x, w: (quantised(x, w), None), lambda _, g: (None, None))


def latent_attention(x, down, gain, up, query):
    latent, shared = jnp.split(x @ down, [16], -1)
    k, v = jnp.split(heads((rms(latent) * gain) @ up, 6 + 10), [6], -1)
    plain, turned = jnp.split(heads(x @ query, 10), [6], -1)
    k = jnp.concatenate([k, jnp.broadcast_to(rotary(shared[:, :, None]), (B, T, H, 4))], -1)
    return attend(jnp.concatenate([plain, rotary(turned)], -1), k, v)


def falcon(x, w):
    groups = (x @ w).reshape(B, T, 2, 5, K)
    return attend(groups[:, :, :, :3].reshape(B, T, 6, K), groups[:, :, :, 3], groups[:, :, :, 4])


def head_by_head(x, w):
    q, k, v = (jnp.split(part, H, -1) for part in jnp.split(x @ w, 3, -1))
    each = [nn.softmax(q[h] @ k[h].mT) @ v[h] for h in range(H)]
    return jnp.concatenate(each, -1)


def lstm(x, from_input, from_state, bias, start):
    def step(carry, x):
        i, f, g, o = jnp.split(x @ from_input + carry[0] @ from_state + bias, 4, -1)
        c = nn.sigmoid(f) * carry[1] + nn.sigmoid(i) * jnp.tanh(g)
        return (h := nn.sigmoid(o) * jnp.tanh(c), c), h

    return lax.scan(step, (jnp.zeros((B, 6)), jnp.broadcast_to(start, (B, 6))), x.swapaxes(0, 1))[1]


def mamba(x, into, window, select, step, step_bias, a_log, skip):
    u, gate = jnp.split(x @ into, 2, -1)
    u = nn.silu(conv(u, window, groups=F))
    low, b, c = jnp.split(u @ select, [2, 8], -1)
    dt = nn.softplus(low @ step + step_bias)[..., None]
    pairs = jnp.exp(-dt * jnp.exp(a_log)), dt * b[:, :, None] * u[..., None]
    _, state = lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), pairs, axis=1)
    return (jnp.einsum("btfn,btn->btf", state, c) + skip * u) * nn.silu(gate)


def s5(x, real, imaginary, log_step, b, c):
    rate = real + 1j * imaginary
    decay = jnp.exp(rate * jnp.exp(log_step))
    inputs = x @ (((decay - 1) / rate)[:, None] * (b[..., 0] + 1j * b[..., 1])).T
    pairs = jnp.broadcast_to(decay, inputs.shape), inputs
    _, state = lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), pairs, axis=1)
    return (state @ (c[..., 0] + 1j * c[..., 1]).T).real


def ada_ln(x, first, modulation, bias, w):
    x = x @ first
    shift, scale, gate = jnp.split(nn.silu(x.mean(1, keepdims=True)) @ modulation + bias, 3, -1)
    return x + gate * ((rms(x) * (1 + scale) + shift) @ w)


def dense_experts(x, router, up, bias, down):
    hidden = nn.gelu(jnp.einsum("btd,edf->btef", x, up) + bias)
    return jnp.einsum(
        "bted,bte->btd", jnp.einsum("btef,efd->bted", hidden, down), nn.softmax(x @ router)
    )


def gated_before_down(x, router, up, down):
    hidden = nn.gelu(jnp.einsum("btd,def->btef", x, up)) * nn.softmax(x @ router)[..., None]
    return jnp.einsum("btef,efd->btd", hidden, down)


def flat_experts(x, router, up):
    return jnp.einsum("btef,bte->btf", (x @ up).reshape(B, T, E, F), nn.softmax(x @ router))


def gathered_experts(x, router, balance, up, bias):
    scores = nn.softmax(x @ router)
    chosen = lax.top_k(scores + balance, 2)[1]
    each = jnp.einsum("btd,btkfd->btkf", x, up[chosen]) + bias[chosen]
    return jnp.sum(each * jnp.take_along_axis(scores, chosen, -1)[..., None], 2)


def ragged_experts(x, router, up):
    gates, chosen = lax.top_k(nn.softmax((x := x.reshape(-1, D)) @ router), 1)
    order = jnp.argsort(chosen[:, 0])
    gate, value = jnp.split(
        lax.ragged_dot(x[order], up, jnp.bincount(chosen[:, 0], length=E)), 2, 1
    )
    return (nn.silu(gate) * value)[jnp.argsort(order)] * gates


def sinks(x, q, k, sink, slopes):
    logits = jnp.einsum("bthk,bshk->bhts", heads(x @ q), heads(x @ k)) * slopes[:, None, None]
    extra = jnp.broadcast_to(sink[:, None, None], (B, H, T, 1))
    weights = nn.softmax(jnp.concatenate([logits, extra], -1))[..., :-1]
    return jnp.einsum("bhts,bshk->bthk", weights, heads(x)).reshape(B, T, D)


def partly_rotary(x):
    return jnp.concatenate([rotary_in_pairs(x[..., :4]), x[..., 4:]], -1)


def taps(x, w):
    return sum(jnp.pad(x[:, : T - i], ((0, 0), (i, 0), (0, 0))) * w[i] for i in range(len(w)))


def block_diagonal_gate(x, w, blocks):
    return (y := x @ w) * nn.sigmoid(jnp.einsum("bthi,hij->bthj", heads(y), blocks)).reshape(
        y.shape
    )


def relative(x, q, k, table):
    bias = table[jnp.abs(jnp.arange(T) - jnp.arange(T)[:, None])].transpose(2, 0, 1)[None]
    for _ in range(2):
        logits = jnp.einsum("bthk,bshk->bhts", heads(x @ q), heads(x @ k))
        weights = nn.softmax(logits + jnp.broadcast_to(bias, logits.shape))
        x = jnp.einsum("bhts,bshk->bthk", weights, heads(x)).reshape(x.shape)
    return x


def vit(x, w, bias, token, positions):
    return jnp.concatenate([jnp.tile(token, (B, 1, 1)), x @ w + bias], 1) + positions


def learned_queries(x, latents, q, k):
    query = jnp.broadcast_to(latents @ q, (B, T, D))
    return attend(heads(query), heads(x @ k), heads(x))


def normed_queries(x, latents, gain, q, k):
    """The norm is written as Keras writes it."""
    inverse = lax.rsqrt(latents.var(-1, keepdims=True) + 1e-6) * gain
    normed = jnp.broadcast_to(
        latents * inverse - latents.mean(-1, keepdims=True) * inverse, (B, T, F)
    )
    return attend(heads(normed @ q), heads(x @ k), heads(x))


def standardised(x, w, gain):
    return x @ (gain * (w - w.mean(0)) / w.std(0))


def scanned(x, w, gain):
    return lax.scan(
        jax.checkpoint(lambda x, p: (x @ p[0] * p[1], None)), x, (w.swapaxes(0, 1), gain)
    )[0]


def ensemble(x, first, bias, gain, second):
    return jax.vmap(lambda a, b, g, c: (rms(x @ a + b) * g) @ c)(first, bias, gain, second)


def codebook(choose):
    """Two groups of six codes, as in Wav2Vec2."""

    def layer(x, table):
        chosen = choose(x[..., :12].reshape(-1, 6)).reshape(B * T, 12)
        return (chosen[:, :, None] * table).reshape(B * T, 2, 6, -1).sum(-2).reshape(B, T, -1)

    return layer


def nearest_code(pick):
    def layer(x, w, table):
        code = pick(table, jnp.argmax((z := x @ w) @ table.T, -1))
        return z + lax.stop_gradient(code - z) + jnp.mean((code - lax.stop_gradient(z)) ** 2)

    return layer


def joined_gates(x, w, *biases):
    i, f, g = jnp.split(x @ w + jnp.concatenate(biases), 3, -1)
    return nn.sigmoid(f) * x + nn.sigmoid(i) * jnp.tanh(g)


def qkv(parts):
    return lambda x, w: attend(*parts(x @ w))


def glu(a, b):
    return nn.silu(a) * b


MATRIX, STACK, GAIN, BIAS = "hidden 0>1", "hidden 1>2|0", "gain >0", "bias >0"
# The layer, and then each parameter's shape and reading.
CASES = {
    "out first": (lambda x, w, b: x @ w.T + b, (F, D), "hidden 1>0", (F,), BIAS),
    "square, out first": (lambda x, w: jnp.einsum("oi,bti->bto", w, x), (D, D), "hidden 1>0"),
    "cast": (lambda x, w: x @ w.astype(jnp.bfloat16), (D, F), MATRIX),
    "one output": (lambda x, w: nn.tanh(x @ w), (D, 1), MATRIX),
    "one input": (lambda x, w: x[..., :1] @ w, (1, F), MATRIX),
    "masked": (lambda x, w: x @ (w * np.tri(D)), (D, D), MATRIX),
    "written as a sum": (lambda x, w: jnp.sum(x[..., None] * w, -2), (D, F), MATRIX),
    "quantised": (quantised, (D, F), MATRIX),
    "straight through": (lambda x, w: x @ (w + lax.stop_gradient(jnp.sign(w) - w)), (D, F), MATRIX),
    "standardised": (standardised, (D, F), MATRIX, (F,), GAIN),
    "with a penalty": (lambda x, w: x @ w + jnp.sum(w**2), (D, F), MATRIX),
    "in a cond": (
        lambda x, a, b: lax.cond(x.sum() > 0, lambda: x @ a, lambda: x @ b.T),
        (D, F),
        MATRIX,
        (F, D),
        "hidden 1>0",
    ),
    "heads out": (lambda x, w: jnp.einsum("bthk,hkd->btd", heads(x), w), (H, K, D), "hidden 01>2"),
    "scanned on axis 1": (scanned, (D, 3, D), "hidden 0>2|1", (3, D), "gain >1|0"),
    "indexed in a loop": (
        lambda x, w, b: (x @ w[0] + b[0]) @ w[1] + b[1],
        (2, D, D),
        STACK,
        (2, D),
        "bias >1|0",
    ),
    "fori_loop": (lambda x, w: lax.fori_loop(0, 3, lambda i, x: x @ w[i], x), (3, D, D), STACK),
    "ensemble": (
        ensemble,
        (E, D, F),
        STACK,
        (E, F),
        "bias >1|0",
        (E, F),
        "gain >1|0",
        (E, F, D),
        STACK,
    ),
    "1 + g": (lambda x, g: rms(x) * (1 + g), (D,), "gain >0 offset 1"),
    "gain as an einsum": (lambda x, g: jnp.einsum("btd,d->btd", x, g), (D,), GAIN),
    "norm over two axes": (
        lambda x, g, b: rms(heads(x)) * g + b,
        (H, K),
        "gain >01",
        (H, K),
        "bias >01",
    ),
    "padded gain": (lambda x, g: x * g, (1, 1, D), "gain >012"),
    "stop_gradient": (lambda x, p: x + lax.stop_gradient(p), (T, D), "frozen"),
    "convolution": (conv, (3, D, F), "hidden 01>2"),
    "convolution, out first": (lambda x, w: conv(x, w, "OIW"), (F, D, 3), "hidden 12>0"),
    "grouped": (lambda x, w: conv(x, w, groups=2), (3, 12, F), "hidden 01>2 20+20"),
    "depthwise": (lambda x, w: conv(x, w, groups=D), (4, 1, D), "gain 01>2"),
    "one channel": (lambda x, w: conv(x[..., :1], w), (4, 1, D), "hidden 01>2"),
    "transposed": (
        lambda x, w: lax.conv_transpose(x, w, (2,), "SAME", transpose_kernel=True),
        (3, F, D),
        "hidden 02>1",
    ),
    "qkv": (qkv(lambda y: map(heads, jnp.split(y, 3, -1))), (D, 3 * D), "hidden 0>1 24+24+24"),
    "qkv by head": (
        qkv(lambda y: jnp.split(heads(y, 3 * K), 3, -1)),
        (D, 3 * D),
        "hidden 0>1 24+24+24/3",
    ),
    "qkv by entry": (
        qkv(lambda y: [heads(y[..., i::3]) for i in range(3)]),
        (D, 3 * D),
        "hidden 0>1 24+24+24/24",
    ),
    "qkv unpacked": (
        qkv(lambda y: y.reshape(B, T, 3, H, K).transpose(2, 0, 1, 3, 4)),
        (D, 3 * D),
        "hidden 0>1 24+24+24",
    ),
    "grouped queries": (
        qkv(lambda y: jnp.split(heads(y), [4, 6], 2)),
        (D, 8 * K),
        "hidden 0>1 32+16+16",
    ),
    "queries by group": (falcon, (D, 10 * K), "hidden 0>1 48+16+16/2"),
    "qkv einsum": (
        lambda x, w: attend(*jnp.einsum("btd,shdk->sbthk", x, w)),
        (3, H, D, K),
        "hidden 2>013 24+24+24",
    ),
    "qkv cut first": (
        lambda x, w: attend(*(heads(x @ p.T) for p in jnp.split(w, 3))),
        (3 * D, D),
        "hidden 1>0 24+24+24",
    ),
    "qkv indexed": (
        lambda x, w: attend(*(heads(x @ p) for p in w)),
        (3, D, D),
        "hidden 1>02 24+24+24",
    ),
    "qkv joined": (
        lambda x, *w: attend(*map(heads, jnp.split(x @ jnp.hstack(w), 3, -1))),
        *[(D, D), MATRIX] * 3,
    ),
    "head by head": (head_by_head, (D, 3 * D), "hidden 0>1 24+24+24"),
    "rotary": (
        lambda x, q, k: attend(rotary(heads(x @ q)), rotary_in_pairs(heads(x @ k)), heads(x)),
        *[(D, D), MATRIX] * 2,
    ),
    "fused and rotary": (
        qkv(lambda y: map(rotary, jnp.split(heads(y, 3 * K), 3, -1))),
        (D, 3 * D),
        "hidden 0>1 24+24+24/3",
    ),
    "partly rotary": (
        qkv(lambda y: map(partly_rotary, jnp.split(heads(y, 3 * K), 3, -1))),
        (D, 3 * D),
        "hidden 0>1 24+24+24/3",
    ),
    "taps": (taps, (4, D), "gain 0>1"),
    "block-diagonal gate": (block_diagonal_gate, (D, D), MATRIX, (H, K, K), STACK),
    "latent": (
        latent_attention,
        (D, 20),
        "hidden 0>1 16+4",
        (16,),
        GAIN,
        (16, 48),
        "hidden 0>1 18+30/3",
        (D, 30),
        MATRIX,
    ),
    "gate and up": (
        lambda x, w: glu(*jnp.einsum("btd,dsf->sbtf", x, w)),
        (D, 2, F),
        "hidden 0>12 40+40",
    ),
    "gate and up in turns": (
        lambda x, w: glu((y := x @ w)[..., ::2], y[..., 1::2]),
        (D, F),
        "hidden 0>1 20+20/20",
    ),
    "padding": (lambda x, w: nn.relu((x @ w)[..., :30]), (D, F), MATRIX),
    "lstm": (
        lstm,
        (D, 24),
        "hidden 0>1 6+6+6+6",
        (6, 24),
        "hidden 0>1 6+6+6+6",
        (24,),
        BIAS,
        (6,),
        BIAS,
    ),
    "lora": (
        lambda x, w, a, b: x @ w + 2 * (x @ a) @ b,
        (D, F),
        MATRIX,
        (D, 2),
        MATRIX,
        (2, F),
        MATRIX,
    ),
    "lora, merged": (
        lambda x, w, a, b: x @ (lax.stop_gradient(w) + b @ a).T,
        (F, D),
        "frozen",
        (2, D),
        "hidden 1>0",
        (F, 2),
        "hidden 1>0",
    ),
    "mamba": (
        mamba,
        (D, 2 * F),
        "hidden 0>1 40+40",
        (4, 1, F),
        "gain 01>2",
        (F, 14),
        "hidden 0>1 2+6+6",
        (2, F),
        MATRIX,
        (F,),
        "bias >0 free",
        (F, 6),
        "bias >01 free",
        (F,),
        GAIN,
    ),
    "s5": (s5, *[(6,), "bias >0 free"] * 3, (6, D, 2), "hidden 1>0|2", (D, 6, 2), "hidden 1>0|2"),
    "adaLN": (
        ada_ln,
        (D, D),
        MATRIX,
        (D, 3 * D),
        "hidden 0>1 24+24+24",
        (3 * D,),
        BIAS,
        (D, D),
        MATRIX,
    ),
    "dense experts": (
        dense_experts,
        (D, E),
        MATRIX,
        (E, D, F),
        STACK,
        (E, F),
        "bias >1|0",
        (E, F, D),
        STACK,
    ),
    "gated before down": (
        gated_before_down,
        (D, E),
        MATRIX,
        (D, E, F),
        "hidden 0>2|1",
        (E, F, D),
        STACK,
    ),
    "flat experts": (flat_experts, (D, E), MATRIX, (D, E * F), "hidden 0>1 40+40+40+40"),
    "gathered experts": (
        gathered_experts,
        (D, E),
        MATRIX,
        (E,),
        "frozen",
        (E, F, D),
        "hidden 2>1|0",
        (E, F),
        "bias >1|0",
    ),
    "ragged experts": (ragged_experts, (D, E), MATRIX, (E, D, F), "hidden 1>2|0 20+20"),
    "sinks": (sinks, *[(D, D), MATRIX] * 2, (H,), "bias >0 free", (H,), "gain >0 free"),
    "relative positions": (relative, *[(D, D), MATRIX] * 2, (T, H), "embedding 0>1 free"),
    "class token": (
        vit,
        (D, F),
        MATRIX,
        (F,),
        BIAS,
        (1, 1, F),
        "embedding 01>2",
        (1, T + 1, F),
        "embedding 01>2",
    ),
    "positions": (lambda x, p: x + p[:T], (32, D), "embedding 0>1"),
    "one position": (lambda x, p: x[:, :1] + p[:1], (32, D), "embedding 0>1"),
    "codebook": (codebook(lambda x: nn.one_hot(x.argmax(-1), 6)), (1, 12, F), "embedding 01>2"),
    "soft codebook": (codebook(nn.softmax), (1, 12, F), "embedding 01>2"),
    "nearest code": (nearest_code(lambda t, i: t[i]), (D, F), MATRIX, (V, F), "embedding 0>1"),
    "nearest code, one-hot": (
        nearest_code(lambda t, i: nn.one_hot(i, V) @ t),
        *((D, F), MATRIX, (V, F), "embedding 0>1"),
    ),
    "joined gates": (
        joined_gates,
        *((D, 3 * D), "hidden 0>1 24+24+24", *[(D,), "bias >0 free"] * 2, (D,), BIAS),
    ),
    "normed queries": (
        normed_queries,
        *((T, F), "embedding 0>1", (F,), GAIN, (F, D), MATRIX, (D, D), MATRIX),
    ),
    "learned queries": (learned_queries, (T, F), "embedding 0>1", (F, D), MATRIX, (D, D), MATRIX),
}


@pytest.mark.parametrize("name", CASES)
def test_a_layer(name):
    layer, *rest = CASES[name]
    assert roles(layer, *rest[::2]) == rest[1::2]


def contrastive(p, x):
    return (x[0] @ p[0]) @ (x[1] @ p[1]).T * jnp.exp(p[2]) + p[3]


def agent(p, x):
    trunk = jnp.tanh(x @ p[0] + p[1])
    return {"mean": trunk @ p[2], "log_std": p[3], "value": trunk @ p[4]}


def cross_entropy(logits, tokens):
    return -jnp.take_along_axis(nn.log_softmax(logits), tokens[..., None], -1).mean()


TABLE, HEAD = "embedding 0>1", "head 0>1"
MODELS = {
    "untied": (lambda p, t: p[0][t] @ p[1].T, TOKENS, (V, D), TABLE, (V, D), "head 1>0"),
    "tied": (
        lambda p, t: p[0][t] @ p[1] @ p[0].T + p[2],
        TOKENS,
        (V, D),
        TABLE,
        (D, D),
        MATRIX,
        (V,),
        "bias >0 free",
    ),
    "one-hot": (
        lambda p, t: nn.one_hot(t, V) @ p[0].T @ p[1],
        TOKENS,
        (D, V),
        "embedding 1>0",
        (D, V),
        HEAD,
    ),
    "the loss": (
        lambda p, t: cross_entropy(p[0][t] @ p[1] + p[2], t),
        TOKENS,
        (V, D),
        TABLE,
        (D, V),
        HEAD,
        (V,),
        "bias >0 free",
    ),
    "pre-logits": (lambda p, x: jnp.tanh(x @ p[0]) @ p[1], X, (D, D), MATRIX, (D, D), HEAD),
    "no head": (
        lambda p, t: (x := p[0][t]) + nn.relu(x @ p[1]) @ p[2],
        TOKENS,
        (V, D),
        TABLE,
        (D, F),
        MATRIX,
        (F, D),
        MATRIX,
    ),
    "agent": (
        agent,
        X,
        (D, F),
        MATRIX,
        (F,),
        BIAS,
        (F, 3),
        HEAD,
        (3,),
        "bias >0 free",
        (F,),
        "head 0>",
    ),
    "contrastive": (
        contrastive,
        X,
        (D, F),
        HEAD,
        (D, F),
        HEAD,
        (),
        "bias > free",
        (),
        "bias > free",
    ),
    "head with lora": (
        lambda p, x: x @ p[0] + x @ p[1] @ p[2],
        X,
        (D, V),
        HEAD,
        (D, 2),
        MATRIX,
        (2, V),
        HEAD,
    ),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("closed_over", [False, True])
def test_a_model(name, closed_over):
    forward, batch, *rest = MODELS[name]
    params, given = shaped(*rest[::2]), jnp.zeros(batch.shape, batch.dtype)
    args = (lambda p: forward(p, given), params) if closed_over else (forward, params, batch)
    assert list(read(*args).values()) == rest[1::2]


def test_inside_shard_map():
    mesh, spec = jax.sharding.Mesh(jax.devices()[:2], "x"), jax.sharding.PartitionSpec
    layer = jax.shard_map(
        jnp.dot, mesh=mesh, in_specs=(spec(), spec(None, "x")), out_specs=spec(None, None, "x")
    )
    assert roles(layer, (D, F)) == [MATRIX]


def test_what_cannot_be_read_comes_at_once_with_rules_that_work():
    def forward(p, x):
        return x @ jnp.fft.fft(p["a"]).real @ p["b"].reshape(F, D) + jnp.cumsum(p["c"])

    params = dict(zip("abc", shaped((D, F), (F * D,), (D,)), strict=True))
    with pytest.raises(ValueError, match=r"(?s)'a'.*fft.*'b'.*reshaped.*'c'.*cumsum") as error:
        mup.infer_layout(forward, params, X)
    rules = eval(str(error.value).rpartition("rules=")[2])
    assert read(forward, params, X, rules=rules) == {
        "a": MATRIX,
        "b": "bias >0 free",
        "c": "bias >0 free",
    }


def test_what_enters_a_kernel_is_read_by_name_and_said_so():
    def forward(p, x):
        call = pl.pallas_call(lambda x, w, out: None, jax.ShapeDtypeStruct((B, T, F), x.dtype))
        return call(x @ p["first"], p["up"]["kernel"]) @ p["last"]

    first, up, last = shaped((D, D), (D, F), (F, V))
    with pytest.warns(UserWarning, match="kernel hides the use of 'up/kernel'"):
        found = read(forward, {"first": first, "up": {"kernel": up}, "last": last}, X)
    assert found == {"first": MATRIX, "last": HEAD, "up/kernel": MATRIX}


def test_an_unused_leaf_is_frozen_and_named(recwarn):
    params = [*shaped((D, V), (D, 1)), jnp.arange(3)]

    def forward(p, x, train):
        return x @ p[0] if train else None

    assert list(read(forward, params, X, True).values()) == [HEAD, "frozen", "frozen"]
    assert "do not depend on '1', which" in str(recwarn.pop().message)
    read(forward, params, X, True, rules={"1": {"frozen": True}})
    assert not recwarn


def test_rules_override():
    rules = {"0": {"split_out": 2, "radius": 3}, "role:head": {"role": "hidden"}}
    found = read(lambda p, x: x @ p[0] @ p[1], shaped((D, F), (F, V)), X, rules=rules)
    assert found == {"0": "hidden 0>1 20+20", "1": MATRIX}


@pytest.mark.parametrize(
    ("forward", "options", "message"),
    [
        ([], {}, "The order is"),
        (lambda p, x: jnp.argmax(x @ p[0]), {}, "No floating-point output"),
        (lambda p, x: None, {}, "No floating-point output"),
        (lambda p, x: x @ p[0], {"rules": {"typo": {"scale": 2}}}, "matches no parameter"),
        (lambda p, x: x @ p[0], {"rules": {"0": {"split_out": 2}}}, "cannot be split"),
        (lambda p, x: x @ p[0], {"rules": mup.Layout()}, "dict of rules"),
    ],
)
def test_bad_arguments(forward, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mup.infer_layout(forward, shaped((D, V)), X, **options)


def test_a_layout_fits_one_size():
    layout = mup.infer_layout(lambda p, x: x @ p[0], shaped((D, V)), X)
    with pytest.raises(ValueError, match="infer one for each"):
        mup.resolve(shaped((2 * D, V)), layout=layout)


def test_a_head_with_a_scale_for_each_output_or_a_derivative():
    def net(p, x):
        return jnp.tanh(x @ p[0]) @ p[1]

    def physics(p, x):
        return jax.grad(lambda x: net(p, x).sum())(x).var() + net(p, x).mean()

    params = shaped((D, F), (F, 3), (3,))
    assert list(read(lambda p, x: net(p, x) * p[2], params, X).values()) == [
        MATRIX,
        HEAD,
        "gain >0 free",
    ]
    assert list(read(physics, params[:2], X).values()) == [MATRIX, HEAD]


def test_a_batch_may_hold_texts():
    batch = {"x": X, "id": np.array(["a", "b"])}
    assert read(lambda p, batch: batch["x"] @ p[0], shaped((D, V)), batch) == {"0": HEAD}


def test_mixing_weights_are_no_convolution():
    assert roles(lambda x, w: w[0] * x + w[1] * jnp.tanh(x), (2, D)) == ["gain >1|0"]
