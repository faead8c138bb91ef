"""Reads the constraints' states, and measures the weights against them."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from optax_mup import _checks
from optax_mup._rules import norms, packing
from optax_mup._rules.flat import with_offsets
from optax_mup._rules.logits import ceilings, in_groups
from optax_mup._rules.states import GuardState, LedgerState, PerMatrixState, State, in_rms
from optax_mup._spec import DEFAULT_RADIUS, Layout, LayoutLike, ParamSpec, as_layout, specs_of
from optax_mup._tables import Rows, table
from optax_mup._trees import Arrays, flatten


class Diagnostics(NamedTuple):
    """What a constraint knows of one parameter, with one number for each slice and piece."""

    # The absolute bound in force, which is infinite if there is none.
    bound: Array
    # The solver's own estimate, after the last step. It is of the weights before that step for pre
    # decay, and wherever those were above their bound.
    norm: Array
    # The top singular vectors of a hidden matrix: `uᵀWv = σ₁`, with W as (in, out).
    u: Array | None = None
    v: Array | None = None
    # SSO's multiplier λ, for the momentum at Frobenius norm 1, and what is left of `h`.
    multiplier: Array | None = None
    residual: Array | None = None


def _rows(state: State) -> dict[str, dict[str, Array]]:
    if isinstance(state, LedgerState):
        return packing.unpack(state, Diagnostics._fields)
    stored = {name: flatten(getattr(state, name)).arrays for name in state._fields[1:]}
    return {path: {name: own[path] for name, own in stored.items()} for path in stored["bound"]}


def _states(opt_state: Any) -> list[Any]:
    if hasattr(opt_state, "opt_state"):  # An `nnx.Optimizer` or a `TrainState`.
        opt_state = opt_state.opt_state
    return jax.tree.leaves(opt_state, lambda x: isinstance(x, State | PerMatrixState | GuardState))


def _skipped(opt_state: Any) -> Array | None:
    """The most of any recipe in it, since `optax.partition` may hold several."""
    counts = jax.tree.leaves([x for x in _states(opt_state) if isinstance(x, GuardState)])
    return jnp.max(jnp.stack(counts)) if counts else None


def _constraints(opt_state: Any) -> Iterator[tuple[type[State], str, Diagnostics]]:
    """Every constraint's entry for every parameter, in the order of the chain."""
    for state in _states(opt_state):
        if isinstance(state, State):
            for path, row in _rows(state).items():
                bound = jnp.where(row["bound"] == 0, jnp.inf, row["bound"])
                if "u" in row and row["u"].ndim == 0:
                    row = {"norm": row["norm"]}
                yield type(state), path, Diagnostics(**row | {"bound": bound})


def diagnostics(opt_state: Any) -> dict[str, Diagnostics]:
    """The `bound`, `norm`, `u`, `v`, `multiplier` and `residual` of each constrained parameter.

    It costs nothing and works under `jit`. It looks through any wrappers, and reports the last
    constraint of a chain. `norm` is the solver's own estimate; `norm_report` measures afresh. If
    the weights that the last `update` was given broke their bound, it is their norm.
    """
    return {path: entry for _, path, entry in _constraints(opt_state)}


def scalar_diagnostics(opt_state: Any) -> dict[str, Array]:
    """The `diagnostics` as a flat dict of float32 scalars, for any logger. It works under `jit`.

    `ratio/PATH` is each constrained parameter's norm over its bound, and `worst_ratio` the largest
    of those. On a sphere there are also `multiplier/PATH` and `residual/PATH`, as magnitudes. Each
    is the largest over a parameter's slices and pieces. The recipe adds `skipped_steps`, the number
    of gradients so far that were not finite. With no constraint the dict is empty.

    The norms are the solvers' own estimates, so they cost nothing. `norm_report` measures afresh.

    Example:
      >>> import jax, optax_mup as mup
      >>> state = mup.sso(0.05).init({"w": 2 * jax.numpy.eye(8)})
      >>> scalars = jax.jit(mup.scalar_diagnostics)(state)
      >>> {name: round(float(x), 2) for name, x in scalars.items()}
      {'multiplier/w': 0.0, 'ratio/w': 1.0, 'residual/w': 0.0, 'worst_ratio': 1.0}
    """
    scalars = {}
    for path, entry in diagnostics(opt_state).items():
        own = {"multiplier": entry.multiplier, "residual": entry.residual}
        for name, x in {"ratio": entry.norm / entry.bound, **own}.items():
            if x is not None:
                scalars[f"{name}/{path}"] = jnp.max(jnp.abs(x), initial=0).astype(jnp.float32)
    if (skipped := _skipped(opt_state)) is not None:
        scalars["skipped_steps"] = skipped.astype(jnp.float32)
    ratios = [x for name, x in scalars.items() if name.startswith("ratio/")]
    return scalars | ({"worst_ratio": jnp.max(jnp.stack(ratios))} if ratios else {})


class Row(NamedTuple):
    """One parameter's freshly measured norm, with one number for each slice and piece."""

    role: str
    # "spectral", which is the role's own norm, or "rms".
    measured_in: str
    norm: np.ndarray
    unit: np.ndarray
    bound: np.ndarray
    diagnostics: Diagnostics | None

    @property
    def ratio(self) -> float:
        """The largest norm over its bound."""
        return float(np.max(self.norm / self.bound))


