"""The runs behind `infer_layout`'s factors: `python -m benchmarks.unedited COMMAND`.

`constants` takes changes such as `layers=12,branches=8`, one argument for each row. `transfer`
runs `mup.sweep` on GPT-2, and needs `SHAKESPEARE` and the environment of `make models`. Both resume
from `runs/`. `more-heads`, `wider-heads` and `deeper` run the coordinate check under each ready
optimizer, or those named. `speed` times `infer_layout`.
"""

import functools
import importlib
import json
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import flax.linen as nn
import jax
import numpy as np
import optax
from jax import Array
from matplotlib.figure import Figure

import optax_mup as mup
from benchmarks.steps.tasks import shakespeare
from benchmarks.transformer import VOCABULARY, Block, Transformer, cross_entropy
from optax_mup._lab.data import text
from optax_mup._spec.trace import factors

BATCH, CONTEXT = 16, 64
RESULTS = Path("runs/unedited.json")
KINDS = ("embedding", "attention logits", "stream", "output logits")
WIDTHS, WIDE = (32, 64, 96), 384
ADAMW_RATES = 0.0005 * 2.0 ** np.arange(6)


class Setup(NamedTuple):
    # "traced" is the usual model with `infer_layout`, "roles" the same with `scales=False`,
    # "edited" the model edited by hand, and "gpt2" is Hugging Face's.
    model: str = "traced"
    optimizer: str = "sso"
    width: int = 64
    layers: int = 2
    heads: int = 2
    steps: int = 300
    branches: int = factors.BASE_BRANCHES
    head_size: int = factors.BASE_HEAD_SIZE
    # A text file, or None for the source of Python's standard library.
    data: str | None = None


def _model(setup: Setup) -> tuple[Callable[[Any, Array], Array], Callable[[Array], Any]]:
    """Its forward pass, and its own initialiser."""
    if setup.model != "gpt2":
        model = Transformer(setup.width, setup.layers, setup.heads, setup.model == "edited")
        apply: Any = model.apply
        return apply, lambda key: model.init(key, np.zeros((1, CONTEXT), int))
    transformers = importlib.import_module("transformers")
    config = transformers.GPT2Config(VOCABULARY, CONTEXT, setup.width, setup.layers, setup.heads)
    gpt2 = transformers.FlaxGPT2LMHeadModel(config, _do_init=False)
    return lambda p, x: gpt2(x, params=p).logits, lambda key: gpt2.init_weights(key, (1, CONTEXT))


@functools.lru_cache(maxsize=1)
def _trainer(setup: Setup) -> Callable[[float, int], float]:
    """From a rate and a seed to the validation loss. It compiles once for all of them."""
    corpus, (forward, init), steps = text.load(setup.data, CONTEXT), _model(setup), setup.steps
    shapes = jax.eval_shape(init, jax.random.key(0))
    with mock.patch.multiple(factors, BASE_BRANCHES=setup.branches, BASE_HEAD_SIZE=setup.head_size):
        scales = setup.model == "traced"
        layout = mup.infer_layout(forward, shapes, np.zeros((1, CONTEXT), int), scales=scales)

    def optimizer(peak: Any) -> optax.GradientTransformation:
        # A warm-up over a twentieth of the steps, and a fall to 0 over the second half.
        def rate(step: Any) -> Array:
            ramps = [20 * (step + 1) / steps, 2 - 2 * step / steps, 1.0]
            return peak * jax.numpy.array(ramps).min()

        if setup.optimizer == "sso":
            return mup.sso(rate, layout=layout)
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.95))

    @jax.jit
    def start(key: Array) -> tuple[Any, Any]:
        params = init(key)
        if setup.optimizer == "sso":
            params = mup.initialize(key, params, layout=layout)
        return params, optimizer(0.0).init(params)

    @jax.jit
    def loss(params: Any, tokens: Array) -> Array:
        return cross_entropy(forward(params, tokens[:, :-1]), tokens)

    @jax.jit
    def step(params: Any, state: Any, tokens: Array, peak: float) -> tuple[Any, Any]:
        updates, state = optimizer(peak).update(jax.grad(loss)(params, tokens), state, params)
        return optax.apply_updates(params, updates), state

    def train(rate: float, seed: int) -> float:
        params, state = start(jax.random.key(seed))
        for i in range(steps):
            params, state = step(params, state, corpus.batch(seed, i, BATCH, CONTEXT), rate)
        return float(np.mean([loss(params, x) for x in corpus.validation(BATCH, CONTEXT)[::2]]))

    return train


def _results() -> dict[str, float]:
    return json.loads(RESULTS.read_text(encoding="utf-8")) if RESULTS.exists() else {}


def final_loss(setup: Setup, rate: float, seed: int = 0) -> float:
    if (key := f"{setup} {rate:g} {seed}") not in _results():
        found = {key: _trainer(setup)(float(rate), seed)}
        RESULTS.parent.mkdir(exist_ok=True)
        RESULTS.write_text(json.dumps(_results() | found, indent=1), encoding="utf-8")
    return _results()[key]


def constants(rows: list[str]) -> None:
    """The best of three rates, and then a second seed at that rate."""
    for row in rows:
        pairs = (change.split("=") for change in row.split(","))
        changes: dict[str, Any] = {name: int(x) if x.isdigit() else x for name, x in pairs}
        setup = Setup(**changes)
        losses = {rate: final_loss(setup, rate) for rate in (0.025, 0.05, 0.1)}
        best = min(losses, key=losses.__getitem__)
        print(
            f"{row}: rate {best}, {losses[best]:.3f} {final_loss(setup, best, 1):.3f}", flush=True
        )


