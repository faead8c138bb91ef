"""The options that post clip and pre decay share: how to lower the top of a spectrum."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from optax_mup import _checks
from optax_mup._engine import SOLVER_PADDING, Fields, MatrixRule
from optax_mup._linalg import shrink
from optax_mup._linalg.functions import checked_k
from optax_mup._linalg.msign import DEFAULT_STEPS
from optax_mup._linalg.top import Estimator, Top
from optax_mup._rules import norms
from optax_mup._rules.states import RmsState, SpectralState, State
from optax_mup._spec import ParamSpec

Method = shrink.Method | Literal["rms"]
_METHODS = (*get_args(shrink.Method), "rms")


class Shrinking(NamedTuple):
    method: Any = "matmul"
    # None unless the method is a top-k form.
    k: int | None = None
    estimator: Estimator = "krylov"
    ns_steps: int = DEFAULT_STEPS
    ns_dtype: np.dtype | None = None

    @property
    def rms(self) -> bool:
        return self.method == "rms"

    @property
    def state_type(self) -> type[State]:
        return RmsState if self.rms else SpectralState

    def rule(
        self,
        matrix: Callable[..., Fields],
        blocks: Callable[..., Fields],
        rms: Callable[..., Fields],
    ) -> Callable[[ParamSpec], MatrixRule]:
        """Chooses among a constraint's three functions, by the method and a leaf's role."""
        if self.rms:
            return lambda _: MatrixRule(rms, entrywise=True)
        hidden = MatrixRule(matrix, (self,))
        if self.method == "matmul":
            hidden = hidden._replace(either_way=True, padding=SOLVER_PADDING)
        return lambda spec: hidden if spec.hidden else MatrixRule(blocks)

    def warm(self, v: Array) -> Array:
        """The stored vectors, without the padding of a matrix that has fewer than `k`."""
        return v if self.k is None else v[:, : len(v)]

    def found(self, top: Top) -> Fields:
        """The singular triplets as fields of the state."""
        if self.k is None:
            return {"norm": top.sigma, "u": top.u, "v": top.v}
        return {
            "norm": top.sigma[0],
            "u": norms.pad_columns(top.u, self.k),
            "v": norms.pad_columns(top.v, self.k),
        }


def checked(
    method: Method,
    k: int | None,
    estimator: Estimator,
    ns_steps: int | None,
    ns_dtype: DTypeLike | None,
) -> Shrinking:
    _checks.choice("method", method, _METHODS)
    _checks.choice("estimator", estimator, get_args(Estimator))
    steps = _checks.count("ns_steps", ns_steps, DEFAULT_STEPS)
    return Shrinking(method, checked_k(method, k), estimator, steps, _checks.ns_dtype(ns_dtype))
