"""The sweep's arguments, and its loop over sizes, seeds and rates."""

import importlib
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from optax_mup import _checks
from optax_mup._recipe import recipe, transfer
from optax_mup._tools.built import require_new_shapes, take_apart
from optax_mup._tools.sweep.data import Data, read
from optax_mup._tools.sweep.result import Size, Sweep, label
from optax_mup._tools.sweep.saved import Losses, Saved, checksum
from optax_mup._tools.sweep.trainer import Trainer, recipe_options

# The default rates, over the recipe's own.
_RATE_FACTORS = (0.25, 0.5, 1, 2, 4)
_REFUSED = {
    "learning_rate": "Pass the rates to try as `learning_rates`.",
    "layout": "Each size has a layout of its own. Pass `rules` to amend them.",
    "pretrained": "It trains models from their start. To tune a fine-tuning run, pass `train`.",
}


def _distinct(name: str, values: Any, check: Callable[[str, Any], Any]) -> list[Any]:
    if not (np.iterable(values) and (values := list(values))):
        raise ValueError(f"`{name}` must be a list of one or more numbers, got {values!r}.")
    return sorted({check(name, value) for value in values})


def _rate(name: str, value: Any) -> float:
    _checks.positive(name, value)
    return float(value)


def _sizes(widths: Any, depths: Any) -> list[Size]:
    widths = _distinct("widths", widths, _checks.count)
    depths = [] if depths is None else _distinct("depths", depths, _checks.count)
    return [(width, *depths[:1]) for width in widths] + [(widths[0], x) for x in depths[1:]]


def _trainers(
    build: Any, loss: Any, sizes: list[Size], data: Data, options: dict[str, Any]
) -> dict[Size, Trainer]:
    """All are built first, so that a fault at one size shows before any time goes to the others."""
    trainers, seen = {}, {}
    for size in sizes:
        parts = take_apart(build(*size))
        require_new_shapes(parts.params, size[0], seen)
        trainers[size] = Trainer(parts, loss, data, options)
    return trainers


def _settings(data: Data, options: dict[str, Any]) -> dict[str, Any]:
    """What decides a run's loss, besides its model, rate and seed."""
    steps = range(data.steps)
    # A schedule is known by its values, since its name does not say what it computes.
    given = recipe_options(options).items()
    schedules = {name: x for name, x in given if callable(x) and not isinstance(x, type)}
    return {
        "optax-mup version": importlib.import_module("optax_mup").__version__,
        "JAX version": jax.__version__,
        "steps": data.steps,
        "batches": checksum(map(data.batch, steps)),
        "held_out": checksum(data.held_out),
        **{name: repr(value) for name, value in options.items()},
        **{name: checksum(map(schedule, steps)) for name, schedule in schedules.items()},
    }


def _warn_of_others(saved: Saved, settings: Iterable[dict[str, Any]]) -> None:
    if keys := dict.fromkeys(key for own in settings for key in saved.differences(own)):
        warnings.warn(
            f"{saved.path} holds runs that differ from these in: {', '.join(keys)}. They are kept, "
            "but not used.",
            stacklevel=3,
        )


