"""Traces a forward pass, and turns what it shows into a layout."""

import statistics
import warnings
from collections.abc import Callable
from typing import Any

import jax

from optax_mup._spec.amend import rules_by_path
from optax_mup._spec.layout import Layout, from_table, rules_for
from optax_mup._spec.names.read import Outline, outline, read_names
from optax_mup._spec.patterns import Patterns, read_patterns
from optax_mup._spec.reading import Table
from optax_mup._spec.resolve import specs_of
from optax_mup._spec.rules import NO_RULE
from optax_mup._spec.trace.doubts import doubts
from optax_mup._spec.trace.factors import Factors
from optax_mup._spec.trace.forward import Forward
from optax_mup._spec.trace.heads import find_heads
from optax_mup._spec.trace.roles import Roles
from optax_mup._spec.trace.scales import DataScales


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


def infer_layout(
    forward: Callable[..., Any], params: Any, *args: Any, rules: Any = None, scales: bool = True
) -> Layout:
    """Reads every parameter's role from `forward(params, *args)`, and puts the model in muP.

    It traces the function once, and needs only shapes and no names. If it has the values of the
    parameters and of a batch, and there is one process, it also fits the first and last layers to
    the data's scale. Give the result to `initialize` and to the optimizer, and `describe` shows
    what was read. It fits this tree at this size alone. `prepare` does all of that, and checks it.

    Args:
      forward: returns the model's outputs or its loss. Bind any keyword arguments to it with
        `functools.partial`.
      params: a tree of arrays or of their shapes, or an NNX or Equinox module.
      args: the other arguments of `forward`, such as a batch. Only arrays among them are traced.
        The recipe's default rate follows the size of this batch.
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
    traced = Forward(forward, params, args)
    if jax.process_count() > 1:
        # Measuring would need every process, and this may be called in just one.
        traced.weights, traced.values = {}, None
    return read_layout(traced, params, rules, scales, prepared=False)


def _batch_tokens(roles: Roles, given: int | None) -> int:
    """The positions at which a typical hidden matrix is applied, or the more that are `given`."""
    uses = (use for node in roles.structure.products for use in roles.uses.by_node(node, "product"))
    hidden = [x for x in uses if x.path in roles.found and roles.found[x.path].role == "hidden"]
    each = [x.node.size // max(roles.found[x.path].fan_out, 1) for x in hidden]
    seen = max(statistics.median_low(each or [1]), 1)
    if given is not None and given < seen:
        raise ValueError(
            f"`batch_tokens` is {given}, but this batch alone has {seen} tokens, patches or rows. "
            f"If an update averages n such batches, pass `n * {seen}`."
        )
    return given or seen


def read_layout(
    traced: Forward,
    params: Any,
    rules: Any,
    scales: bool,
    prepared: bool,
    tokens: int | None = None,
) -> Layout:
    """`prepared` says that the batch is real, and that the first layers may be fitted to it.

    `tokens` is the size of a whole update's batch, if that is larger.
    """
    if isinstance(rules, Layout):
        raise TypeError("`rules` must be a dict of rules. Pass this layout's `rules` attribute.")
    flat, graph = traced.flat, traced.graph
    if not any(node.live for node in graph.params.values()):
        raise ValueError(
            "No floating-point output of the function depends on `params`. It must compute the "
            "model's outputs or its loss from its first argument, and return them as arrays or a "
            "pytree of arrays."
        )
    roles, rules = Roles(graph), rules_for(rules, flat)
    patterns = read_patterns(rules)
    table = _table(outline(flat, params), roles, patterns)
    ruled = rules_by_path(table, patterns)
    factors = Factors(roles, {p: x.scale for p, x in ruled.items() if x.scale}) if scales else None
    found = {p: x._replace(factors=factors.of(p)) if factors else x for p, x in roles.found.items()}
    data = DataScales(traced, roles, found)
    if scales:
        data.fit_inputs(resize=prepared)
        table |= found
    # Pretrained first layers already suit their inputs, but a new head may not suit its targets.
    if scales or prepared:
        data.fit_targets()
    table |= data.readings
    layout = from_table(rules, table, {}, "mup", find_heads(roles), _batch_tokens(roles, tokens))
    # A parameter that cannot be read is refused here, and not at the first step.
    specs_of(flat, layout)
    if notes := doubts(roles, factors, ruled):
        warnings.warn(" ".join(notes), stacklevel=3)
    return layout
