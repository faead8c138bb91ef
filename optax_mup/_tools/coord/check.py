"""Trains a model for a few steps at each width, and measures its activations."""

import warnings
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from itertools import islice
from typing import Any

import jax
import numpy as np
import optax

from optax_mup import _checks
from optax_mup._tools.coord.capture import Activations, Recorder, is_floating
from optax_mup._tools.coord.report import CoordCheck, Measures
from optax_mup._trees import nnx_of

# From the trained parameters to the arguments that `loss` takes before the batch.
_Assemble = Callable[[Any], tuple[Any, ...]]
MAX_STEPS = 1000


def _take_apart(built: Any, recorder: Recorder) -> tuple[Any, _Assemble]:
    if type(built) is tuple and len(built) == 2:
        model, given = built
        if isinstance(given, Mapping) and "params" in given and len(given) > 1:
            # Linen's other collections, such as batch statistics, are not trained.
            return {"params": given["params"]}, lambda params: (model, {**given, **params})
        return given, lambda params: (model, params)
    if nnx := nnx_of(built):
        graph, params, rest = nnx.split(recorder.wired(built), nnx.Param, ...)
        # A copy of the rest belongs to the current trace, so dropout and batch norm can update it.
        return params, lambda params: (nnx.merge(graph, params, jax.tree.map(lambda x: x, rest)),)
    # An Equinox module has functions among its leaves.
    params = jax.tree.map(lambda x: x if is_floating(x) else None, built)

    def fill(params: Any) -> tuple[Any]:
        return (jax.tree.map(lambda old, new: old if new is None else new, built, params),)

    return params, fill


def _rms(x: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.mean(np.square(x, dtype=float))))


