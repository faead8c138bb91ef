"""Traces a forward pass, and turns what it shows into a layout."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from optax_mup._spec.amend import rules_by_path
from optax_mup._spec.layout import Layout, from_table, rules_for
from optax_mup._spec.names.read import Outline, outline, read_names
from optax_mup._spec.patterns import Patterns, read_patterns
from optax_mup._spec.reading import Table
from optax_mup._spec.resolve import specs_of
from optax_mup._spec.rules import NO_RULE, Rule
from optax_mup._spec.trace import ops
from optax_mup._spec.trace.factors import Factors
from optax_mup._spec.trace.graph import Graph
from optax_mup._spec.trace.roles import Roles
from optax_mup._tables import some
from optax_mup._trees import Flat, flatten, nnx_of


def _is_array(x: Any) -> bool:
    if isinstance(x, np.ndarray) and x.dtype.kind in "OSUM":
        # A column of texts or dates in a batch.
        return False
    return hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, np.generic | type)


def _abstract(x: Any) -> Any:
    """A Keras variable is no array to JAX, but has the shape and dtype of one."""
    known = isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    return x if known else jax.ShapeDtypeStruct(tuple(x.shape), x.dtype)


def _graph(forward: Callable[..., Any], params: Any, flat: Flat, args: Sequence[Any]) -> Graph:
    nnx = nnx_of(params)
    definition, _, rest = nnx.split(params, nnx.Param, ...) if nnx else (None, None, None)
    # Anything but an array, such as a flag for training, reaches `forward` as it is.
    leaves, structure = jax.tree.flatten((rest, args))

    def traced(weights: list[Any], arrays: list[Any]) -> list[Any]:
        given = iter(arrays)
        rest, args = structure.unflatten(next(given) if _is_array(x) else x for x in leaves)
        model = flat.replace(dict(zip(flat.arrays, weights, strict=True)))
        outputs = forward(nnx.merge(definition, model, rest) if nnx else model, *args)
        return list(filter(_is_array, jax.tree.leaves(outputs)))

    groups = (flat.arrays.values(), filter(_is_array, leaves))
    return Graph(jax.make_jaxpr(traced)(*(list(map(_abstract, x)) for x in groups)), [*flat.arrays])


def _table(model: Outline, roles: Roles, patterns: Patterns) -> Table:
    """The table of a traced model. Names stand in for what a kernel hides, or a rule settles."""
    table: Table = {**roles.found, **dict.fromkeys(model.masked)}
    if not roles.unclear:
        return table
    table = read_names(model._replace(known=(*model.known, *roles.found.items())), patterns, {})
    rules = rules_by_path(table, patterns)
    for path, guess in roles.unclear.items():
        named = table[path]
        by_name = path in roles.opaque and named and named.doubt != "unknown_axes"
        if not (by_name or rules.get(path, NO_RULE).settles):
            table[path] = guess
    return table


def _doubts(roles: Roles, factors: Factors | None, rules: Mapping[str, Rule]) -> list[str]:
    def unsettled(paths: list[str]) -> list[str]:
        return [repr(path) for path in paths if not rules.get(path, NO_RULE).settles]

    unused, opaque = unsettled(roles.unused), unsettled(roles.opaque)
    kernels = {x.op for x in roles.structure.nodes if ops.is_kernel(x) and len(ops.learned(x)) > 2}
    missed = list(dict.fromkeys(factors.missed if factors else ()))
    plain = "Trace the model with plain JAX in its place: the layout fits both."
    notes = {
        f"The outputs do not depend on {some(unused)}, which will not be trained. Return all "
        "that the loss uses, or confirm it with `mup.Rule(frozen=True)`.": unused,
        f"A kernel hides the use of {some(opaque)}, so names decide. {plain}": opaque,
        f"If `{min(kernels, default='')}` computes attention, its logits get no muP factor, since "
        f"the kernel cannot be read. {plain}": factors and kernels,
        f"No parameter was found to hold a muP factor, as after a norm with no gain. So the "
        f"model itself must {', and '.join(missed)}.": missed,
    }
    return [note for note, holds in notes.items() if holds]


def infer_layout(
    forward: Callable[..., Any], params: Any, *args: Any, rules: Any = None, scales: bool = True
) -> Layout:
    """Reads every parameter's role from `forward(params, *args)`, and puts the model in muP.

    It traces the function once, and needs only shapes and no names. Give the result to `initialize`
    and to the optimizer, and `describe` shows what was read. It fits this tree at this size alone.

    Args:
      forward: returns the model's outputs or its loss. Bind any keyword arguments to it with
        `functools.partial`.
      params: a tree of arrays or of their shapes, or an NNX or Equinox module.
      args: the other arguments of `forward`, such as a batch. Only arrays among them are traced.
      rules: as for `Layout`. They override what is read.
      scales: whether the parameters' scales take on the model's muP factors: constants such as the
        embedding's multiplier, the attention scale, tied logits and depth. Pass False for
        pretrained weights, which need the roles alone.

    Raises:
      ValueError: names every parameter that cannot be read, with rules for them.

    Example:
      >>> import jax.numpy as jnp, optax_mup as mup
      >>> def forward(params, tokens):
      ...     table, matrix, readout = params
      ...     return jnp.tanh(4 * table[tokens] @ matrix.T) @ readout
      >>> params = [jnp.ones((100, 16)), jnp.ones((32, 16)), jnp.ones((32, 100))]
      >>> layout = mup.infer_layout(forward, params, jnp.arange(8))
      >>> [(x.role, x.in_axes, x.scale) for x in mup.resolve(params, layout=layout).values()]
      [('embedding', (0,), 0.25), ('hidden', (1,), 1.0), ('head', (0,), 8.0)]
    """
    if not callable(forward):
        raise TypeError(
            f"`forward` must be a function of the parameters and a batch, such as `model.apply`, "
            f"got {type(forward).__name__}. The order is `infer_layout(forward, params, batch)`."
        )
    if isinstance(rules, Layout):
        raise TypeError("`rules` must be a dict of rules. Pass this layout's `rules` attribute.")
    flat = flatten(params)
    graph = _graph(forward, params, flat, args)
    if not any(node.live for node in graph.params.values()):
        raise ValueError(
            "No floating-point output of `forward` depends on `params`. It must compute the "
            "model's outputs or its loss from its first argument, and return them as arrays or a "
            "pytree of arrays."
        )
    roles, rules = Roles(graph), rules_for(rules, flat)
    patterns = read_patterns(rules)
    table = _table(outline(flat, params), roles, patterns)
    ruled = rules_by_path(table, patterns)
    factors = Factors(roles, {p: x.scale for p, x in ruled.items() if x.scale}) if scales else None
    if factors:
        table |= {path: x._replace(factors=factors.of(path)) for path, x in roles.found.items()}
    layout = from_table(rules, table, {}, "mup")
    # A parameter that cannot be read is refused here, and not at the first step.
    specs_of(flat, layout)
    if doubts := _doubts(roles, factors, ruled):
        warnings.warn(" ".join(doubts), stacklevel=2)
    return layout
