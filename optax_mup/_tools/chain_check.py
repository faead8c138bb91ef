"""Finds the mistakes in a hand-built chain that break the bound while the loss still falls."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import optax

from optax_mup._engine import adam_factors
from optax_mup._rules.rounding import is_half
from optax_mup._rules.steepest import scale_by_msign
from optax_mup._spec import LayoutLike, ParamSpec, as_layout, specs_of
from optax_mup._tables import Text
from optax_mup._tools import wrappers
from optax_mup._tools.probe import Arrays, Prober, Run, wide
from optax_mup._tools.wrappers import Moment
from optax_mup._trees import flatten

# Schedules are compared at these steps.
_STEPS = (0, 1, 10, 100, 1_000, 10_000, 100_000)
# The probe's global norm: below any threshold of gradient clipping, and far above Adam's epsilon.
_PROBE_NORM = 1e-2
# A decay that is added to the gradient can drown that probe, but not this multiple of it.
_LOUD = 2**13
_SAME_DIRECTION = 0.98
_RATE_TOLERANCE = 0.05
# An answer to the gradient that is a smaller share of the whole update may be rounding error.
_LEAST_SHARE = 1e-3

# The chain's answers to the probe and to its negative.
Pairs = Mapping[Moment, tuple[Run, Run]]


def _check_wrappers(state: Any) -> None:
    accumulating = wrappers.find(state, "MultiStepsState")
    if accumulating and wrappers.constraints_in(state) > wrappers.constraints_in(accumulating):
        raise ValueError(
            "A constraint is in the wrong place: outside `optax.MultiSteps`, it acts on every "
            "micro-step. Wrap the whole chain, constraint included."
        )
    if wrappers.constraints_in(wrappers.find(state, "ScheduleFreeState")):
        raise ValueError(
            "A constraint is in the wrong place: `optax.contrib.schedule_free` adds its update to "
            "other weights than those it saw, so the bound does not hold. Chain "
            "`mup.spectral_post_clip` after the wrapper instead."
        )


def _check_order(run: Run, moment: Moment) -> None:
    for path, passages in run.passages.items():
        following = [*(passage.before for passage in passages[1:]), run.updates[path]]
        for passage, later in zip(passages, following, strict=True):
            # Freezing a parameter afterwards breaks no bound.
            if later.any() and not np.allclose(later, passage.after, 1e-5, 1e-7, equal_nan=True):
                culprit = "a later transformation, or a wrapper,"
                if moment.reduced:
                    culprit = "once it reduces the rate, `reduce_on_plateau`"
                raise ValueError(
                    f"`{passage.name}` is in the wrong place: {culprit} changes its update of "
                    f"{path!r}, so its promise does not hold. Constraints go last, after "
                    "`optax.scale_by_learning_rate`."
                )


def _answer(pair: Sequence[Run], path: str) -> np.ndarray:
    """The difference leaves out what does not depend on the gradient, such as weight decay."""
    return (pair[0].step(path) - pair[1].step(path)) / 2


def _descends(pair: Sequence[Run], path: str, probe: Arrays) -> bool:
    moved = _answer(pair, path)
    clear = np.linalg.norm(moved) > _LEAST_SHARE * np.linalg.norm(pair[0].step(path))
    return bool(clear and np.vdot(moved, probe[path]) < 0)


def _check_sign(pair: Sequence[Run], path: str, gradient: np.ndarray) -> None:
    if not np.isfinite(moved := _answer(pair, path)).all():
        raise ValueError(
            f"The chain's update of {path!r} is not finite, though its gradient is. Check the "
            "weights, and any transformation that divides by a norm."
        )
    if np.array_equal(moved, gradient) and wrappers.find(pair[0].state, "MaskedState"):
        raise ValueError(
            f"The sign is wrong: the update of {path!r} is its raw gradient. `optax.masked` passes "
            "on what it masks. Give it an optimizer, or `optax.set_to_zero`, by `optax.partition`."
        )
    if np.vdot(moved, gradient) > 0:
        raise ValueError(
            f"The sign is wrong: the chain moves {path!r} up its gradient. It needs "
            "exactly one `optax.scale_by_learning_rate`, with a positive rate, before any "
            "constraint. Ready optimizers such as `optax.sgd` already hold one."
        )


def _mismatch(name: str, rate: float, moment: Moment, path: str, moves: str) -> ValueError:
    if moment.reduced:
        return ValueError(
            f"The learning rates do not match once `reduce_on_plateau` reduces the chain's: "
            f"`{name}` stays at {rate:.3g}. Use `mup.spectral_post_clip`, which needs no rate, or "
            "set both rates through `optax.inject_hyperparams`."
        )
    return ValueError(
        f"The learning rates do not match: at step {moment.step}, `{name}` has {rate:.3g}, but "
        f"the chain before it moves {path!r} {moves}. Give it the same number or schedule as "
        "`optax.scale_by_learning_rate`."
    )


class _Rates:
    """Compares the rates of the constraints with the steps that reach them."""

    def __init__(self, prober: Prober, probe: Arrays, signs: Arrays, pairs: Pairs) -> None:
        self._prober, self._probe, self._signs, self._pairs = prober, probe, signs, pairs
        self._gain: float | None = None
        # Whether the sizes of the rates were compared, and whether at least their schedules were.
        self.sizes = self.schedules = False

    def _again(
        self, moment: Moment, size: float, before: Sequence[Run] = (), far: bool = False
    ) -> list[Run]:
        states = [run.state for run in before] or [None, None]
        both = zip((size, -size), states, strict=True)
        return [self._prober.run(self._probe, times, moment, state, far) for times, state in both]

    def _nesterov_gain(self, moment: Moment, path: str) -> float:
        """1 + β if the chain answers one gradient as Nesterov's momentum does, and otherwise 1."""
        pairs: list[Sequence[Run]] = [self._pairs[moment]]
        for _ in range(2):
            pairs.append(self._again(moment, 0, pairs[-1]))
        echoes = [float(np.vdot(_answer(pair, path), self._probe[path])) for pair in pairs]
        beta = echoes[2] / echoes[1] if echoes[1] else 0
        return 1 + beta if np.isclose(echoes[1] * (1 + beta), echoes[0] * beta**2, 1e-2, 0) else 1

    def _implied(self, spec: ParamSpec, step: np.ndarray) -> Iterator[tuple[str, float]]:
        """Each known direction that `step` follows, and the rate at which it goes down it."""
        gradient = wide(self._probe[spec.path])
        known = [("gradient", (self._gain or 1) * gradient), ("msign", self._signs[spec.path])]
        # Gradients may be summed over micro-steps, and not averaged.
        known += [("gradient", known[0][1] * self._pairs[Moment(0)][0].micro_steps)]
        known += [("sign", np.sign(gradient) * factor) for factor in (1, adam_factors(spec))]
        for kind, direction in known:
            overlap, length = -float(np.vdot(step, direction)), float(np.linalg.norm(direction))
            if overlap >= _SAME_DIRECTION * np.linalg.norm(step) * length:
                yield kind, overlap / length**2

    def _shows_its_rate(self, moment: Moment, path: str, kind: str) -> bool:
        """Whether the step is only the rate times a direction, with no factor of the chain's own.

        A trust ratio or a normalisation changes with the gradient or the weights, and the factor
        of Nesterov's Adam with time.
        """
        pair, start = self._pairs[moment], self._prober.start
        # Adam's first step is a sign. Yogi's, with the same state, is not.
        adaptive = kind == "gradient" and wrappers.find(start, "ScaleByAdamState")
        if adaptive or not wrappers.is_plain(start):
            return False
        others = [(0.5 if kind == "gradient" else 1, self._again(moment, 0.5))]
        others.append((1, self._again(moment, 1, far=True)))
        others += [(1, self._again(moment, 1, pair))] if kind == "sign" else []
        size = np.linalg.norm(_answer(pair, path))
        return all(
            np.isclose(np.linalg.norm(_answer(other, path)), share * size, _RATE_TOLERANCE, 0)
            for share, other in others
        )

    def check(self, spec: ParamSpec) -> None:
        path, seen = spec.path, {}
        for moment, pair in self._pairs.items():
            moved, whole = _answer(pair, path), np.linalg.norm(pair[0].step(path))
            if np.linalg.norm(moved) >= _LEAST_SHARE * whole:
                seen[moment] = moved
        moving = [moment for moment, moved in seen.items() if moved.any()]
        for index, passage in enumerate(self._pairs[moving[0]][0].passages[path] if moving else ()):
            if passage.rate is None:
                continue
            self._gain = self._gain or self._nesterov_gain(moving[0], path)
            rates = {m: self._pairs[m][0].passages[path][index].rate or 0.0 for m in seen}
            self._check_one(spec, passage.name, seen, rates)

    def _check_one(
        self,
        spec: ParamSpec,
        name: str,
        steps: Mapping[Moment, np.ndarray],
        rates: Mapping[Moment, float],
    ) -> None:
        sizes = {moment: float(np.linalg.norm(step)) for moment, step in steps.items()}
        first = next((m for m in sizes if sizes[m] and rates[m]), max(sizes, key=sizes.__getitem__))
        implied = list(self._implied(spec, steps[first]))
        matching = [x for _, x in implied if np.isclose(x, rates[first], _RATE_TOLERANCE, 1e-12)]
        known = bool(
            matching or (implied and self._shows_its_rate(first, spec.path, implied[0][0]))
        )
        # Where the size is not known, the rates must still rise and fall together.
        at_first = (matching or [implied[0][1]])[0] if known else rates[first] or np.inf
        if wrappers.may_hide_a_schedule(self._prober.start) and len(set(rates.values())) > 1:
            return
        for moment, rate in rates.items():
            own = at_first * sizes[moment] / sizes[first] if sizes[moment] else 0
            if not np.isclose(own, rate, _RATE_TOLERANCE, 1e-12):
                share = f"{sizes[moment] / sizes[first]:.3g} times as far as at step {first.step}"
                share += f", where it has {rates[first]:.3g}"
                raise _mismatch(name, rate, moment, spec.path, f"at {own:.3g}" if known else share)
        self.sizes, self.schedules = self.sizes or known, True

    def verdict(self) -> str:
        if self.sizes:
            return "The learning rates match."
        if self.schedules:
            return "The learning rates keep one ratio, but the chain hides the size of its own."
        return "No learning rates were compared."


