"""The optimizer that `prepare` builds for pretrained weights."""

from typing import Any

from optax_mup._optimizers import fine_tune
from optax_mup._rules.flat import Transformation
from optax_mup._spec import Layout


def fine_tuning(
    steps: int, params: Any, layout: Layout, learning_rate: Any = None, **options: Any
) -> tuple[Transformation, Layout]:
    rate = 0.001 if learning_rate is None else learning_rate
    return fine_tune(rate, layout=layout, **options), layout
