"""Times each optimizer's step beside that of `optax.contrib.muon` in bfloat16.

It runs unchanged on CPU, GPU and TPU, on the first device. `--help` lists the options.
"""

import argparse
import functools
import itertools
import math
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax.contrib import MuonDimensionNumbers

import optax_mup as mup
from optax_mup._tables import table

# The mean rate of `mup.recipe(1000)`. It decides how often the recipe measures its weights.
RATE = 0.013
SHAPES = {"query": (1, 1), "key": (1, 1), "value": (1, 1), "out": (1, 1)}
SHAPES |= {"up": (1, 4), "down": (4, 1)}
FORMS = ["separate", "scanned"]
LAYOUT = {"*": mup.Rule("hidden", in_axes=-2, out_axes=-1)}
BASELINE = "optax muon, bfloat16"
HEADER = ["optimizer", "compile s", "state", "cheapest ms", "dearest ms", "mean ms", "speed"]
# The first weights' radius in each of an optimizer's runs. The recipe bounds `down` at 8.
_STARTS = {
    "recipe": {"": 1.0, ", at its bound": 8.0},
    "post clip": {"": 1.0, ", at its bound": 2.0},
}
_UNTIMED, _HEAD_SIZE = 4, 128


def in_bfloat16(rate: float, **given: Any) -> optax.GradientTransformation:
    """Optax's Muon at its best on an accelerator. It iterates in the type of its input."""
    narrow = optax.stateless(lambda grads, _: optax.tree.cast(grads, jnp.bfloat16))
    return optax.chain(narrow, optax.contrib.muon(rate, mu_dtype=jnp.bfloat16, **given))


def _layer(x: jax.Array, weights: Any) -> tuple[jax.Array, None]:
    normed = jax.nn.standardize(x)
    size = math.gcd(x.shape[-1], _HEAD_SIZE)
    heads = ((normed @ weights[name]).reshape(len(x), -1, size) for name in SHAPES)
    x += jax.nn.dot_product_attention(*itertools.islice(heads, 3)).reshape(x.shape) @ weights["out"]
    return x + jax.nn.gelu(jax.nn.standardize(x) @ weights["up"]) @ weights["down"], None


def forward(params: Any, x: jax.Array) -> jax.Array:
    if isinstance(params, dict):
        return jax.lax.scan(_layer, x, params)[0]
    return functools.reduce(lambda x, weights: _layer(x, weights)[0], params, x)


def optimizers(shapes: Any) -> dict[str, optax.GradientTransformation]:
    axes = dict.fromkeys(SHAPES, MuonDimensionNumbers(1, 2)) if isinstance(shapes, dict) else None
    x = jax.ShapeDtypeStruct((8, min(jax.tree.leaves(shapes)[0].shape[-2:])), jnp.float32)
    # The recipe's ceiling on the logits needs to know the attention.
    traced = mup.infer_layout(forward, shapes, x, rules=LAYOUT, scales=False)
    recipe = functools.partial(mup.recipe, 1000, learning_rate=lambda _: RATE, layout=traced)
    return {
        BASELINE: in_bfloat16(RATE, muon_weight_dimension_numbers=axes),
        "recipe": recipe(),
        "recipe, no ceiling": recipe(max_logit=None),
        "muon": mup.muon(RATE, layout=LAYOUT),
        "post clip": mup.muon(RATE, constraint="post_clip", layout=LAYOUT),
        "pre decay": mup.muon(RATE, constraint="pre_decay", layout=LAYOUT),
        "sso": mup.sso(RATE, layout=LAYOUT),
        "optax muon, float32": optax.contrib.muon(RATE, muon_weight_dimension_numbers=axes),
    }


def model(width: int, layers: int, scanned: bool) -> Any:
    def layer(*stack: int) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct((*stack, rows * width, columns * width), jnp.float32)
            for name, (rows, columns) in SHAPES.items()
        }

    return layer(layers) if scanned else [layer() for _ in range(layers)]


@jax.jit
def first_weights(like: Any, radius: float) -> Any:
    """Gaussian, with a spectral norm of about `radius` units."""

    def draw(key: jax.Array, x: jax.Array) -> jax.Array:
        rows, columns = x.shape[-2:]
        size = radius * (columns / rows) ** 0.5 / (rows**0.5 + columns**0.5)
        return size * jax.random.normal(key, x.shape)

    return jax.tree.map(draw, optax.tree.split_key_like(jax.random.key(0), like), like)


