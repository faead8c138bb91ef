"""The one call: reads a model, checks the reading, sets its weights and builds its optimizer."""

from collections.abc import Callable
from typing import Any

from jax import Array

from optax_mup._recipe import recipe
from optax_mup._rules.flat import Transformation
from optax_mup._spec import Layout, infer_layout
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
    layout = infer_layout(loss, params, *batch, rules=rules, scales=not pretrained)
    if pretrained:
        return params, *fine_tuning(steps, params, layout, **options)
    params = initialize(key, params, radius=1.0, layout=layout)
    return params, recipe(steps, layout=layout, **options), layout
