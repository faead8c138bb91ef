"""Times the jitted `update` of our optimizers and of `optax.contrib.muon`, with their accuracy.

It runs unchanged on CPU, GPU and TPU, on the first device. `--help` lists the options.
"""

import argparse
import re
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flops import matmul_flops
from optax.contrib import MuonDimensionNumbers

import optax_mup as mup
from optax_mup._tables import table

RATE, RADIUS = 0.05, 2.0
SHAPES = {"query": (1, 1), "key": (1, 1), "value": (1, 1), "out": (1, 1)}
SHAPES |= {"up": (1, 4), "down": (4, 1)}
FORMS = ["separate", "scanned"]
LAYOUT = {"*": mup.Rule("hidden", in_axes=-2, out_axes=-1)}


def optimizers(scanned: bool) -> dict[str, optax.GradientTransformation]:
    axes = dict.fromkeys(SHAPES, MuonDimensionNumbers(1, 2)) if scanned else None
    return {
        "optax muon": optax.chain(optax.stateless(lambda g, _: optax.tree.cast(g, jnp.bfloat16)), optax.contrib.muon(RATE, mu_dtype=jnp.bfloat16, muon_weight_dimension_numbers=axes)),
        "muon": mup.muon(RATE, layout=LAYOUT),
        "sso": mup.sso(RATE, layout=LAYOUT),
        "post clip": mup.muon(RATE, constraint="post_clip", layout=LAYOUT),
        "pre decay": mup.muon(RATE, constraint="pre_decay", layout=LAYOUT),
        "recipe": mup.recipe(1000, layout=LAYOUT),
    }


def model(width: int, layers: int, scanned: bool) -> Any:
    def layer(*stack: int) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            name: jax.ShapeDtypeStruct((*stack, rows * width, columns * width), jnp.float32)
            for name, (rows, columns) in SHAPES.items()
        }

    return layer(layers) if scanned else [layer() for _ in range(layers)]


def gradients(params: Any) -> Any:
    """With singular values that fall as 1 / rank, like real ones, and that push the norm up."""
    keys = optax.tree.split_key_like(jax.random.key(1), params)

    def draw(key: jax.Array, w: jax.Array) -> jax.Array:
        noise = jax.random.normal(key, w.shape) * jnp.linalg.norm(w) / w.size**0.5
        return (noise - w) / jnp.arange(1, w.shape[-1] + 1)

    return jax.tree.map(draw, keys, params)


def entries(tree: Any) -> int:
    return sum(x.size for x in jax.tree.leaves(tree))


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def peak_flops() -> float:
    """Of a large product, in the type that the platform's route stores."""
    kinds = {"cpu": (2048, jnp.float32), "tpu": (8192, jnp.bfloat16)}
    size, dtype = kinds.get(jax.default_backend(), (8192, jnp.float16))
    x, square = jnp.ones((size, size), dtype), jax.jit(lambda x: x @ x)
    return 2 * size**3 / min(seconds(lambda: square(x)) for _ in range(6))


class Program:
    """One optimizer's compiled update, which donates its state as a training step would."""

    def __init__(self, tx: optax.GradientTransformation, shapes: Any) -> None:
        self.tx, state = tx, jax.eval_shape(tx.init, shapes)
        self.state_size = entries(state) / entries(shapes)
        # Otherwise a later optimizer would reuse the traces of an earlier one.
        jax.clear_caches()
        start = time.perf_counter()
        traced = jax.jit(tx.update, donate_argnums=1).trace(shapes, state, shapes)
        self.update: Any = traced.lower().compile()
        self.compile_time = time.perf_counter() - start
        self.flops = matmul_flops(traced.jaxpr)
        self.temporary = self.update.memory_analysis().temp_size_in_bytes
        self.times: list[float] = []

    def start(self, params: Any) -> None:
        self.params, self.state = params, jax.jit(self.tx.init)(params)

    def step(self, grads: Any) -> None:
        start = time.perf_counter()
        found = jax.block_until_ready(self.update(grads, self.state, self.params))
        self.times.append(time.perf_counter() - start)
        self.updates, self.state = found
        self.params = optax.apply_updates(self.params, self.updates)


