"""Names for the arrays of a model or an optimizer's state, as checkpoints store them."""

from typing import Any

import jax


def _name(keys: tuple[Any, ...]) -> str:
    """A path such as `blocks/0/mlp/up/kernel`, without the `value` that Flax's boxes add."""
    return jax.tree_util.keystr(keys, simple=True, separator="/").removesuffix("/value")


def by_path(tree: Any) -> dict[str, Any]:
    """The tree's arrays by path, in the tree's order."""
    return {_name(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


def from_paths(like: Any, arrays: dict[str, Any]) -> Any:
    """Undoes `by_path`, for a tree like `like`."""
    return jax.tree.map_with_path(lambda keys, _: arrays[_name(keys)], like)


def module_of(keys: tuple[Any, ...]) -> str:
    """The name of the module that holds a parameter."""
    return _name(keys).split("/")[-2]