def _measure(
    params: Any,
    assemble: _Assemble,
    recorder: Recorder,
    loss: Callable[..., Any],
    batches: Sequence[Any],
    tx: optax.GradientTransformation,
    activations: Callable[..., Mapping[str, Any]] | None,
) -> Measures:
    if not jax.tree.leaves(params):
        raise ValueError(
            "`build` returned no parameters. For linen or Haiku, return `(model, params)`."
        )

    def observe(params: Any) -> Activations:
        if activations is None:
            with recorder.listening():
                loss(*assemble(params), batches[0])
            return recorder.take()
        given = activations(*assemble(params), batches[0])
        if not isinstance(given, Mapping):
            raise TypeError("`activations` must return a dict of arrays by the layers' names.")
        return {str(name): np.asarray(x, np.float32) for name, x in given.items()}

    @jax.jit
    def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any]:
        grads = jax.grad(lambda p: loss(*assemble(p), batch))(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    if not (first := observe(params)):
        raise ValueError(
            "No activations were captured, which works only for Flax linen and NNX modules. Pass "
            "`activations`, a function like `loss` that returns a dict of arrays by layer."
        )
    measures = {name: {"size": [_rms(x)], "change": [0.0]} for name, x in first.items()}
    state = jax.jit(tx.init)(params)
    for batch in batches:
        params, state = step(params, state, batch)
        for name, x in observe(params).items():
            measures[name]["size"].append(_rms(x))
            with np.errstate(all="ignore"):
                measures[name]["change"].append(_rms(x - first[name]))
    return measures


def _warn_of_stock_attention(head_sizes: Sequence[Mapping[str, int]]) -> None:
    """Its logits are no module's output, so the slopes would not show this fault."""
    for name, size in (head_sizes[0] if head_sizes else {}).items():
        if head_sizes[-1].get(name, size) > size:
            warnings.warn(
                f"The heads of {name} widen, and Flax divides their logits by the square root of "
                "the head size, where muP needs the size itself. The check does not capture these "
                "logits. Divide the query by that root once more, in `attention_fn`.",
                stacklevel=3,
            )
            return


def coord_check(
    build: Callable[[int], Any],
    loss: Callable[..., Any],
    batches: Iterable[Any],
    optimizer: optax.GradientTransformation | Callable[[int], optax.GradientTransformation],
    *,
    widths: Iterable[int] = (64, 128, 256, 512, 1024),
    activations: Callable[..., Mapping[str, Any]] | None = None,
    tolerance: float = 0.15,
    cache: MutableMapping[int, Any] | None = None,
) -> CoordCheck:
    """Checks that a model and its optimizer are in muP, by a few steps of training at each width.

    A layer's *size* is the RMS of its output on the first batch, and its *change* the RMS of the
    difference from that output before training. Each has a slope against the width, in logarithms.
    A layer passes if its size's slope is at most `tolerance` before and after training, and its
    last change's is within `tolerance` of 0. Logits start at a slope of -0.5, and their change may
    fade as fast, which the verdict then mentions.

    The result prints as a table with a verdict. It has `passed`, `verdict`, `offenders`, `widths`
    and `plot()`, and maps each layer's name to its `size` and `change` by width and step, and its
    `size_slope` and `change_slope` by step.

    Args:
      build: from a width to the initialised model: an NNX module, any tree of parameters, or a
        pair `(model, params)` as for linen and Haiku.
      loss: a scalar, as `loss(model, batch)`, or for a pair as `loss(model, params, batch)`.
      batches: one for each step. Five to twenty are enough.
      optimizer: a transformation, or a function from the width to one.
      widths: two or more. A wide range gives steadier slopes.
      activations: takes the arguments of `loss`, and returns a dict of arrays by name, in the
        order of the layers. None captures the output of every linen or NNX module that `loss`
        calls.
      tolerance: of the slopes.
      cache: receives each width's measurements, as plain dicts and lists. A width that it already
        holds is not run again, so use a new one when anything but `widths` changes.

    Example:
      >>> import jax, jax.numpy as jnp, optax_mup as mup
      >>> def build(width):
      ...     shapes = {"first": jnp.zeros((8, width)), "head": jnp.zeros((width, 2))}
      ...     return mup.initialize(jax.random.key(0), shapes)
      >>> def layers(params, x):
      ...     hidden = jnp.tanh(x @ params["first"])
      ...     return {"hidden": hidden, "logits": hidden @ params["head"]}
      >>> def loss(params, x):
      ...     return jnp.mean((layers(params, x)["logits"] - 3 * x[:, :2]) ** 2)
      >>> batches = jax.random.normal(jax.random.key(1), (8, 64, 8))
      >>> tx = mup.adamw(0.05)
      >>> mup.coord_check(build, loss, batches, tx, widths=(256, 2048), activations=layers).passed
      True
    """
    widths = sorted({_checks.count("widths", width) for width in widths})
    if len(widths) < 2:
        raise ValueError(f"`widths` needs two or more different widths for a slope, got {widths}.")
    _checks.positive("tolerance", tolerance)
    if isinstance(batches, Mapping):
        raise TypeError("`batches` must hold one batch for each step. Pass a list of them.")
    batches = list(islice(batches, MAX_STEPS + 1))
    if not 0 < len(batches) <= MAX_STEPS:
        raise ValueError(
            f"`batches` must hold from 1 to {MAX_STEPS} batches, one for each step. Pass a few, "
            "such as `itertools.islice(loader, 5)`."
        )
    cache = {} if cache is None else cache
    width_of, head_sizes = {}, []
    for width in widths:
        if width in cache:
            continue
        params, assemble = _take_apart(build(width), recorder := Recorder())
        shapes = tuple(np.shape(x) for x in jax.tree.leaves(params))
        if width_of.setdefault(shapes, width) != width:
            raise ValueError(
                f"`build` gives parameters of the same shapes at widths {width_of[shapes]} and "
                f"{width}. Pass its argument on to the model."
            )
        tx = optimizer(width) if callable(optimizer) else optimizer
        cache[width] = _measure(params, assemble, recorder, loss, batches, tx, activations)
        head_sizes.append(recorder.stock_heads)
    _warn_of_stock_attention(head_sizes)
    return CoordCheck({width: cache[width] for width in widths}, tolerance)
