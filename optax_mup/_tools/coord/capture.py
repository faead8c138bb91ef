"""Names the output of every Flax layer in a trace, with no change to the model.

Flax is looked up among the loaded modules: a model that uses it has already imported it.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from optax_mup._tools.built import is_floating
from optax_mup._trees import nnx_of

# Begins the name that a layer's output has in the jaxpr.
LABEL = "coord_check:"
_ROOT = "output"
_NAME = "coord_check_name"


def _named(name: str, output: Any) -> Any:
    """`output`, with a name on its first floating-point array."""
    leaves, tree = jax.tree.flatten(output)
    for i, x in enumerate(leaves):
        if is_floating(x) and x.size:
            leaves[i] = checkpoint_name(x, LABEL + name)
            return tree.unflatten(leaves)
    return output


def _intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    output = method(*args, **kwargs)
    is_call = context.method_name == "__call__"
    return _named("/".join(context.module.path) or _ROOT, output) if is_call else output


@contextlib.contextmanager
def naming() -> Iterator[None]:
    """Without `jit`, no earlier trace is reused, and a scan is written out step by step."""
    linen = sys.modules.get("flax.linen")
    with (
        jax.disable_jit(),
        linen.intercept_methods(_intercept) if linen else contextlib.nullcontext(),
    ):
        yield


@functools.cache
def _naming_class(kind: Any) -> type:
    def call(module: Any, *args: Any, **kwargs: Any) -> Any:
        return _named(getattr(module, _NAME), kind.__call__(module, *args, **kwargs))

    return type(kind)(kind.__name__, (kind,), {"__call__": call})


def wired(model: Any) -> Any:
    """A copy of an NNX module that names its layers' outputs. Any other model is left as it is.

    NNX has no interceptors, and its transforms rebuild modules from their classes and attributes.
    So each module's name goes into an attribute, and the hook into a subclass.
    """
    if not (nnx := nnx_of(model)):
        return model
    model = nnx.clone(model)
    for path, module in list(nnx.iter_graph(model)):
        if isinstance(module, nnx.Module) and callable(module):
            setattr(module, _NAME, "/".join(map(str, path)) or _ROOT)
            object.__setattr__(module, "__class__", _naming_class(type(module)))
    return model