class NormReport(Rows[Row]):
    """`Row`s by path. It prints as a table."""

    def __init__(
        self,
        rows: dict[str, Row],
        logits: dict[str, np.ndarray],
        unproved: dict[str, str],
        skipped_steps: int,
    ) -> None:
        super().__init__(rows)
        self.logits, self.unproved, self.skipped_steps = logits, unproved, skipped_steps

    @property
    def worst(self) -> float:
        """The largest ratio of any parameter, which is NaN if any is."""
        return float(np.max([row.ratio for row in self.values()], initial=0))

    def __repr__(self) -> str:
        header = ("parameter", "role", "norm", "bound", "ratio", "estimate", "multiplier", "|h|")
        lines = [[path, *_cells(row)] for path, row in self.items()]
        text = f"{table(header, lines)}\nworst ratio {self.worst:.4f}; norms and bounds in units"
        if self.logits:
            each = [
                [path, _by_layer(x, self.unproved.get(path))] for path, x in self.logits.items()
            ]
            text += f"\n\n{table(('attention of', 'ceiling on its logits, by layer'), each)}"
        skipped = f"\nsteps skipped for a gradient that was not finite: {self.skipped_steps}"
        return text + skipped if self.skipped_steps else text


def _by_layer(logits: np.ndarray, unproved: str | None) -> str:
    if unproved:
        return f"none can be proved: {unproved}"
    return " ".join(f"{x:.4g}" for x in logits.max(-1).ravel())


def _attention(arrays: Arrays, layout: Layout) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """By the path of its query, each attention's ceilings, and why some have none."""
    if layout.attention is None:
        # Names only hint at attention, so one row stands for all of it.
        named = [path for path in arrays if re.search("(?i)query|q_proj|qkv|attention|attn", path)]
        unproved = dict.fromkeys(named[:1], "the layout is not from the forward pass")
        return dict.fromkeys(unproved, np.array([np.inf])), unproved
    every = [heads for heads in layout.attention if all(x.path in arrays for x in heads.windows)]
    logits = {heads.name: np.zeros(1) for heads in every}
    for group in in_groups([heads for heads in every if heads.sides]):
        for heads, found in zip(group, jax.device_get(ceilings(group, arrays)), strict=True):
            found, known = found if len(found) > 1 else found[0], logits[heads.name]
            # Weights that are used twice have the higher of two ceilings.
            logits[heads.name] = np.maximum(
                found, known if known.shape == found.shape else known.max()
            )
    unproved = {heads.name: heads.unproved for heads in every if heads.unproved}
    return logits | dict.fromkeys(unproved, np.array([np.inf])), unproved


def _cells(row: Row) -> list[str]:
    """Of the slice or piece that is furthest out, and the largest |h| of any."""
    worst = np.argmax(row.norm / row.bound)

    def cell(value: Any, unit: Any = 1) -> str:
        return "-" if value is None else f"{np.ravel(value / unit)[worst]:.4g}"

    solver = row.diagnostics or Diagnostics(None, None)  # pyright: ignore[reportArgumentType]
    return [
        row.role + (" (rms)" if row.measured_in == "rms" else ""),
        cell(row.norm, row.unit),
        cell(row.bound, row.unit),
        f"{row.ratio:.4f}",
        cell(solver.norm, row.unit),
        cell(solver.multiplier),
        "-" if solver.residual is None else f"{np.max(np.abs(solver.residual)):.1e}",
    ]


def norm_report(
    params: Any,
    opt_state: Any = None,
    *,
    radius: ArrayLike | None = None,
    layout: LayoutLike = None,
) -> NormReport:
    """Measures every trained parameter afresh, and sets it against its bound.

    The result prints as a table, has the largest ratio as `worst`, and maps each path to a row with
    `role`, `norm`, `unit`, `bound`, `ratio` and `diagnostics`. It also has the recipe's
    `skipped_steps`. Call it outside `jit`.

    Its `logits` map the path of each attention's query to the largest logit that any input could
    give, by head, and first by layer if that is scanned. Where no ceiling can be proved, that is
    infinite and `unproved` has the reason.

    Args:
      params: the parameters, or an NNX module.
      opt_state: the optimizer's state, or an `nnx.Optimizer`. It gives the bounds in force.
      radius: what to compare with where `opt_state` has no bound. None is the default radius if
        there is no constraint at all, and otherwise no bound.
      layout: the optimizer's layout.
    """
    if radius is not None:
        _checks.positive("radius", radius)
    flat = flatten(params)
    specs = [spec for spec in specs_of(flat, as_layout(layout)) if spec.trained]
    entries = {path: (kind, entry) for kind, path, entry in _constraints(opt_state)}
    if radius is None:
        radius = math.inf if entries else DEFAULT_RADIUS

    def rms(spec: ParamSpec) -> bool:
        return spec.path in entries and in_rms(entries[spec.path][0], spec)

    measured, rows = norms.measure(with_offsets(flat.arrays, specs), specs, rms), {}
    for spec in specs:
        norm, unit = np.asarray(measured[spec.path]["norm"]), norms.unit(spec, rms(spec))
        entry = jax.device_get(entries[spec.path][1]) if spec.path in entries else None
        if entry is not None and entry.bound.shape != norm.shape:
            raise ValueError(
                f"The optimizer state cuts {spec.path!r} into other pieces than this layout does. "
                "Pass the optimizer's own `layout`."
            )
        own = spec.radius if isinstance(spec.radius, float) else radius
        fallback = np.broadcast_to((own if spec.constrained else math.inf) * unit, norm.shape)
        bound = fallback if entry is None else np.asarray(entry.bound)
        rows[spec.path] = Row(
            spec.role, "rms" if rms(spec) else "spectral", norm, unit, bound, entry
        )
    return NormReport(
        rows, *_attention(flat.arrays, as_layout(layout)), int(_skipped(opt_state) or 0)
    )
