"""Parameter trees of any framework as flat lists of named arrays."""

import functools
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_mup._checks import is_traced

Arrays = dict[str, Any]


@functools.lru_cache(maxsize=1024)
def _base_names(kind: type, package: str) -> frozenset[str]:
    return frozenset(c.__name__ for c in kind.__mro__ if c.__module__.partition(".")[0] == package)


def is_a(value: Any, package: str, *names: str) -> bool:
    """`isinstance` by name, so that no framework has to be imported."""
    return not _base_names(type(value), package).isdisjoint(names)


def nnx_of(model: Any) -> Any:
    """`flax.nnx` if this is one of its modules, and otherwise None."""
    nnx = sys.modules.get("flax.nnx")
    return nnx if nnx and isinstance(model, nnx.Module) else None


def is_function(value: Any) -> bool:
    """An Equinox module is callable too, but unlike a function it is not a leaf."""
    return callable(value) and jax.tree_util.all_leaves([value])


def is_readable(x: Any) -> bool:
    """False for a traced value, a mere shape, or an array on another process's devices."""
    if is_traced(x) or isinstance(x, jax.ShapeDtypeStruct):
        return False
    return not isinstance(x, jax.Array) or x.is_fully_addressable or x.is_fully_replicated


def _is_leaf(value: Any) -> bool:
    """A Flax box, such as `nnx.Param` or `nn.Partitioned`, counts as one leaf. So does a mask."""
    is_box = is_a(value, "flax", "Variable", "VariableState", "AxisMetadata")
    return is_box or isinstance(value, optax.MaskedNode)


def path_of(keys: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def prefixes(path: str) -> list[str]:
    """The paths that stand for this parameter in a prefix tree, such as an Optax mask."""
    parts = path.split("/")
    # The last is what mapping over a Flax box gives.
    return [*("/".join(parts[:i]) for i in range(len(parts) + 1)), f"{path}/value"]


def _array_in(node: Any, in_equinox: bool) -> Any:
    """The array that a leaf or box holds, or None."""
    contents = jax.tree.leaves(node)
    if not contents:
        return None
    value = contents[0]
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return value
    # An unfiltered Equinox module keeps settings and activation functions among its leaves.
    return None if in_equinox else jnp.asarray(value)


@dataclass(frozen=True)
class Flat:
    """A tree's arrays by path. Paths are the same with Flax's boxes as without."""

    tree: Any
    arrays: Arrays
    # Paths that `optax.masked` or `optax.partition` has hidden.
    masked: tuple[str, ...]
    has_equinox: bool

    def replace(self, arrays: Mapping[str, Any]) -> Any:
        """The tree, boxes included, with these arrays in place of its own."""

        def swap(keys: tuple[Any, ...], node: Any) -> Any:
            path = path_of(keys)
            return jax.tree.map(lambda _: arrays[path], node) if path in arrays else node

        return jax.tree.map_with_path(swap, self.tree, is_leaf=_is_leaf)

    def mirror(self, values: Mapping[str, Any], boxed: bool = False) -> Any:
        """The tree's structure holding `values`, and `MaskedNode` where there is none.

        A box's sharding metadata fits only the parameter's own axes, so it stays only if `boxed`.
        """

        def value(keys: tuple[Any, ...], node: Any) -> Any:
            if (path := path_of(keys)) not in values:
                return optax.MaskedNode()
            return jax.tree.map(lambda _: values[path], node) if boxed else values[path]

        return jax.tree.map_with_path(value, self.tree, is_leaf=_is_leaf)


def flatten(tree: Any) -> Flat:
    """The arrays of any parameter tree, or the `nnx.Param`s of an NNX module."""
    if nnx := nnx_of(tree):
        tree = nnx.state(tree, nnx.Param)
    outermost = jax.tree.leaves(tree, is_leaf=lambda node: is_a(node, "equinox", "Module"))
    in_equinox = any(is_a(node, "equinox", "Module") for node in outermost)
    arrays, masked = {}, []
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=_is_leaf):
        path = path_of(keys)
        if path in arrays:
            raise ValueError(f"Two parameters have the path {path!r}. Rename one of them.")
        if (array := _array_in(node, in_equinox)) is not None:
            arrays[path] = array
        elif jax.tree.leaves(node, is_leaf=lambda x: isinstance(x, optax.MaskedNode)):
            masked += [path] if _is_leaf(node) else []
    return Flat(tree, arrays, tuple(masked), in_equinox)


def replace_in_model(model: Any, flat: Flat, arrays: Mapping[str, Any]) -> Any:
    """`flat.replace`, but a new NNX module if `flat` was made from one."""
    if not (nnx := nnx_of(model)):
        return flat.replace(arrays)
    model = nnx.clone(model)
    nnx.update(model, flat.replace(arrays))
    return model
