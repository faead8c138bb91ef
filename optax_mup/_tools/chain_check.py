"""Finds the mistakes in a hand-built chain that break the bound while the loss still falls."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_mup._spec.param import Leaf
from optax_mup._spec.resolve import resolve
from optax_mup._spec.rules import LayoutLike, as_layout
from optax_mup._trees import flatten
from optax_mup._tables import Text
from optax_mup._rules.constraint import WATCHER
from optax_mup._rules.states import State
from optax_mup._rules.steepest import scale_by_msign

Arrays = dict[str, np.ndarray]

# Schedules are compared at these steps.
_STEPS = (0, 1, 10, 100, 1_000, 10_000, 100_000)
# The probe's global norm: below any threshold of gradient clipping, and far above Adam's epsilon.
_PROBE_NORM = 1e-2
_SAME_DIRECTION = 0.98
_RATE_TOLERANCE = 0.05


class _Passage(NamedTuple):
    """One parameter's way through one constraint."""

    link: str
    rate: float | None
    before: np.ndarray
    after: np.ndarray


class _Run(NamedTuple):
    passages: dict[str, list[_Passage]]
    updates: Arrays
    state: Any

    def step(self, path: str) -> np.ndarray:
        """The update before any constraint has changed it."""
        return self.passages[path][0].before if path in self.passages else self.updates[path]


class _Prober:
    """Runs a chain, and sees inside it through the constraints' watcher."""

    def __init__(self, tx: optax.GradientTransformation, params: Any) -> None:
        self._flat, self._seen = flatten(params), {}
        self._tx = optax.with_extra_args_support(tx)
        self._update = jax.jit(self._watched_update)
        self.start = tx.init(self._flat.tree)

    def _watched_update(self, grads: Arrays, state: Any, arrays: Arrays) -> tuple[Any, Any]:
        order = itertools.count()

        def watch(link: str, rate: Any, passed: Any) -> None:
            key = (next(order), link)
            # A callback also reaches out of the `cond` of a wrapper such as `apply_if_finite`.
            jax.debug.callback(lambda *seen: self._seen.update({key: seen}), rate, passed)

        grads, params = self._flat.replace(grads), self._flat.replace(arrays)
        updates, state = self._tx.update(grads, state, params, **{WATCHER: watch})
        return flatten(updates).arrays, state

    def run(self, probe: Arrays, times: float, state: Any) -> _Run:
        self._seen.clear()
        grads = {path: times * x for path, x in probe.items()}
        updates, state = jax.block_until_ready(self._update(grads, state, self._flat.arrays))
        jax.effects_barrier()
        passages: dict[str, list[_Passage]] = {}
        for (_, link), (rate, passed) in sorted(self._seen.items()):
            for path, ends in passed.items():
                passage = _Passage(link, None if rate is None else float(rate), *map(_wide, ends))
                passages.setdefault(path, []).append(passage)
        return _Run(passages, {path: _wide(x) for path, x in updates.items()}, state)


def _wide(x: Any) -> np.ndarray:
    return np.asarray(x).astype(np.float64)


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


def _check_order(run: _Run) -> None:
    for path, passages in run.passages.items():
        following = [*(passage.before for passage in passages[1:]), run.updates[path]]
        for passage, later in zip(passages, following, strict=True):
            # Freezing a parameter afterwards breaks no bound.
            if later.any() and not np.allclose(later, passage.after, rtol=1e-5, atol=0):
                raise ValueError(
                    f"`{passage.link}` is in the wrong place: a later link changes its update of "
                    f"{path!r}, so the bound does not hold. Constraints go last, after "
                    "`optax.scale_by_learning_rate`."
                )


def _nesterov_gain(prober: _Prober, probe: Arrays, step: int, path: str) -> float:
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


def _check_rates(run: _Run, step: int, leaf: Leaf, implied: list[float]) -> None:
    for link, rate, *_ in run.passages[leaf.path]:
        if rate is not None and not np.isclose(implied, rate, _RATE_TOLERANCE, 1e-12).any():
            raise ValueError(
                f"The learning rates do not match: at step {step}, `{link}` has {rate:.3g}, but "
                f"the links before it move {leaf.path!r} at {abs(implied[0]):.3g}. Give it the "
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
    leaves = [leaf for leaf in resolve(flat, as_layout(layout)) if leaf.trained]
    size = _PROBE_NORM / max(sum(x.size for x in flat.arrays.values()), 1) ** 0.5
    probe = {p: size * rng.standard_normal(x.shape, np.float32) for p, x in flat.arrays.items()}
    signs = flatten(scale_by_msign(layout=layout).update(flat.replace(probe), ())[0]).arrays
    prober = _Prober(tx, params)
    _refuse_multi_steps(prober.start)

    # A constraint that comes too early also sees the wrong sign, so order is checked first.
    for step in _STEPS:
        _check_order(prober.run(probe, 1, _at_step(prober.start, step)))

    links, compared, gain = {}, False, None
    for step in _STEPS:
        up, down = (prober.run(probe, times, _at_step(prober.start, step)) for times in (1, -1))
        links |= {passage.link: None for passages in up.passages.values() for passage in passages}
        for leaf in leaves:
            # The difference leaves out what does not depend on the gradient, such as weight decay.
            path = leaf.path
            moved, gradient = (up.step(path) - down.step(path)) / 2, _wide(probe[path])
            if np.vdot(moved, gradient) > 0:
                raise ValueError(
                    f"The sign is wrong: the chain moves {path!r} up its gradient. It needs "
                    "exactly one `optax.scale_by_learning_rate`, with a positive rate, before any "
                    "constraint. Ready optimizers such as `optax.sgd` already hold one."
                )
            if leaf.hidden and any(p.rate is not None for p in up.passages.get(path, [])):
                if gain is None and moved.any():
                    gain = _nesterov_gain(prober, probe, step, path)
                adam = [np.sign(gradient) * factor for factor in (1, leaf.adam_factor)]
                directions = [(gain or 1) * gradient, _wide(signs[path]), *adam]
                if implied := list(_implied_rates(moved, directions)):
                    _check_rates(up, step, leaf, implied)
                    compared = True
    order = f"Last come {', '.join(links)}." if links else "No constraint was seen."
    rates = "The learning rates match." if compared else "No learning rates were compared."
    return Text(f"The chain descends. {order} {rates}")
