"""Records the output of every Flax layer that a function calls, with no change to the model.

Flax is looked up among the loaded modules: a model that uses it has already imported it.
"""

import collections
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Activations = dict[str, np.ndarray]
_ROOT = "output"
_NAME = "coord_check_name"


def is_floating(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and jnp.issubdtype(x.dtype, jnp.floating)


def nnx_of(model: Any) -> Any:
    """`flax.nnx`, if this is one of its modules."""
    nnx = sys.modules.get("flax.nnx")
    return nnx if nnx and isinstance(model, nnx.Module) else None


class Recorder:
    """Outputs leave by callback, since no value can be returned from inside `vmap` or `remat`."""

    def __init__(self) -> None:
        self._listening = False
        self._seen: list[tuple[str, np.ndarray]] = []

    def note(self, name: str, output: Any) -> None:
        """Records the first floating-point array in `output`."""
        x = next(filter(is_floating, jax.tree.leaves(output)), None)
        if self._listening and x is not None and x.size:
            jax.debug.callback(functools.partial(self._keep, name), x)

    def _keep(self, name: str, x: Any) -> None:
        self._seen.append((name, np.array(x, np.float32)))

    def take(self) -> Activations:
        """What was computed since the last time, in order. Repeated calls are numbered."""
        seen, self._seen = self._seen, []
        calls, before = collections.Counter(name for name, _ in seen), collections.Counter()
        named = {}
        for name, x in seen:
            named[f"{name}[{before[name]}]" if calls[name] > 1 else name] = x
            before[name] += 1
        return named

    def _intercept(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        output = method(*args, **kwargs)
        if context.method_name == "__call__":
            self.note("/".join(context.module.path) or _ROOT, output)
        return output

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Runs op by op, so that the callbacks come in order and from this thread.

        In a compiled program they can deadlock on a CPU with few cores. And a user's own `jit`
        might hold a trace that was made without them.
        """
        linen = sys.modules.get("flax.linen")
        self._listening = True
        try:
            with (
                jax.disable_jit(),
                linen.intercept_methods(self._intercept) if linen else contextlib.nullcontext(),
            ):
                yield
        finally:
            self._listening = False

    def _recording(self, kind: Any) -> type:
        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            output = kind.__call__(module, *args, **kwargs)
            self.note(getattr(module, _NAME), output)
            return output

        return type(kind)(kind.__name__, (kind,), {"__call__": call})

    def wired(self, model: Any) -> Any:
        """A copy of an NNX module that reports to this recorder.

        NNX has no interceptors, and its transforms rebuild modules from their classes and
        attributes. So each module's name goes into an attribute, and the hook into a subclass.
        """
        nnx, recording = nnx_of(model), functools.cache(self._recording)
        model = nnx.clone(model)
        for path, module in list(nnx.iter_graph(model)):
            if isinstance(module, nnx.Module) and callable(module):
                setattr(module, _NAME, "/".join(map(str, path)) or _ROOT)
                object.__setattr__(module, "__class__", recording(type(module)))
        return model
