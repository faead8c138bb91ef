"""`FlatTransformation`: an Optax transformation on dicts of arrays by path, that knows the specs.

Every rule is written in this form, and `on_trees` turns one into an ordinary transformation. A
ready optimizer joins its rules with `chain` first, so that the trees are flattened only once.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from optax_mup._linalg.products import working_dtype
from optax_mup._rules import rounding
from optax_mup._spec import Layout, ParamSpec, doubt_warning, specs_of
from optax_mup._trees import Arrays, Flat, flatten

Transformation = optax.GradientTransformationExtraArgs
Selector = Callable[[ParamSpec], bool]


class Model(NamedTuple):
    """What a rule knows of the parameters."""

    specs: tuple[ParamSpec, ...]
    # The tree that the specs were read from, whose structure the states mirror.
    tree: Flat
    # The params plus any offset (see `with_offsets`). Empty if `update` was given no params.
    weights: Arrays
    # Any further keyword arguments of `update`.
    extra: dict[str, Any]
    # The paths that `stacking.py` has joined along a new first axis, by the path of the first.
    stacks: Mapping[str, Sequence[str]] = MappingProxyType({})
    # The trained parameters that are bfloat16 or float16, without their offsets.
    halves: Mapping[str, Any] = MappingProxyType({})
    # The input of `chain`, before any momentum. Empty outside a ready optimizer.
    gradients: Mapping[str, Any] = MappingProxyType({})
    # False if `guard.py` has found a gradient that is not finite, and will skip this step.
    finite: Any = True

    @property
    def matrices(self) -> list[ParamSpec]:
        """The specs of the hidden matrices that are trained."""
        return [spec for spec in self.specs if spec.hidden and spec.trained]

    def weight(self, path: str, user: str) -> Array:
        """One of the `weights`. `user` is the public name that needs it, for the error."""
        if not self.weights:
            raise ValueError(f"`{user}` needs the weights: call `update(grads, state, params)`.")
        return self.weights[path]


class FlatTransformation(NamedTuple):
    init: Callable[[Model], Any]
    update: Callable[[Arrays, Any, Model], tuple[Arrays, Any]]


def every(_: ParamSpec) -> bool:
    return True


def none(_: ParamSpec) -> bool:
    return False


def not_hidden(spec: ParamSpec) -> bool:
    return not spec.hidden


def at(value: Any, count: Array) -> Any:
    """The value of a number or a schedule at this step."""
    return value(count) if callable(value) else value


def zero_frozen(updates: Arrays, model: Model) -> Arrays:
    def zeros(x: Any) -> Array:
        # The gradient of an integer leaf has the dtype `float0`, which supports no arithmetic.
        return jnp.zeros_like(x) if is_floating(x) else jnp.zeros(x.shape, jnp.float32)

    frozen = (spec.path for spec in model.specs if spec.frozen and spec.path in updates)
    return updates | {path: zeros(updates[path]) for path in frozen}


def is_floating(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def widened(arrays: Arrays, like: Arrays) -> Arrays:
    """The floating-point `arrays` cast to float32, or to float64 where `like` has that."""
    floats = {path: x for path, x in arrays.items() if is_floating(x)}
    return arrays | {path: x.astype(working_dtype(like[path].dtype)) for path, x in floats.items()}


def with_offsets(arrays: Arrays, specs: Sequence[ParamSpec]) -> Arrays:
    """A gain that the model uses as `1 + g` is bounded and decayed as that sum."""
    shifted = (spec for spec in specs if spec.offset and spec.path in arrays)
    return arrays | {spec.path: jnp.asarray(arrays[spec.path]) + spec.offset for spec in shifted}


def from_optax(tx: Any) -> FlatTransformation:
    """Wraps an Optax transformation that needs no params and has no per-parameter state."""
    return FlatTransformation(lambda _: tx.init({}), lambda new, state, _: tx.update(new, state))


def with_specs(
    change: Callable[[ParamSpec], ParamSpec], rule: FlatTransformation
) -> FlatTransformation:
    """`rule`, with `change` applied to every spec that it sees."""

    def changed(model: Model) -> Model:
        return model._replace(specs=tuple(map(change, model.specs)))

    return FlatTransformation(
        lambda model: rule.init(changed(model)),
        lambda updates, state, model: rule.update(updates, state, changed(model)),
    )


def _rounded(updates: Arrays, state: Any, model: Model) -> Arrays:
    """Rounds the steps of half-precision weights, unless a constraint has done so already."""
    halves = {p: x for p, x in model.halves.items() if not rounding.is_half(updates[p])}
    # The rounding needs a step count. Every ready optimizer has one in its weight decay's state.
    count: Any = next(own.count for own in state if isinstance(own, optax.ScaleByScheduleState))
    return rounding.rounded(updates, halves, count, rounding.OPTIMIZER)


def chain(*rules: FlatTransformation) -> FlatTransformation:
    """Like `optax.chain`. It computes in float32 or float64, and returns the params' dtypes."""

    def update(updates: Arrays, state: Any, model: Model) -> tuple[Arrays, Any]:
        like, states = model.weights or updates, []
        if not model.weights and any(map(rounding.is_half, updates.values())):
            raise ValueError(
                "Steps in half precision would round away unless they are fitted to the weights. "
                "Call `update(grads, state, params)`."
            )
        updates = widened(updates, like)
        model = model._replace(gradients=updates)
        for rule, own in zip(rules, state, strict=True):
            updates, own = rule.update(updates, own, model)
            states.append(own)
        updates = _rounded(updates, state, model)
        return {path: x.astype(like[path].dtype) for path, x in updates.items()}, tuple(states)

    return FlatTransformation(lambda model: tuple(rule.init(model) for rule in rules), update)


def specs_at_init(flat: Flat, layout: Layout) -> tuple[ParamSpec, ...]:
    """`specs_of`, with a warning if any was guessed. It is for `init`, which runs only once."""
    specs = specs_of(flat, layout)
    if warning := doubt_warning(specs):
        warnings.warn(warning, stacklevel=1)
    return specs


def on_trees(rule: FlatTransformation, layout: Layout, by_params: bool = False) -> Transformation:
    """`rule` as an Optax transformation on any tree.

    Specs are read from the updates, or with `by_params` from the params, which may have
    more leaves.
    """

    def init(params: optax.Params) -> optax.OptState:
        flat = flatten(params)
        specs = specs_at_init(flat, layout)
        return rule.init(Model(specs, flat, with_offsets(flat.arrays, specs), {}))

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        steps, weights = flatten(updates), flatten(params)
        tree = weights if by_params and params is not None else steps
        specs = specs_of(tree, layout)
        trained = {spec.path for spec in specs if spec.trained}
        halves = {p: x for p, x in weights.arrays.items() if p in trained and rounding.is_half(x)}
        model = Model(specs, tree, with_offsets(weights.arrays, specs), extra, halves=halves)
        new, state = rule.update(steps.arrays, state, model)
        return steps.replace(new), state

    return Transformation(init, update)
