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
    """The state of post clip, pre decay and `renormalize`, in each role's own norm."""

    count: Array  # pyright: ignore[reportIncompatibleMethodOverride]
    bound: Any
    norm: Any
    u: Any
    v: Any


class SphereState(NamedTuple):
    """The sphere's state. `multiplier` and `residual` are the λ and `h` of `_linalg/tangent.py`."""

    count: Array  # pyright: ignore[reportIncompatibleMethodOverride]
    bound: Any
    norm: Any
    u: Any
    v: Any
    multiplier: Any
    residual: Any


class RmsState(NamedTuple):
    """The state of post clip and pre decay in the RMS norm."""

    count: Array  # pyright: ignore[reportIncompatibleMethodOverride]
    bound: Any
    norm: Any


class HiddenRmsState(RmsState):
    """The state of `renormalize` in the RMS norm, in which it measures only hidden matrices."""

    __slots__ = ()


class PerMatrixState(NamedTuple):
    """The state of `per_matrix`: the params' tree, with the inner state in place of each matrix.

    Those states' arrays begin with the leaf's stack axes, and then any axis of pieces. Pieces of
    several sizes have a tuple of such states, one for each run of equal neighbours.
    """

    inner_states: Any


class WhiteningState(NamedTuple):
    """The state of `scale_by_whitened_msign`. A whitener has its parameter's axes and Flax box."""

    count: Array  # pyright: ignore[reportIncompatibleMethodOverride]
    whitener: Any


class _AsJson(NamedTuple):
    as_json: dict[str, Any]


class Shapes(_AsJson, optax.MaskedNode):  # pyright: ignore[reportGeneralTypeIssues]
    """The shapes of one parameter's parts of a `LedgerState`, as JSON in the only key of a dict.

    Every checkpoint format can hold a key, and `jit` takes it to be static. The class is also a
    `MaskedNode`, so that code which maps over a state skips it.
    """

    __slots__ = ()


class LedgerState(NamedTuple):
    """The state of the recipe's clip. Each array is for all parameters, as `packing.py` lays out.

    `ceiling` is an upper bound on a hidden matrix's norm, valid while its hash is `fingerprint`.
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
    """The recipe's count of the gradients that were not finite."""

    skipped: Array


class RelativeState(NamedTuple):
    """The factor by which `fine_tune` multiplies each step: the first norm in units, or a floor."""

    size: Any


# The state of any constraint.
State = SpectralState | SphereState | RmsState | LedgerState


def in_rms(state_type: type[State], spec: ParamSpec) -> bool:
    return state_type is RmsState or (state_type is HiddenRmsState and spec.hidden)


def no_entry(name: str, path: str) -> ValueError:
    return ValueError(
        f"The state of `{name}` has no entry that fits {path!r}. Call `init` on the same "
        "parameters, with the same layout."
    )