def _gpt2(width: int) -> Setup:
    return Setup("gpt2", "adamw", width, heads=width // 16, steps=200, data=shakespeare())


def _sweep_recipe(widths: Sequence[int], rates: Any = None) -> Any:
    corpus = text.load(shakespeare(), CONTEXT)

    def build(width: int) -> tuple[Any, Any]:
        forward, init = _model(_gpt2(width))
        return forward, jax.jit(init)(jax.random.key(0))

    return mup.sweep(
        build,
        lambda forward, params, tokens: cross_entropy(forward(params, tokens[:, :-1]), tokens),
        lambda step: corpus.batch(0, step, BATCH, CONTEXT),
        steps=_gpt2(WIDE).steps,
        held_out=corpus.validation(BATCH, CONTEXT)[::2],
        widths=widths,
        learning_rates=rates,
        path=RESULTS.with_name("unedited-sweep.json"),
    )


def _sweep_adamw(widths: Sequence[int], rates: Any = ADAMW_RATES) -> Any:
    def train(width: int, learning_rate: float, seed: int) -> float:
        return final_loss(_gpt2(width), learning_rate, seed)

    return mup.sweep(train=train, widths=widths, learning_rates=rates)


def transfer() -> None:
    """Sweeps small models, and then trains the wide one at their best rate and its neighbours."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    sweeps = {"mup.prepare": _sweep_recipe, "Its own initialiser and optax.adamw": _sweep_adamw}
    for axes, (name, sweep) in zip(figure.subplots(1, 2, sharey=True), sweeps.items(), strict=True):
        small = sweep(WIDTHS)
        predicted = float(f"{small.learning_rate:.2g}")
        wide = sweep([WIDE], [predicted * factor for factor in (0.25, 0.5, 1, 2)])
        print(f"{name}: {small}\nThe wide model, around {predicted}: {wide}\n", flush=True)
        small.plot(axes=axes)
        axes.plot(wide.learning_rates, wide.losses[WIDE], "o-", color="C3", label=f"width {WIDE}")
        axes.axvline(predicted, color="C3", linestyle=":", label="predicted rate")
        axes.set(title=name, ylabel="validation loss")
        axes.autoscale()
        axes.label_outer()
        axes.legend(fontsize="small")
    figure.suptitle("Hugging Face's GPT-2, unedited")
    figure.savefig(RESULTS.with_suffix(".png"), dpi=100)


def slopes(how: str, names: list[str]) -> None:
    """Heads are of size 16, unless they are the two that get wider."""
    wider = how == "wider-heads"
    corpus, (steps, rate) = text.load(None, CONTEXT // 2), (25, 0.1) if wider else (10, 0.05)
    batches = [corpus.batch(0, i, BATCH // 2, CONTEXT // 2) for i in range(steps)]
    sizes: Any = {"widths": (64,), "depths": (2, 16)} if how == "deeper" else {"widths": (32, 512)}

    def build(width: int, depth: int = 1) -> tuple[Transformer, Any]:
        model = Transformer(width, depth, heads=2 if wider else width // 16)
        return model, jax.jit(model.init)(jax.random.key(0), batches[0][:, :-1])

    def loss(model: Any, params: Any, tokens: Array) -> Array:
        return cross_entropy(model.apply(params, tokens[:, :-1]), tokens)

    ready = {x: getattr(mup, x) for x in ("sso", "muon_sphere", "muon", "hyperball", "adamw")}
    ready |= {x: functools.partial(mup.muon, constraint=x) for x in ("post_clip", "pre_decay")}
    for name in names or ready:
        tx = functools.partial(ready[name], rate)
        check = mup.coord_check(build, loss, batches, tx, infer=True, **sizes)
        print(f"{name}: {check.verdict}\nThe slope of the change after every fifth step:")
        for row in (row for row in check if row.removesuffix(", by depth") in KINDS):
            pairs = zip(check[row].change_slope[5::5], check[row].change_error[5::5], strict=True)
            print(f"  {row:27}", *(f"{x:+.2f} ± {error:.2f} " for x, error in pairs), flush=True)


class _Unrolled(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(100):
            x, _ = Block(self.heads, None)(x, None)
        return x


def speed() -> None:
    """Seconds to read 100 layers that are written out, and those of JAX's trace alone."""
    for width in (512, 65536):
        x = jax.ShapeDtypeStruct((1, CONTEXT, width), np.float32)
        model = _Unrolled(width // 128)
        shapes = jax.eval_shape(model.init, jax.random.key(0), x)
        start = time.perf_counter()
        mup.infer_layout(model.apply, shapes, x)
        middle = time.perf_counter()
        jax.make_jaxpr(model.apply)(shapes, x)
        print(
            f"width {width}: {middle - start:.1f} s, the trace {time.perf_counter() - middle:.1f} s"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["constants"]:
        constants(sys.argv[2:])
    elif sys.argv[1:] == ["transfer"]:
        transfer()
    elif sys.argv[1:2] in (["more-heads"], ["wider-heads"], ["deeper"]):
        slopes(sys.argv[1], sys.argv[2:])
    elif sys.argv[1:] == ["speed"]:
        speed()
    else:
        sys.exit(__doc__)
