"""The coordinate check's arguments, and its loop over the sizes of a model."""

from collections.abc import Callable, Iterable, Mapping, MutableMapping
from itertools import islice
from typing import Any

import optax

from optax_mup import _checks
from optax_mup._migrate import coord_cache
from optax_mup._tools.built import require_new_shapes, take_apart
from optax_mup._tools.coord.capture import wired
from optax_mup._tools.coord.measure import Task, measure
from optax_mup._tools.coord.report import CoordCheck

MAX_STEPS = 1000


def _checked_batches(batches: Iterable[Any]) -> list[Any]:
    if isinstance(batches, Mapping):
        raise TypeError("`batches` must hold one batch for each step. Pass a list of them.")
    batches = list(islice(batches, MAX_STEPS + 1))
    if not 0 < len(batches) <= MAX_STEPS:
        raise ValueError(
            f"`batches` must hold from 1 to {MAX_STEPS} batches, one for each step. Pass a few, "
            "such as `itertools.islice(loader, 5)`."
        )
    return batches


def coord_check(
    build: Callable[..., Any],
    loss: Callable[..., Any],
    batches: Iterable[Any],
    optimizer: optax.GradientTransformation | Callable[..., optax.GradientTransformation],
    *,
    widths: Iterable[int] = (64, 128, 256, 512, 1024),
    activations: Callable[..., Mapping[str, Any]] | None = None,
    tolerance: float = 0.15,
    cache: MutableMapping[Any, Any] | None = None,
    depths: Iterable[int] | None = None,
    seeds: int = 3,
    infer: bool = False,
) -> CoordCheck:
    """Checks that a model and its optimizer are in muP, by a few steps of training at each size.

    A layer's *size* is the RMS of its output on the first batch, and its *change* the RMS of the
    difference from that output before training. Each has a slope against the width, in logarithms,
    with an error bar from the seeds. Both must be within `tolerance` of 0. But an output that does
    not widen with the model, such as logits, may start small, and so may the layers that it feeds.
    The layers come from a trace of `loss`, in any framework, and include "embedding", "attention
    logits", "stream" and "output logits".

    The result prints as a table with a verdict. It has `status` ("passed", "failed" or
    "inconclusive"), `passed`, `verdict`, `offenders`, `doubts`, `widths`, `depths` and `plot()`. It
    maps each layer's name to its `size` and `change` by width and step, and to its `size_slope`,
    `change_slope`, `size_error` and `change_error` by step.

    Args:
      build: from a width to the initialised model: an NNX module, any tree of parameters, or a
        pair `(model, params)` as for linen and Haiku.
      loss: a scalar, as `loss(model, batch)`, or for a pair as `loss(model, params, batch)`.
      batches: one for each step. Five to twenty are enough.
      optimizer: a transformation, or a function from the arguments of `build` to one.
      widths: two or more, or one if there are `depths`. A wide range gives steadier slopes.
      activations: takes the arguments of `loss`, and returns a dict of arrays by name. They replace
        the layers that the trace would give, but for the four above.
      tolerance: of the slopes.
      cache: receives each size's measurements, as plain dicts and lists. A size that it already
        holds is not run again, so use a new one when anything but the sizes changes.
      depths: two or more. `build` is then called as `build(width, depth)`. The widths are tried at
        the least depth, and the depths at the least width.
      seeds: how many draws of each model are trained. The first is the one that `build` made, and
        the others shuffle the inputs of its matrices.
      infer: True calls `infer_layout` on each model, draws every seed with `initialize`, and makes
        the optimizer as `optimizer(layout=layout)`.

    Example:
      >>> import functools, jax, jax.numpy as jnp, optax_mup as mup
      >>> def build(width):
      ...     return [jnp.zeros((8, width)), jnp.zeros((width, 2))]
      >>> def loss(params, x):
      ...     return jnp.mean((jnp.tanh(x @ params[0]) @ params[1] - 3 * x[:, :2]) ** 2)
      >>> batches = jax.random.normal(jax.random.key(1), (8, 64, 8))
      >>> adamw = functools.partial(mup.adamw, 0.05)
      >>> mup.coord_check(build, loss, batches, adamw, widths=(256, 2048), infer=True).status
      'passed'
    """
    widths = sorted({_checks.count("widths", width) for width in widths})
    deep = [] if depths is None else sorted({_checks.count("depths", depth) for depth in depths})
    if len(widths) < (1 if deep else 2):
        raise ValueError(f"`widths` needs two or more different widths for a slope, got {widths}.")
    if depths is not None and len(deep) < 2:
        raise ValueError(f"`depths` needs two or more different depths for a slope, got {deep}.")
    _checks.positive("tolerance", tolerance)
    if infer and not callable(optimizer):
        raise TypeError(
            "With `infer=True` each model has a layout of its own, so `optimizer` must make the "
            "transformation from it. Pass, say, `lambda layout: mup.sso(0.05, layout=layout)`."
        )
    task = Task(loss, _checked_batches(batches), activations, _checks.count("seeds", seeds), infer)
    cache = {} if cache is None else cache

    def sweep(sizes: Mapping[int, tuple[int, ...]]) -> dict[int, Any]:
        seen, keys = {}, {size: given if deep else size for size, given in sizes.items()}
        for size, given in sizes.items():
            if keys[size] in cache:
                continue
            parts = take_apart(wired(build(*given)))
            # Layers that share their weights add depth, but no parameter.
            require_new_shapes(parts.params, given[0], seen)
            tx = optimizer(*given) if callable(optimizer) and not infer else optimizer
            cache[keys[size]] = measure(parts, task, tx)
        return coord_cache.upgrade({size: cache[key] for size, key in keys.items()})

    by_width = sweep({width: (width, *deep[:1]) for width in widths})
    by_depth = sweep({depth: (widths[0], depth) for depth in deep})
    return CoordCheck(by_width, by_depth, tolerance)
