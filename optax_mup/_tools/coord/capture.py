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
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from optax_mup._trees import nnx_of

Activations = dict[str, np.ndarray]
_ROOT = "output"
_NAME = "coord_check_name"


def is_floating(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and jnp.issubdtype(x.dtype, jnp.floating)


@functools.cache
def _tap() -> Primitive:
    """An identity that hands its value to `keep`. It is registered with JAX when first needed.

    No value can be returned from inside `vmap` or `remat`, and a callback is an effect, which
    linen's `scan` refuses.
    """
    tap = Primitive("coord_check_tap")
    tap.def_impl(lambda x, keep: keep(x))
    tap.def_abstract_eval(lambda x, keep: x)
    batching.defvectorized(tap)
    ad.deflinear2(tap, lambda cotangent, _, keep: [cotangent])
    mlir.register_lowering(tap, lambda _, x, keep: [x])
    return tap


class Recorder:
    def __init__(self) -> None:
        self._listening = False
        self._seen: list[tuple[str, np.ndarray]] = []
        # The head size of each attention that has Flax's own scale.
        self.stock_heads: dict[str, int] = {}

    def note(self, name: str, output: Any) -> Any:
        """`output`, with its first floating-point array set to be recorded."""
        leaves, tree = jax.tree.flatten(output if self._listening else None)
        for i, x in enumerate(leaves):
            if is_floating(x) and x.size:
                leaves[i] = _tap().bind(x, keep=functools.partial(self._keep, name))
                return tree.unflatten(leaves)
        return output

    def _keep(self, name: str, x: Any) -> Any:
        self._seen.append((name, np.array(x, np.float32)))
        return x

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
        if context.method_name != "__call__":
            return output
        module, stock = context.module, sys.modules["flax.linen"].dot_product_attention
        if module.name == "query" and getattr(module.parent, "attention_fn", None) is stock:
            self.stock_heads["/".join(module.path[:-1]) or _ROOT] = output.shape[-1]
        return self.note("/".join(module.path) or _ROOT, output)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Runs op by op, since a compiled program would record nothing."""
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
            return self.note(getattr(module, _NAME), kind.__call__(module, *args, **kwargs))

        return type(kind)(kind.__name__, (kind,), {"__call__": call})

    def wired(self, model: Any) -> Any:
        """A copy of an NNX module that reports to this recorder.

        NNX has no interceptors, and its transforms rebuild modules from their classes and
        attributes. So each module's name goes into an attribute, and the hook into a subclass.
        """
        nnx, recording = nnx_of(model), functools.cache(self._recording)
        model = nnx.clone(model)
        for path, module in list(nnx.iter_graph(model)):
            name = "/".join(map(str, path)) or _ROOT
            attends = isinstance(module, nnx.MultiHeadAttention)
            if attends and module.attention_fn is nnx.dot_product_attention:
                self.stock_heads[name] = module.head_dim
            if isinstance(module, nnx.Module) and callable(module):
                setattr(module, _NAME, name)
                object.__setattr__(module, "__class__", recording(type(module)))
        return model