def _first_layer(tree: Any) -> list[np.ndarray]:
    layer = tree[0] if isinstance(tree, list) else {name: x[0] for name, x in tree.items()}
    return [np.asarray(layer[name], np.float64) for name in ("query", "up")]


def accuracy(name: str, program: Program, grads: Any) -> str:
    """By float64 SVD, on two matrices. The gradient is constant, so it is the momentum too."""
    if name.endswith("muon"):
        pairs = zip(_first_layer(grads), _first_layer(program.updates), strict=True)
        descents = [
            -float(np.vdot(g, step)) / np.linalg.norm(g, "nuc") / np.linalg.norm(step, 2)
            for g, step in pairs
        ]
        return f"descent {min(descents):.3f}"
    weights = _first_layer(program.params)
    ratios = [np.linalg.norm(w, 2) / RADIUS / (w.shape[1] / w.shape[0]) ** 0.5 for w in weights]
    return f"norm/bound {min(ratios):.4f} to {max(ratios):.4f}"


def compare(width: int, layers: int, scanned: bool, given: argparse.Namespace, peak: float) -> str:
    shapes = model(width, layers, scanned)
    chosen = {n: tx for n, tx in optimizers(scanned).items() if re.search(given.only, n)}
    programs = {name: Program(tx, shapes) for name, tx in chosen.items()}
    header = ["optimizer", "compile s", "temporary MB", "state", "GFLOP"]
    rows = {
        name: [
            name,
            f"{p.compile_time:.1f}",
            f"{p.temporary / 1e6:.0f}",
            f"{p.state_size:.3f}",
            f"{p.flops / 1e9:.1f}",
        ]
        for name, p in programs.items()
    }
    if given.repeats:
        # The weights start at the radius, so that the constraints act from the first step.
        params = mup.initialize(jax.random.key(0), shapes, radius=RADIUS, layout=LAYOUT)
        grads = gradients(params)
        for program in programs.values():
            program.start(params)
        for _ in range(given.repeats + 1):
            for program in programs.values():
                program.step(grads)
        times = {name: np.array(p.times[1:]) for name, p in programs.items()}
        header += ["median ms", "quartiles", "of peak", "optax / this", "this / muon", "accuracy"]
        for name, own in times.items():
            low, median, high = np.percentile(own, [25, 50, 75])
            rows[name] += [
                f"{1e3 * median:.1f}",
                f"{1e3 * low:.1f}-{1e3 * high:.1f}",
                f"{programs[name].flops / median / peak:.0%}",
                f"{np.median(times.get('optax muon', np.nan) / own):.2f}",
                f"{np.median(own / times.get('muon', np.nan)):.2f}",
                accuracy(name, programs[name], grads),
            ]
    return table(header, list(rows.values()))


def add_model_options(parser: argparse.ArgumentParser, **defaults: list[Any]) -> None:
    parser.add_argument("--widths", type=int, nargs="+")
    parser.add_argument("--layers", type=int, nargs="+")
    parser.add_argument("--forms", nargs="+", choices=FORMS)
    parser.add_argument("--only", default="", help="a pattern for the optimizers' names")
    parser.set_defaults(**defaults)


def main() -> None:
    widths = [256, 768] if jax.default_backend() == "cpu" else [256, 768, 2048]
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser, widths=widths, layers=[2], forms=FORMS)
    parser.add_argument("--repeats", type=int, default=9, help="0 compiles and runs nothing")
    given, peak = parser.parse_args(), peak_flops()
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, peak {peak / 1e9:.0f} GFLOP/s")
    for width in given.widths:
        for layers in given.layers:
            for form in given.forms:
                print(f"\nwidth {width}, {layers} {form} layers")
                print(compare(width, layers, form == "scanned", given, peak), flush=True)


if __name__ == "__main__":
    main()