@jax.jit
def gradients(params: Any) -> Any:
    """With singular values that fall as 1 / rank, like real ones, and that push the norm up."""
    return jax.tree.map(lambda w: -w / jnp.arange(1, w.shape[-1] + 1), params)


def in_place(tx: optax.GradientTransformation) -> Callable[..., tuple[Any, Any]]:
    """An update and its application. JAX pairs donated buffers with results in order."""

    def step(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        updates, state = tx.update(grads, state, params)
        return state, optax.apply_updates(params, updates)

    return step


def size(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def step_seconds(step: Any, state: Any, params: Any) -> Iterator[float]:
    grads = gradients(params)
    while True:
        start = time.perf_counter()
        state, params = jax.block_until_ready(step(grads, state, params))
        yield time.perf_counter() - start


def in_turns(runs: list[Iterator[float]], steps: int) -> np.ndarray:
    """Each run's times. They take turns at every step, so a busy machine slows them all alike."""
    return np.array([list(map(next, runs)) for _ in range(_UNTIMED + steps)])[_UNTIMED:].T


class Timing(NamedTuple):
    name: str
    compile_seconds: float
    # In bytes, over those of the weights.
    state: float
    seconds: np.ndarray


def timings(names: list[str], shapes: Any, steps: int, cublas: bool = False) -> list[Timing]:
    made, described, runs = optimizers(shapes), [], []
    for name in names:
        tx = made[name]
        state, start = jax.eval_shape(tx.init, shapes), time.perf_counter()
        lowered = jax.jit(in_place(tx), donate_argnums=(1, 2)).lower(shapes, state, shapes)
        step = lowered.compile({"xla_gpu_enable_triton_gemm": False} if cublas else None)
        taken, init = time.perf_counter() - start, jax.jit(tx.init)
        share = size(state) / size(shapes)
        for suffix, radius in _STARTS.get(name, {"": 2.0}).items():
            params = first_weights(optax.tree.zeros_like(shapes), radius)
            described.append(functools.partial(Timing, name + suffix, taken, share))
            runs.append(step_seconds(step, init(params), params))
    return [timing(x) for timing, x in zip(described, in_turns(runs, steps), strict=True)]


def rows(found: list[Timing]) -> list[list[str]]:
    """Speed is against Optax in the type in which it is faster, which on a CPU may be float32."""
    theirs = min((x.seconds.mean() for x in found if x.name.startswith("optax")), default=np.nan)
    return [
        [
            x.name,
            f"{x.compile_seconds:.1f}",
            f"{x.state:.2f}",
            *(f"{1e3 * kind(x.seconds):.1f}" for kind in (np.min, np.max, np.mean)),
            f"{theirs / x.seconds.mean():.2f}",
        ]
        for x in found
    ]


def add_model_options(parser: argparse.ArgumentParser, **defaults: list[Any]) -> None:
    parser.add_argument("--widths", type=int, nargs="+")
    parser.add_argument("--layers", type=int, nargs="+")
    parser.add_argument("--forms", nargs="+", choices=FORMS)
    parser.add_argument("--only", default="", help="a pattern for the optimizers' names")
    parser.set_defaults(**defaults)


def chosen(parser: argparse.ArgumentParser, pattern: str) -> list[str]:
    names = list(optimizers(model(_HEAD_SIZE, 2, scanned=True)))
    if not (found := [name for name in names if re.search(pattern, name)]):
        parser.error(f"--only matches none of: {'; '.join(names)}")
    return found


def main() -> None:
    widths = [384, 768] if jax.default_backend() == "cpu" else [1024, 2048]
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser, widths=widths, layers=[2], forms=FORMS)
    parser.add_argument("--repeats", type=int, default=40, help="timed steps")
    parser.add_argument("--cublas", action="store_true", help="on a GPU, never choose Triton")
    given = parser.parse_args()
    if given.repeats < 1:
        parser.error("--repeats must be at least 1")
    names = chosen(parser, given.only)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for width, layers, form in itertools.product(given.widths, given.layers, given.forms):
        print(f"\nwidth {width}, {layers} {form} layers")
        shapes = model(width, layers, form == "scanned")
        # An accelerator is not shared, and may have room for only one optimizer at a time.
        turns = [names] if jax.default_backend() == "cpu" else [[name] for name in names]
        found = [x for own in turns for x in timings(own, shapes, given.repeats, given.cublas)]
        print(table(HEADER, rows(found)), flush=True)


if __name__ == "__main__":
    main()