def sweep(
    build: Callable[..., Any] | None = None,
    loss: Callable[..., Any] | None = None,
    batches: Iterable[Any] | Callable[[int], Any] | None = None,
    *,
    widths: Iterable[int] = (64, 128, 256),
    depths: Iterable[int] | None = None,
    learning_rates: Iterable[float] | None = None,
    steps: int | None = None,
    held_out: Iterable[Any] | None = None,
    seeds: int = 1,
    path: str | os.PathLike[str] | None = None,
    progress: bool = True,
    train: Callable[..., float] | None = None,
    **options: Any,
) -> Sweep:
    """Finds the best learning rate at a few small sizes, and says whether it carries over.

    Every run starts from `prepare`, and reads the same batches. The training step compiles once for
    each size. A size's best rate is the vertex of a parabola through its best run and the two
    neighbours. A run whose loss is not finite has diverged, and counts as infinite.

    The result prints as a table with a verdict. It has `status` ("steady", "drifts", "edge" or
    "inconclusive"), `verdict`, `learning_rates`, the widest model's best `learning_rate`, and
    `plot(path=None, axes=None)`. By width, or by `(width, depth)`, it has the `losses` at each rate
    and the `optima`, each with a `learning_rate`, a `loss` and whether it was `fitted`.

    `result.transfer(steps=20_000, batch_size=(32, 512))` gives the arguments of `prepare` for the
    large run: its steps and `options`, with the rate and any decay from `mup.transfer`.
    `batch_size` is the sweep's and then the large run's. Leave out whichever does not change.

    Args:
      build: from a width to the initialised model: an NNX module, any tree of parameters, or a
        pair `(model, params)` as for linen and Haiku.
      loss: a scalar, as `loss(model, batch)`, or for a pair as `loss(model, params, batch)`.
      batches: a list, a stacked array, any other iterable, or a function from the step to its
        batch. An iterable is read once and kept in memory. If it ends before `steps`, it repeats.
      widths: the sizes to try.
      depths: `build` is then called as `build(width, depth)`. The widths are tried at the least
        depth, and the depths at the least width.
      learning_rates: peak rates. None is five, from a quarter to 4 times the recipe's default for
        a small batch.
      steps: the number of updates in a run. None is the number of `batches`.
      held_out: batches whose mean loss judges a run, with an NNX module in `eval()` mode. None
        takes the training loss over the last tenth of the steps.
      seeds: how many draws of the first weights are trained at each rate. Their losses are
        averaged.
      path: a JSON file that keeps each run as it ends, so that the same call resumes. You may add
        sizes, rates and seeds. Runs of another model, data or options are kept apart.
      progress: whether to show a progress bar.
      train: your own run, from a size, rate and seed to its final loss, called as
        `train(width, learning_rate=rate, seed=seed)`, with the depth second if there is one. It
        needs `learning_rates`, and replaces `build`, `loss`, `batches`, `held_out` and `path`.
      options: for `prepare`, such as `rules` or `weight_decay`.

    Example:
      >>> import math, optax_mup as mup
      >>> def train(width, learning_rate, seed):
      ...     return 64 / width + math.log2(learning_rate / 0.025) ** 2
      >>> mup.sweep(train=train, widths=(64, 128), learning_rates=(0.01, 0.02, 0.04))
      final loss by learning rate
      width  0.01    0.02     0.04     best rate
      64     2.7475  1.1036   1.4598   0.025
      128    2.2475  0.60364  0.95978  0.025
      The best rate is steady, within a factor of 1.00. It is 0.025 at width 128.
    """
    sizes, seeds = _sizes(widths, depths), _checks.count("seeds", seeds)
    if train:
        unused = {"build": build, "loss": loss, "batches": batches, "held_out": held_out}
        unused |= {"steps": steps, "path": path, **options}
        if names := [name for name, value in unused.items() if value is not None]:
            raise TypeError(f"`train` makes and keeps its own runs. Leave out `{names[0]}`.")
        data, trainers = None, {}
        rates = _distinct("learning_rates", learning_rates, _rate)
    else:
        if not (callable(build) and callable(loss)) or batches is None:
            raise TypeError(
                "`sweep` needs `build`, a function from a width to a model, then the function "
                "`loss`, and then `batches`."
            )
        for name in options.keys() & _REFUSED.keys():
            raise TypeError(f"`sweep` takes no `{name}`. {_REFUSED[name]}")
        data = read(batches, steps, held_out)
        if learning_rates is None:
            default = transfer(None, steps=(data.steps, data.steps))["learning_rate"]
            learning_rates = [float(f"{default:.2g}") * factor for factor in _RATE_FACTORS]
        rates = _distinct("learning_rates", learning_rates, _rate)
        # The runs trace the rate, which the recipe then cannot check.
        recipe(data.steps, learning_rate=rates[-1], **recipe_options(options))
        trainers = _trainers(build, loss, sizes, data, options)

    saved, settings = None if path is None else Saved(path), {}
    done: dict[Size, Losses] = {size: {} for size in sizes}
    if saved and data:
        shared = _settings(data, options)
        for size, trainer in trainers.items():
            settings[size] = {"size": list(size), "model or loss": trainer.checksum(), **shared}
            done[size] = saved.losses(settings[size])
        _warn_of_others(saved, settings.values())

    every = list(itertools.product(sizes, range(seeds), rates))
    left = [(size, seed, rate) for size, seed, rate in every if (rate, seed) not in done[size]]
    length, unit = (data.steps, "step") if data else (1, "run")
    counts: Any = {"total": length * len(every), "initial": length * (len(every) - len(left))}
    with tqdm(**counts, unit=unit, mininterval=1, disable=not (progress and left)) as bar:
        for size, seed, rate in left:
            bar.set_description(f"{label(size)}, rate {rate:g}")
            if train:
                found = float(train(*size, learning_rate=rate, seed=seed))
                bar.update()
            else:
                found = trainers[size].run(rate, seed, bar.update)
            done[size][rate, seed] = found if math.isfinite(found) else math.inf
            if saved:
                saved.add(settings[size], done[size])

    means = {
        size: [float(np.mean([own[rate, seed] for seed in range(seeds)])) for rate in rates]
        for size, own in done.items()
    }
    if not data:
        return Sweep(rates, means, "final loss", None)
    measure = "held-out loss" if data.held_out else "training loss"
    return Sweep(rates, means, measure, {"steps": data.steps, **options})