def check_chain(
    tx: optax.GradientTransformation,
    params: Any,
    *,
    layout: LayoutLike = None,
    extra_args: Mapping[str, Any] | None = None,
) -> str:
    """Runs `tx` on probe gradients, and raises a `ValueError` that names what is wrong with it.

    It finds a wrong sign, a constraint in the wrong place or in a wrapper that breaks its bound,
    and a constraint whose learning rate is not the chain's at step 0, 1, 10, … or 100,000, or after
    `reduce_on_plateau` has acted. Rates are compared on hidden matrices: in size after momentum,
    `scale_by_msign` or Adam, and otherwise in how they change. The result says what was checked.
    It takes about thirty steps and changes nothing, so the model at a small width serves best.

    Args:
      tx: the whole optimizer, with its wrappers.
      params: the parameters, or an NNX module.
      layout: the optimizer's layout.
      extra_args: keyword arguments for `tx.update`. Optax's own, such as `value`, `grad` and
        `value_fn`, are supplied where the chain asks for them.

    Example:
      >>> import jax.numpy as jnp, optax, optax_mup as mup
      >>> tx = optax.chain(mup.spectral_post_clip(), optax.scale_by_learning_rate(0.1))
      >>> mup.check_chain(tx, {"w": jnp.eye(4)})  # doctest: +ELLIPSIS
      Traceback (most recent call last):
      ValueError: `spectral_post_clip` is in the wrong place: ...
    """
    params = params.fast if isinstance(params, optax.LookaheadParams) else params
    flat, rng = flatten(params), np.random.default_rng(0)
    # The rounding of half-precision weights would drown the small steps that are compared here.
    params = flat.replace({p: x.astype(np.float32) for p, x in flat.arrays.items() if is_half(x)})
    flat = flatten(params)
    specs = [spec for spec in specs_of(flat, as_layout(layout)) if spec.trained]
    size = _PROBE_NORM / max(sum(x.size for x in flat.arrays.values()), 1) ** 0.5
    probe = {p: size * rng.standard_normal(x.shape, np.float32) for p, x in flat.arrays.items()}
    signs = flatten(scale_by_msign(layout=layout).update(flat.replace(probe), ())[0]).arrays
    with warnings.catch_warnings():
        # What `init` says of these weights is beside the point: they will not be trained.
        warnings.simplefilter("ignore", UserWarning)
        prober = Prober(tx, params, extra_args or {})
    _check_wrappers(prober.start)

    plateaus = (False, True) if wrappers.find(prober.start, "ReduceLROnPlateauState") else (False,)
    moments = [Moment(step, reduced) for reduced in plateaus for step in _STEPS]
    pairs = {m: (prober.run(probe, 1, m), prober.run(probe, -1, m)) for m in moments}
    # A constraint that comes too early also sees the wrong sign, so order is checked first.
    for moment, (up, _) in pairs.items():
        _check_order(up, moment)
        # A later average changes only a second update, and a later clip only a large one.
        _check_order(prober.run(probe, -1, moment, up.state, far=True), moment)
    moves = False
    for moment, pair in pairs.items():
        times = 1 if all(_descends(pair, spec.path, probe) for spec in specs) else _LOUD
        if times != 1:
            pair = (prober.run(probe, times, moment), prober.run(probe, -times, moment))
        for spec in specs:
            _check_sign(pair, spec.path, times * wide(probe[spec.path]))
            moves |= bool(_answer(pair, spec.path).any())
    passages = pairs[moments[0]][0].passages
    rates = _Rates(prober, probe, {path: wide(x) for path, x in signs.items()}, pairs)
    for spec in specs:
        if spec.hidden and all(spec.path in up.passages for up, _ in pairs.values()):
            rates.check(spec)

    sign = "The chain descends." if moves else "The chain's first step is zero, so it has no sign."
    names = dict.fromkeys(passage.name for own in passages.values() for passage in own)
    order = f"Last come {', '.join(names)}." if names else "No constraint was seen."
    return Text(f"{sign} {order} {rates.verdict()}")
