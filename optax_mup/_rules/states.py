"""The rules' optimizer states. Checkpoints hold these fields, so a change needs `_migrate`.

Fields other than `count` mirror the parameters, with `optax.MaskedNode` for those left alone.
`bound` and `norm` are absolute, with one number for each stacked slice and piece; a `bound` of 0
means that none is in force. `u` and `v` are the in-side and out-side singular vectors of hidden
matrices, and a scalar 0 for other roles.
"""

from typing import Any, NamedTuple

import optax
from jax import Array

from optax_mup._spec import ParamSpec


class SpectralState(NamedTuple):
    """Of the clip, the decay and renormalising, in each role's own norm."""

    count: Array  # pyright: ignore[reportIncompatibleMethodOverride]
    bound: Any
    norm: Any
    u: Any
    v: Any


class SphereState(NamedTuple):
    """Of the sphere. `multiplier` is λ for the momentum at Frobenius norm 1; `residual` is h."""

    count: Array  # pyright: ignore[reportIncompatibleMethodOverride]
    bound: Any
    norm: Any
    u: Any
    v: Any
    multiplier: Any
    residual: Any


class RmsState(NamedTuple):
    """Of the clip and the decay in the RMS norm."""

    count: Array  # pyright: ignore[reportIncompatibleMethodOverride]
    bound: Any
    norm: Any


class HiddenRmsState(RmsState):
    """Of renormalising in the RMS norm, which leaves the other roles in their own."""

    __slots__ = ()


class PerMatrixState(NamedTuple):
    """Of `per_matrix`. It mirrors the parameters, with the inner state in place of each matrix.

    Those states' arrays begin with the leaf's stack axes, and then any axis of pieces. Pieces of
    several sizes have a tuple of such states, one for each run of equal neighbours.
    """

    inner_states: Any


class WhiteningState(NamedTuple):
    """Of `scale_by_whitened_msign`. Each whitener has its parameter's axes, and its Flax box."""

    count: Array  # pyright: ignore[reportIncompatibleMethodOverride]
    whitener: Any


class _AsJson(NamedTuple):
    as_json: dict[str, Any]


class Shapes(_AsJson, optax.MaskedNode):  # pyright: ignore[reportGeneralTypeIssues]
    """Those of one parameter's arrays in a `LedgerState`, as the only key of a dict.

    It holds no array, so whoever maps over a state can pass it by as any other `MaskedNode`.
    """

    __slots__ = ()


class LedgerState(NamedTuple):
    """Of the recipe's clip. No hidden matrix with this `fingerprint` is above its `ceiling`.

    Each array holds its quantity for all parameters. Only `shapes` mirrors them.
    """

    count: Array  # pyright: ignore[reportIncompatibleMethodOverride]
    bound: Array
    norm: Array
    u: Array
    v: Array
    ceiling: Array
    fingerprint: Array
    shapes: Any


class GuardState(NamedTuple):
    """Of the recipe. It counts the gradients that were not finite."""

    skipped: Array


class RelativeState(NamedTuple):
    """Of `fine_tune`. `size` is what multiplies each step: the first norm in units, or a floor."""

    size: Any


State = SpectralState | SphereState | RmsState | LedgerState


def in_rms(state_type: type[State], spec: ParamSpec) -> bool:
    return state_type is RmsState or (state_type is HiddenRmsState and spec.hidden)
