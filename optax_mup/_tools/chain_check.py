"""Finds the mistakes in a hand-built chain that break the bound while the loss still falls."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_mup._engine import adam_factors
from optax_mup._rules.states import State
from optax_mup._rules.steepest import scale_by_msign
from optax_mup._spec import LayoutLike, ParamSpec, as_layout, specs_of
from optax_mup._tables import Text
from optax_mup._tools.probe import Arrays, Prober, Run, wide
from optax_mup._trees import flatten

# Schedules are compared at these steps.
_STEPS = (0, 1, 10, 100, 1_000, 10_000, 100_000)
# The probe's global norm: below any threshold of gradient clipping, and far above Adam's epsilon.
_PROBE_NORM = 1e-2
_SAME_DIRECTION = 0.98
_RATE_TOLERANCE = 0.05


def _at_step(state: Any, step: int) -> Any:
    """The state with its schedules at `step`. Adam's count stays, so its first step is a sign."""

    def counts(node: Any) -> bool:
        return isinstance(node, State) or type(node).__name__.endswith("ScheduleState")

    def moved(node: Any) -> Any:
        return node._replace(count=jnp.full_like(node.count, step)) if counts(node) else node

    return jax.tree.map(moved, state, is_leaf=counts)


def _refuse_multi_steps(state: Any) -> None:
    def stops(node: Any) -> bool:
        return isinstance(node, State | optax.MultiStepsState)

    nodes = list(filter(stops, jax.tree.leaves(state, is_leaf=stops)))
    if not any(isinstance(node, optax.MultiStepsState) for node in nodes):
        return
    if any(isinstance(node, State) for node in nodes):
        raise ValueError(
            "A constraint is in the wrong place: outside `optax.MultiSteps`, it acts on every "
            "micro-step. Wrap the whole chain, constraint included."
        )
    raise ValueError("`optax.MultiSteps` holds back the probe's step. Check the chain inside it.")


def _check_order(run: Run) -> None:
    for path, passages in run.passages.items():
        following = [*(passage.before for passage in passages[1:]), run.updates[path]]
        for passage, later in zip(passages, following, strict=True):
            # Freezing a parameter afterwards breaks no bound.
            if later.any() and not np.allclose(later, passage.after, rtol=1e-5, atol=0):
                raise ValueError(
                    f"`{passage.name}` is in the wrong place: a later transformation changes its "
                    f"update of {path!r}, so the bound does not hold. Constraints go last, after "
                    "`optax.scale_by_learning_rate`."
                )


def _nesterov_gain(prober: Prober, probe: Arrays, step: int, path: str) -> float:
    """1 + β if the chain answers a single gradient as Nesterov's momentum does, and otherwise 1."""
    states, echoes = [prober.start] * 2, []
    for size in (1, 0, 0):
        pairs = zip((size, -size), states, strict=True)
        up, down = runs = [prober.run(probe, times, _at_step(s, step)) for times, s in pairs]
        echoes.append(np.vdot(down.step(path) - up.step(path), probe[path]))
        states = [run.state for run in runs]
    beta = echoes[2] / echoes[1] if echoes[1] else 0
    return 1 + beta if np.isclose(echoes[1] * (1 + beta), echoes[0] * beta**2, 1e-2, 0) else 1


def _implied_rates(step: np.ndarray, directions: list[np.ndarray]) -> Iterator[float]:
    """The rate at which `step` goes down each of the directions that it follows."""
    for direction in directions:
        overlap = -float(np.vdot(step, direction))
        if overlap >= _SAME_DIRECTION * np.linalg.norm(step) * np.linalg.norm(direction):
            yield overlap / np.vdot(direction, direction)


def _check_rates(run: Run, step: int, spec: ParamSpec, implied: list[float]) -> None:
    for name, rate, *_ in run.passages[spec.path]:
        if rate is not None and not np.isclose(implied, rate, _RATE_TOLERANCE, 1e-12).any():
            raise ValueError(
                f"The learning rates do not match: at step {step}, `{name}` has {rate:.3g}, but "
                f"the chain before it moves {spec.path!r} at {abs(implied[0]):.3g}. Give it the "
                "same number or schedule as `optax.scale_by_learning_rate`."
            )


def check_chain(tx: optax.GradientTransformation, params: Any, *, layout: LayoutLike = None) -> str:
    """Runs `tx` on probe gradients, and raises a `ValueError` that names what is wrong with it.

    It finds a wrong sign, a constraint in the wrong place, and a constraint whose learning rate is
    not the chain's at step 0, 1, 10, … or 100,000. Rates are compared on hidden matrices, after
    momentum, `scale_by_msign` or Adam. The result says what was checked. It takes about thirty
    updates and changes nothing, so the model at a small width serves best.

    Example:
      >>> import jax.numpy as jnp, optax, optax_mup as mup
      >>> tx = optax.chain(mup.spectral_post_clip(), optax.scale_by_learning_rate(0.1))
      >>> mup.check_chain(tx, {"w": jnp.eye(4)})  # doctest: +ELLIPSIS
      Traceback (most recent call last):
      ValueError: `spectral_post_clip` is in the wrong place: ...
    """
    flat, rng = flatten(params), np.random.default_rng(0)
    specs = [spec for spec in specs_of(flat, as_layout(layout)) if spec.trained]
    size = _PROBE_NORM / max(sum(x.size for x in flat.arrays.values()), 1) ** 0.5
    probe = {p: size * rng.standard_normal(x.shape, np.float32) for p, x in flat.arrays.items()}
    signs = flatten(scale_by_msign(layout=layout).update(flat.replace(probe), ())[0]).arrays
    prober = Prober(tx, params)
    _refuse_multi_steps(prober.start)

    # A constraint that comes too early also sees the wrong sign, so order is checked first.
    for step in _STEPS:
        _check_order(prober.run(probe, 1, _at_step(prober.start, step)))

    names, compared, gain = {}, False, None
    for step in _STEPS:
        up, down = (prober.run(probe, times, _at_step(prober.start, step)) for times in (1, -1))
        names |= {passage.name: None for passages in up.passages.values() for passage in passages}
        for spec in specs:
            # The difference leaves out what does not depend on the gradient, such as weight decay.
            path = spec.path
            moved, gradient = (up.step(path) - down.step(path)) / 2, wide(probe[path])
            if np.vdot(moved, gradient) > 0:
                raise ValueError(
                    f"The sign is wrong: the chain moves {path!r} up its gradient. It needs "
                    "exactly one `optax.scale_by_learning_rate`, with a positive rate, before any "
                    "constraint. Ready optimizers such as `optax.sgd` already hold one."
                )
            if spec.hidden and any(p.rate is not None for p in up.passages.get(path, [])):
                if gain is None and moved.any():
                    gain = _nesterov_gain(prober, probe, step, path)
                adam = [np.sign(gradient) * factor for factor in (1, adam_factors(spec))]
                directions = [(gain or 1) * gradient, wide(signs[path]), *adam]
                if implied := list(_implied_rates(moved, directions)):
                    _check_rates(up, step, spec, implied)
                    compared = True
    order = f"Last come {', '.join(names)}." if names else "No constraint was seen."
    rates = "The learning rates match." if compared else "No learning rates were compared."
    return Text(f"The chain descends. {order} {rates}")
