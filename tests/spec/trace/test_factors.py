"""The scales that stand in for the model's edits, against values worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import optax_mup as mup
from optax_mup._spec.trace.factors import BASE_BRANCHES, BASE_HEAD_SIZE
from tests.spec.trace.reading import (
    TOKENS,
    D,
    E,
    H,
    K,
    T,
    V,
    X,
    attend,
    heads,
    rms,
    rotary,
    scales,
    shaped,
)

# The query's scale where the model divides by the root of the head size, and where it does not.
STOCK, BARE = (BASE_HEAD_SIZE / K) ** 0.5, BASE_HEAD_SIZE**0.5 / K
SIX = BASE_BRANCHES / 6
SQUARE = (D, D)


def attention(query=lambda q, *_: q, **options):
    def forward(p, x):
        q, k = heads(x @ p[0] + p[1]), heads(x @ p[2])
        return attend(query(q, *p[4:]), rotary(k), heads(x), **options) @ p[3]

    return forward


def keys_first(p, x):
    logits = 50 * jnp.tanh(jnp.einsum("bsk,btk->bst", x @ p[1], x @ p[0]) / jnp.sqrt(K) / 50)
    return jnp.einsum("bst,bsd->btd", nn.softmax(logits, 1), x) @ p[2]


def fused(p, x):
    return attend(*jnp.split(heads(x @ p[0] + p[1], 3 * K), 3, -1)) @ p[2]


def joined(p, x):
    return attend(*map(heads, jnp.split(x @ jnp.hstack(p[:3]), 3, -1))) @ p[3]


def shared_query_and_key(p, x):
    return attend(both := heads(x @ p[0]), both, heads(x)) @ p[1]


def deep(branch, join=lambda x, y, *_: x + y):
    """Six residual branches in a scan, and a head."""

    def forward(p, x):
        def block(x, own):
            return join(x, branch(x, *own), *own), None

        return lax.scan(block, x @ p[0], p[2:])[0] @ p[1]

    return forward


def dropout(x):
    return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, x.shape), x / 0.5, 0)


def experts(x, router, w):
    return jnp.einsum("bte,bted->btd", nn.softmax(x @ router), jnp.einsum("btd,edf->btef", x, w))


@jax.custom_vjp
def unsorted(x, order):
    return x[jnp.argsort(order)]


unsorted.defvjp(lambda x, order: (unsorted(x, order), order), lambda order, g: (g[order], None))


def sorted_experts(x, router, w):
    gates, chosen = lax.top_k(nn.softmax(x.reshape(-1, D) @ router), 1)
    order, sizes = jnp.argsort(chosen[:, 0]), jnp.bincount(chosen[:, 0], length=E)
    y = unsorted(lax.ragged_dot(x.reshape(-1, D)[order], w, sizes), order)
    return jnp.einsum("kbd,bk->bd", y[None], gates).reshape(x.shape)


def batch_norm(x, w, gain):
    """As Flax evaluates it, with running statistics."""
    return (x @ w - jnp.arange(D)) * (lax.rsqrt(jnp.asarray(np.ones(D))) * gain)


def masked_heads(p, x):
    weights = nn.softmax(jnp.einsum("bthk,bshk->bhts", heads(x @ p[0]) / K**0.5, heads(x @ p[1])))
    weights = jnp.einsum("bhts,h->bhts", weights, jnp.ones(H))
    return jnp.einsum("bhts,bshk->bthk", weights, heads(x)).reshape(x.shape) @ p[2]


def gated(x, gate, w):
    return (x.mean(1, keepdims=True) @ gate) * (x @ w)


def two_streams(p, x):
    for w in p[0], p[1]:
        x = x + x @ w
    x = x @ p[2]
    return (x + x @ p[3] + x @ p[4] + x @ p[5]) @ p[6]


def tied(embedded=1.0, logits=lambda x: x):
    return lambda p, t: logits((rms(embedded * p[0][t]) * p[1] + p[2]) @ p[0].T)


def tied_with_a_value_head(p, t):
    return (h := rms(p[0][t]) * p[1]) @ p[0].T, h @ p[2]


ATTENTION = [SQUARE, (D,), SQUARE, (D, V)]
ENDS, STACK, VECTORS, TIED = [SQUARE, (D, V)], (6, D, D), (6, D), [(V, D), (D,), (D,)]
CASES = {
    "embedding": (
        lambda p, t: (p[0][t] * 4 + p[1]) @ p[2],
        [(V, D), (T, D), (D, V)],
        [1 / 4, 1, 8],
    ),
    "both tables": (
        lambda p, t: (p[0][t] + p[1]) * 4 @ p[2],
        [(V, D), (T, D), (D, V)],
        [1 / 4, 1 / 4, 8],
    ),
    "on a weight": (
        lambda p, x: nn.gelu(x @ (p[0] / 5) + p[1]) @ p[2],
        [SQUARE, (D,), (D, V)],
        [5, 1, 8],
    ),
    "on an input": (lambda p, x: nn.relu(x @ p[0]) / 3 @ p[1], ENDS, [1, 24]),
    "between two": (lambda p, x: x @ p[0] / 3 @ p[1], ENDS, [3, 8]),
    "exact gelu": (lambda p, x: nn.gelu(x @ p[0], approximate=False) @ p[1], ENDS, [1, 8]),
    "soft cap": (lambda p, x: 30 * jnp.tanh(x @ p[0] @ p[1] / 30), ENDS, [1, 8]),
    "dropout": (lambda p, x: dropout(x @ p[0]) @ p[1], ENDS, [1, 8]),
    "dropout by a product": (
        lambda p, x: x @ p[0] / 3 * jax.random.bernoulli(jax.random.key(0)) / 0.5 @ p[1],
        ENDS,
        [3, 8],
    ),
    "mean pooling": (lambda p, x: nn.relu(x @ p[0]).mean(1) @ p[1], ENDS, [1, 8]),
    "masked heads": (masked_heads, [SQUARE, *ENDS], [STOCK, 1, 8]),
    "batch norm": (deep(batch_norm), [*ENDS, STACK, VECTORS], [1, 8, 1, SIX]),
    "a mean loss": (lambda p, x: jnp.mean((x @ p[0] @ p[1] - 1) / 9) / 2, ENDS, [1, 8]),
    "stock attention": (attention(), ATTENTION, [STOCK, STOCK, 1, 8]),
    "folded attention": (attention(scale=1), ATTENTION, [BARE, BARE, 1, 8]),
    "edited attention": (attention(scale=BARE), ATTENTION, [1, 1, 1, 8]),
    "on the query": (
        attention(lambda q: rotary(q) / K**0.5, scale=1),
        ATTENTION,
        [STOCK, STOCK, 1, 8],
    ),
    "query norm": (
        attention(lambda q, g: rotary(rms(q) * (1 + g))),
        [*ATTENTION, (K,)],
        [1, 1, 1, 8, STOCK],
    ),
    "query norm, no gain": (attention(rms), ATTENTION, [1, 1, STOCK, 8]),
    "learned queries": (
        lambda p, x: nn.softmax(dots(jnp.tile(p[0], (2, 1, 1)) @ p[1], x @ p[2])) @ x @ p[3],
        [(T, D), (D, K), (D, K), (D, V)],
        [1, STOCK, 1, 8],
    ),
    "keys first": (keys_first, [(D, K), (D, K), (D, V)], [STOCK, 1, 8]),
    "fused": (fused, [(D, 3 * D), (3 * D,), (D, V)], [(STOCK, 1, 1), STOCK, 8]),
    "joined": (joined, [SQUARE] * 3 + [(D, V)], [STOCK, 1, 1, 8]),
    "shared": (shared_query_and_key, ENDS, [STOCK**0.5, 8]),
    "depth": (
        deep(lambda x, a, w, b: dropout(nn.gelu(x @ a) @ w + b)),
        [*ENDS, STACK, STACK, VECTORS],
        [1, 8, 1, SIX, SIX],
    ),
    "edited depth": (deep(lambda x, w: dropout(x @ w) * SIX), [*ENDS, STACK], [1, 8, 1]),
    "norm after": (deep(lambda x, w, g: rms(x @ w) * g), [*ENDS, STACK, VECTORS], [1, 8, 1, SIX]),
    "post-norm": (
        deep(lambda x, w, g: x @ w, lambda x, y, w, g: rms(x + y) * g),
        [*ENDS, STACK, VECTORS],
        [1, 8, SIX, 1],
    ),
    "experts": (deep(experts), [*ENDS, (6, D, E), (6, E, D, D)], [1, 8, 1, SIX]),
    "sorted experts": (deep(sorted_experts), [*ENDS, (6, D, E), (6, E, D, D)], [1, 8, 1, SIX]),
    "gated": (deep(gated), [*ENDS, STACK, STACK], [1, 8, 1, SIX]),
    "two streams": (
        two_streams,
        [SQUARE] * 6 + [(D, V)],
        [3 * SIX] * 2 + [1] + [2 * SIX] * 3 + [8],
    ),
    "tied": (tied(), TIED, [1, 8 / D, 8 / D]),
    "tied and multiplied": (tied(5), TIED, [1 / 5, 40 / D, 40 / D]),
    "tied and edited": (tied(1, lambda x: x * 8 / D), TIED, [1, 1, 1]),
    "tied and capped": (tied(1, lambda x: 30 * jnp.tanh(x / 30)), TIED, [1, 8 / D, 8 / D]),
    "value head": (tied_with_a_value_head, [(V, D), (D,), (D, 1)], [1, 8 / D, D]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CASES)
def test_the_scales(name):
    forward, shapes, expected = CASES[name]
    batch = TOKENS if shapes[0] == (V, D) else X
    assert scales(forward, shaped(*shapes), batch) == [pytest.approx(x, 1e-5) for x in expected]
    assert set(scales(forward, shaped(*shapes), batch, scales=False)) <= {1, 8}


def test_tied_logits_allow_for_a_rule_on_the_table():
    found = scales(tied(5), shaped(*TIED), TOKENS, rules={"role:embedding": {"scale": 2}})
    assert found == pytest.approx([2, 4 / D, 4 / D], 1e-5)


def test_a_rule_that_cuts_a_fused_weight_anew_keeps_the_querys_factor():
    params, rules = shaped((D, 3 * D), (3 * D,), (D, V)), {"0": {"split_out": 3 * H}}
    found = scales(fused, params, X, rules=rules)[0]
    assert found == pytest.approx((STOCK, 1, 1) * H)


@pytest.mark.parametrize(
    ("forward", "shapes", "message"),
    [
        (lambda p, t: rms(p[0][t]) @ p[0].T, [(V, D)], "the tied logits by 0.3333"),
        (deep(lambda x, w: rms(x @ w)), [*ENDS, (64, D, D)], "a residual branch by"),
        (
            lambda p, x: attend(*(rms(heads(x @ w, 128)) for w in p[:3])) @ p[3],
            [(D, 128)] * 3 + [(128, V)],
            f"the attention logits by {(BASE_HEAD_SIZE / 128) ** 0.5:.4g}",
        ),
    ],
)
def test_a_factor_that_no_parameter_can_hold_is_asked_of_the_model(forward, shapes, message):
    with pytest.warns(UserWarning, match=message):
        mup.infer_layout(forward, shaped(*shapes), TOKENS if shapes[0] == (V, D) else X)


def test_describe_shows_each_factor():
    params = shaped(*TIED)
    text = mup.describe(params, layout=mup.infer_layout(tied(5), params, TOKENS))
    assert text.endswith(
        "- x 0.2 for the model's constant 5: 0\n- x 1.667 for logits tied at width 24: 1 and 1 more"
    )
    assert "Warning" not in text


def mlp(x, w):
    return nn.gelu(rms(x)) @ w


def blocks(p, x):
    for w in p[1]:
        x = x + mlp(x, w)
    return x


def late_sum(p, x):
    def block(carry, w):
        return (mlp(total := sum(carry), w), total), None

    return sum(lax.scan(block, (x, jnp.zeros_like(x)), p[1])[0])


def in_chunks(p, x):
    for w in p[1]:
        x = lax.map(lambda chunk, w=w: chunk + mlp(chunk, w), x)
    return x


def over_time(p, x):
    return lax.scan(lambda h, x: (h + jnp.tanh(h @ p[1][0] + x), h), x[:, 0], x.swapaxes(0, 1))[1]


def joining(join):
    return lambda p, x: lax.scan(lambda x, w: (join(x, mlp(x, w), p[2]), None), x, p[1])[0]


def with_the_first_state(p, first):
    """As in modded-nanogpt, each block first mixes the embedding into the stream again."""
    x = first
    for w in p[1]:
        x = p[2][0] * x + p[2][1] * first
        x = x + mlp(x, w)
    return x


STREAMS = {
    "with the first state": (with_the_first_state, SIX, 1),
    "mapped over the batch": (lambda p, x: lax.map(lambda x: blocks(p, x), x), SIX, None),
    "in chunks": (in_chunks, SIX, None),
    "added a step late": (late_sum, SIX, None),
    "over time": (over_time, 1, None),
    "learned skip": (joining(lambda x, y, g: x * g + y), SIX, 1),
    "masked": (
        joining(lambda x, y, _: jnp.where(jnp.tri(T, D) > 0, x * jnp.tri(T, D), 0) + y),
        SIX,
        None,
    ),
    "subtracted": (joining(lambda x, y, _: x - y), SIX, None),
    "summed": (joining(lambda x, y, _: sum([x, y])), SIX, None),
    "scattered": (joining(lambda x, y, _: x.at[:, 1:].add(y[:, 1:])), SIX, None),
    "bias last": (joining(lambda x, y, b: x + y + b), SIX, SIX),
    "gelu after the sum": (joining(lambda x, y, _: nn.gelu(x + y)), SIX, None),
    "elu": (joining(lambda x, y, _: x + nn.elu(y)), SIX, None),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", STREAMS)
def test_depth_is_the_number_of_branches_however_they_are_written(name):
    stream, *expected = STREAMS[name]
    expected = [1, *filter(None, expected), 8]
    params = shaped(*[SQUARE, STACK, (D,)][: len(expected) - 1], (D, V))
    found = scales(lambda p, x: stream(p, x @ p[0]) @ p[-1], params, X)
    assert found == pytest.approx(expected, 1e-5)


def test_a_loop_of_unknown_length_is_asked_of_the_model():
    def forward(p, x):
        return lax.while_loop(lambda x: x.sum() < 1, lambda x: x + mlp(x, p[1]), x @ p[0])

    with pytest.warns(UserWarning, match="branches of its `while_loop`"):
        assert scales(forward, shaped(SQUARE, SQUARE), X) == [1, 1]


def dots(q, k):
    return q @ k.mT / K**0.5


FORMS = {
    "clipped": lambda q, k, v: nn.softmax(jnp.clip(dots(q, k), -50, 50)) @ v,
    "floored": lambda q, k, v: nn.softmax(jnp.maximum(dots(q, k) - jnp.tri(T), -1e9)) @ v,
    "by logarithms": lambda q, k, v: jnp.exp(nn.log_softmax(dots(q, k))) @ v,
    "differential": lambda q, k, v: (nn.softmax(dots(q, k)) - 0.8 * nn.softmax(dots(q, -k))) @ v,
    "as sums": lambda q, k, v: jnp.sum(
        nn.softmax(jnp.sum(q[:, :, None] * k[:, None], -1) / K**0.5)[..., None] * v[:, None], 2
    ),
    "turned by complex numbers": lambda q, k, v: (
        nn.softmax(dots(*(jnp.real(x * jnp.exp(1j * jnp.ones(K))) for x in (q, k)))) @ v
    ),
    "capped, with copies": lambda q, k, v: (
        nn.softmax(50 * jnp.tanh(jnp.copy(dots(q, k) / 50).astype(jnp.float16)).astype(q.dtype)) @ v
    ),
    "by a sigmoid": lambda q, k, v: nn.sigmoid(dots(q, k) - 2) @ v,
    "a table of scales": lambda q, k, v: nn.softmax(q @ k.mT * np.full((T, 1), K**-0.5)) @ v,
}


@pytest.mark.parametrize("name", FORMS)
def test_attention_is_found_however_it_is_written(name):
    def forward(p, x):
        return FORMS[name](*(x @ w for w in p[:3])) @ p[3]

    assert scales(forward, shaped(*[(D, K)] * 3, (K, V)), X) == pytest.approx(
        [STOCK, 1, 1, 8], 1e-5
    )


def test_talking_heads():
    def forward(p, x):
        logits = jnp.einsum("bthk,bshk->bhts", heads(x @ p[0]), heads(x @ p[1]))
        weights = nn.softmax(jnp.einsum("bhts,hg->bgts", logits, p[2]) / K**0.5)
        return jnp.einsum("bhts,bshk->bthk", weights, heads(x)).reshape(x.shape) @ p[3]

    assert scales(forward, shaped(SQUARE, SQUARE, (H, H), (D, V)), X) == pytest.approx(
        [STOCK, 1, 1, 8], 1e-5
    )


NO_FACTOR = {
    "linear attention": lambda h, z: (h / K**0.5) @ np.tri(D) @ z,
    "mean as a product": lambda h, z: jnp.ones(T) @ nn.relu(h) / T @ z,
    "mean of segments": lambda h, z: (
        jax.ops.segment_sum(nn.relu(h[0]), jnp.arange(T) // 3, 2) / 3 @ z
    ),
    "mean as a sum": lambda h, z: jnp.sum(h @ z / 2),
    "hard sigmoid": lambda h, z: nn.hard_sigmoid(h) @ z,
    "gelu by hand": lambda h, z: h * (1 + lax.erf(h / 2**0.5)) / 2 @ z,
    "units of the targets": lambda h, z: 250 * (nn.relu(h) @ z),
    "selu": lambda h, z: nn.selu(h) @ z,
    "rolled out": lambda h, z: nn.relu(h @ z) @ z,
}


@pytest.mark.parametrize("name", NO_FACTOR)
def test_a_constant_that_is_no_multiplier_is_left_alone(name):
    assert scales(lambda p, x: NO_FACTOR[name](x @ p[0], p[1]), shaped(SQUARE, SQUARE), X) == [1, 8]


def test_a_shortcut_around_the_whole_model_is_no_depth():
    assert scales(lambda p, x: x + jnp.tanh(x @ p[0]) @ p[1], shaped(SQUARE, SQUARE), X) == [1, 8]


def test_made_up_tokens_inside_the_function_are_still_looked_up():
    found = scales(lambda p: tied(5)(p, jnp.ones((1, T), int)), shaped(*TIED))
    assert found == pytest.approx([1 / 5, 40 / D, 40 / D], 1e-5)


def state_space(after, before=rms):
    def branch(x, into, out, skip, *rest):
        u = before(x)
        state = lax.scan(lambda s, x: (0.9 * s + x,) * 2, jnp.zeros((T, D)), u @ into)[1]
        return after(state @ out + skip * u, *rest)

    return branch


# The branch, and the scales of its parameters. The third is a vector, and the others are matrices.
BRANCHES = {
    "state space": (state_space(lambda y, w: nn.gelu(y) @ w), [1, 1, 1, SIX]),
    "state space, no norm": (state_space(lambda y, w: nn.gelu(y) @ w, jnp.copy), [1, 1, 1, SIX]),
    "state space, no matrix after": (state_space(nn.gelu), [1, SIX, SIX]),
    "state space, nothing after": (state_space(dropout), [1, SIX, SIX]),
    "exact gelu": (lambda x, w: nn.gelu((x @ w)[:, ::-1], approximate=False), [SIX]),
    "tanh gelu": (lambda x, w: nn.gelu(x @ w), [SIX]),
    "gelu by hand": (lambda x, w: (y := x @ w) * (1 + lax.erf(y / 2**0.5)) / 2, [SIX]),
    "half a gelu": (lambda x, w: 0.5 * nn.gelu(x @ w, approximate=False), [2 * SIX]),
    "hard swish": (lambda x, w: (y := x @ w) * nn.relu6(y + 3) / 6, [SIX]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize("name", BRANCHES)
def test_a_block_is_one_branch_whatever_is_inside(name, scanned):
    branch, expected = BRANCHES[name]

    def unrolled(p, x):
        x = x @ p[0]
        for own in zip(*p[2:], strict=True):
            x = x + branch(x, *own)
        return x @ p[1]

    params = shaped(*ENDS, *[STACK, STACK, VECTORS, STACK][: len(expected)])
    found = scales(deep(branch) if scanned else unrolled, params, X)
    assert found == pytest.approx([1, 8, *expected], 1e-5)


@pytest.mark.parametrize(("new_input", "expected"), [(True, 1), (False, BASE_BRANCHES / T)])
def test_a_python_loop_is_depth_unless_each_step_takes_new_input(new_input, expected):
    def forward(p, x):
        x = x @ p[0]
        h = x.mean(1)
        for t in range(T):
            h = h + jnp.tanh(h + x[:, t if new_input else 0]) @ p[1]
        return h @ p[2]

    assert scales(forward, shaped(SQUARE, *ENDS), X) == pytest.approx([1, expected, 8])


TIED_FORMS = {
    "sampled": lambda h, table, t: h @ table[t[0]].T,
    "the targets' rows": lambda h, table, t: jnp.sum(h * table[t], -1),
    "stop_gradient": lambda h, table, t: h @ lax.stop_gradient(table).T,
    "the first rows": lambda h, table, t: h @ table[:9].T,
}


@pytest.mark.parametrize("name", TIED_FORMS)
def test_logits_are_tied_however_they_read_the_table(name):
    def forward(p, t):
        return TIED_FORMS[name](rms(5 * p[0][t] @ p[1]) * p[2], p[0], t)

    found = scales(forward, shaped((V, D), SQUARE, (D,)), TOKENS)
    assert found == pytest.approx([1 / 5, 1, 40 / D], 1e-5)


def test_a_head_whose_output_a_scan_feeds_back():
    def forward(p, x):
        return lax.scan(lambda x, _: (jnp.tanh(x @ p[0]) @ p[1],) * 2, x, length=3)[1]

    assert scales(forward, shaped((D, E), (E, D)), X) == [1, 8]


@pytest.mark.parametrize(
    "attention",
    [
        lambda q, k, v: nn.relu(dots(q, k)) @ v,
        lambda q, k, v: q @ (k.mT @ v),
        lambda q, k, v: nn.softmax(jnp.sin(dots(q, k))) @ v,
    ],
)
def test_attention_of_another_form_is_named_unless_it_is_normed(attention, recwarn):
    def forward(p, x, after=jnp.copy):
        return after(attention(*(x @ w for w in p[:3]))) @ p[3]

    params = shaped(*[(D, K)] * 3, (K, V))
    mup.infer_layout(forward, params, X)
    assert "The attention of '0' has no plain softmax" in str(recwarn.pop().message)
    mup.infer_layout(forward, params, X, rules={"0": {"scale": 1}})
    mup.infer_layout(forward, params, X, rms)
    assert not recwarn


ARRAY_CONSTANTS = {
    "on a table": (lambda p, t, c: (c * p[0][t]) @ p[1] @ p[2], "0"),
    "on a weight": (lambda p, t, c: p[0][t] @ (p[1] / jnp.sqrt(c)) @ p[2], "1"),
    "on a branch": (lambda p, t, c: ((x := p[0][t]) + c * mlp(x, p[1])) @ p[2], "1"),
    "on attention": (
        lambda p, t, c: nn.softmax((x := p[0][t]) @ p[1] @ x.mT * c) @ x @ p[2],
        "1",
    ),
    "on the loss": (lambda p, t, c: c * jnp.sum(p[0][t] @ p[1] @ p[2]), None),
    "a quantiser's": (lambda p, t, c: p[0][t] @ (jnp.round(p[1] / c) * c) @ p[2], None),
}


@pytest.mark.parametrize("name", ARRAY_CONSTANTS)
def test_a_constant_that_is_passed_as_an_array_is_named(name, recwarn):
    forward, path = ARRAY_CONSTANTS[name]
    params = shaped((V, D), *ENDS)
    mup.infer_layout(forward, params, TOKENS, jnp.float32(3))
    if path:
        assert f"among the arguments multiplies '{path}'," in str(recwarn.pop().message)
    mup.infer_layout(forward, params, TOKENS, 3.0)
    assert not recwarn
