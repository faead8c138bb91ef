"""The one call: reads a model, checks the reading, sets its weights and builds its optimizer."""

from collections.abc import Callable
from typing import Any

from jax import Array

from optax_mup._recipe import recipe
from optax_mup._rules.flat import Transformation
from optax_mup._spec import Layout
from optax_mup._spec.trace.forward import Forward
from optax_mup._spec.trace.infer import read_layout
from optax_mup._tools.initialize import initialize
from optax_mup._tools.pretrained import fine_tuning


def prepare(
    key: Array,
    loss: Callable[..., Any],
    params: Any,
    *batch: Any,
    steps: int,
    rules: Any = None,
    pretrained: bool = False,
    **options: Any,
) -> tuple[Any, Transformation, Layout]:
    """Puts a model in muP, and returns its first weights, its optimizer and its layout."""
    layout = read_layout(Forward(loss, params, batch), params, rules, not pretrained, resize=True)
    if pretrained:
        return params, *fine_tuning(steps, params, layout, **options)
    params = initialize(key, params, radius=1.0, layout=layout)
    return params, recipe(steps, layout=layout, **options), layout
