"""What the chain check knows of Optax's states. It goes by their names, as few are exported."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_mup._rules.states import State

# The field that counts micro-steps, and is back at 0 once a step has been made.
_COUNTERS = {"MultiStepsState": "mini_step", "ApplyEvery": "count", "SAMState": "steps_since_sync"}
# These leave a first step at a size that is known.
_PLAIN = {"EmptyState", "TraceState", "ScaleByAdamState", "ScaleByLionState", "ZeroNansState"}
_PLAIN |= {"MaskedState", "MaskedNode", "PartitionState", "ApplyIfFiniteState", "LookaheadState"}
_PLAIN |= {"InjectStatefulHyperparamsState", "ReduceLROnPlateauState", "MultiStepsState"}
_PLAIN |= {"GuardState"}


class Moment(NamedTuple):
    """A point of training: the schedules' step, and whether `reduce_on_plateau` has acted."""

    step: int
    reduced: bool = False


def _is_state(node: Any) -> bool:
    kind = type(node)
    named = kind.__module__.startswith("optax.") or kind.__name__.endswith("State")
    return named and isinstance(node, tuple) and hasattr(node, "_fields")


def _states(tree: Any) -> Iterator[Any]:
    for node in filter(_is_state, jax.tree.leaves(tree, is_leaf=_is_state)):
        yield node
        if not isinstance(node, State):
            yield from _states(tuple(node))


def find(state: Any, name: str) -> list[Any]:
    return [node for node in _states(state) if type(node).__name__ == name]


def constraints_in(state: Any) -> int:
    return sum(isinstance(node, State) for node in _states(state))


def is_holding_back(state: Any) -> bool:
    counters = ((node, _COUNTERS.get(type(node).__name__)) for node in _states(state))
    return any(field and getattr(node, field) for node, field in counters)


def _has_schedule(node: Any) -> bool:
    return isinstance(node, State) or type(node).__name__.endswith("ScheduleState")


def is_plain(state: Any) -> bool:
    """Whether nothing in it scales a step by a factor of its own, as RMSProp's average does."""
    return all(_has_schedule(node) or type(node).__name__ in _PLAIN for node in _states(state))


def may_hide_a_schedule(state: Any) -> bool:
    """Whether it shows no schedule, but counts steps in a way that `at` does not know."""
    others = [node for node in _states(state) if not isinstance(node, State)]
    core = ("optax._src", "optax.transforms", "optax.contrib._reduce_on_plateau")
    unknown = (node for node in others if not type(node).__module__.startswith(core))
    counting = any("count" in field or "step" in field for x in unknown for field in x._fields)
    return counting and not any(map(_has_schedule, others))


def at(state: Any, moment: Moment) -> Any:
    """The state at this moment. Adam's count stays, so its first step is a sign."""

    def moved(node: Any) -> Any:
        if not _is_state(node):
            return node
        name, values = type(node).__name__, {}
        if _has_schedule(node):
            values = {"count": moment.step}
        elif name == "ReduceLROnPlateauState":
            values = {"scale": 0.5 if moment.reduced else 1, "best_value": jnp.inf}
        elif name == "LookaheadState":
            # It never syncs here. A sync only averages weights that were within the bound.
            values = {"steps_since_sync": -1}
        if not isinstance(node, State):
            node = node._make(at(tuple(node), moment))
        return node._replace(**{k: jnp.full_like(getattr(node, k), x) for k, x in values.items()})

    return jax.tree.map(moved, state, is_leaf=_is_state)
