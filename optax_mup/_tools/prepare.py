"""The one call: reads a model, sets its weights, checks the reading and builds its optimizer."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from optax_mup import _checks
from optax_mup._recipe import first_radii, recipe
from optax_mup._rules.flat import Transformation
from optax_mup._spec import Layout
from optax_mup._spec.trace.forward import Forward, has_value, is_array, value_of
from optax_mup._spec.trace.infer import read_layout
from optax_mup._tables import some
from optax_mup._tools.initialize import initialize
from optax_mup._tools.measured.check import check_layout
from optax_mup._tools.pretrained import fine_tuning
from optax_mup._trees import flatten, is_function, nnx_of, path_of

_ORDER = "The order is `prepare(key, loss, params, *batch, steps=...)`."


def _require_key(key: Any) -> None:
    typed = is_array(key) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and not key.ndim
    if not (typed or (is_array(key) and key.dtype == jnp.uint32 and key.ndim == 1)):
        raise TypeError(
            f"`key` must be one random key, such as `jax.random.key(0)`, got "
            f"{type(key).__name__}. {_ORDER}"
        )


@jax.jit
def _have_nans(arrays: list[Any]) -> list[Array]:
    return [jnp.isnan(x).any() for x in arrays]


def _require_values(params: Any, batch: tuple[Any, ...]) -> None:
    arrays = {f"the parameter {path!r}": x for path, x in flatten(params).arrays.items()}
    for keys, x in jax.tree.leaves_with_path(batch):
        if is_array(x):
            place = f"argument {keys[0].idx + 1} of the batch"
            arrays[f"{path_of(keys[1:])!r} in {place}" if keys[1:] else place] = x
    if missing := [name for name, x in arrays.items() if not has_value(x)]:
        raise TypeError(
            f"`prepare` runs the model, but has only the shape of {some(missing, 2)}. Pass the "
            "model's own first values and a real batch, outside `jit`. With shapes alone, use "
            "`mup.infer_layout`, `mup.initialize` and `mup.recipe`."
        )
    floats = {name: x for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.inexact)}
    # An infinity may be a mask's, and does no harm if the loss and its gradient stay finite.
    found = jax.device_get(_have_nans(list(map(value_of, floats.values()))))
    if bad := [name for name, has_nan in zip(floats, found, strict=True) if has_nan]:
        raise ValueError(
            f"There is a NaN in {some(bad, 2)}. Drop or fill in such values first, and use a "
            "separate mask for any that the loss leaves out."
        )


def _require_scalar(forward: Forward) -> None:
    avals = forward.jaxpr.out_avals
    if len(avals) == 1 and not avals[0].shape and jnp.issubdtype(avals[0].dtype, jnp.floating):
        return
    if len(avals) > 1:
        got = f"{len(avals)} arrays. If the first is the loss, pass `lambda *args: loss(*args)[0]`"
    elif avals and avals[0].shape:
        got = f"an array of shape {avals[0].shape}. Pass the loss, averaged over the batch"
    else:
        got = f"{avals[0].dtype if avals else 'no array'}. Return the loss that you train on"
    raise TypeError(f"`loss` must return one floating-point scalar, but it returns {got}.")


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
    """Puts a model in muP, and returns its first weights, its optimizer and its layout.

    It reads the model as `infer_layout` does, draws its weights with `initialize`, and builds the
    `recipe`. It also runs the model on the batch, to fit the first and last layers to the data and
    to check the layout by measurement. Call it outside `jit`, and in every process of a run.

    Args:
      key: for the new weights.
      loss: returns a scalar, as `loss(params, *batch)`.
      params: as the model's own initialiser made them: any tree, or an NNX or Equinox module. They
        are left as they are, and the new ones have the same types and shardings.
      batch: the other arguments of `loss`, with real and typical values.
      steps: the number of updates in the whole run.
      rules: as for `Layout`. They override what is read, and are checked too.
      pretrained: True keeps every value, and builds an optimizer for fine-tuning in full or with
        LoRA. That takes `growth`, as `fine_tune` does, in place of `radius`.
      options: further arguments of `recipe`, such as `learning_rate`. The default rate follows the
        size of `batch`, so give `batch_tokens` if an update averages several.

    Raises:
      ValueError: names each parameter that cannot be read, or whose reading the measurements
        contradict, with a rule for it. It is also raised if the loss or a gradient is not finite.

    Example:
      >>> import jax, jax.numpy as jnp, optax_mup as mup
      >>> def loss(params, x, y):
      ...     return jnp.mean((jnp.tanh(x @ params["first"]) @ params["last"] - y) ** 2)
      >>> key, x = jax.random.key(0), jnp.linspace(-2, 2, 64).reshape(32, 2)
      >>> params = {"first": jax.random.normal(key, (2, 16)), "last": jnp.zeros((16, 2))}
      >>> params, tx, layout = mup.prepare(key, loss, params, x, 100 * x, steps=500)
      >>> print(f"{mup.resolve(params, layout=layout)['last'].scale / 8:.0f}")  # The targets' RMS.
      117
    """
    _require_key(key)
    if not callable(loss) or (is_function(params) and not nnx_of(params)):
        raise TypeError(
            f"`loss` must be a function and `params` the model's weights, got "
            f"{type(loss).__name__} and {type(params).__name__}. {_ORDER}"
        )
    steps = _checks.count("steps", steps)
    if not pretrained:
        # Wrong options are refused before any work is done.
        known = set(inspect.signature(recipe).parameters) - {"layout", "steps"}
        _checks.keys("The call of `prepare`", options, [*sorted(known), "rules", "pretrained"])
        recipe(steps, **options)
    _require_values(params, batch)
    forward = Forward(loss, params, batch)
    _require_scalar(forward)
    if forward.values is None:
        raise TypeError("`loss` closes over traced values. Call `prepare` outside `jit`.")
    tokens = options.get("batch_tokens") and _checks.count("batch_tokens", options["batch_tokens"])
    layout = read_layout(forward, params, rules, not pretrained, prepared=True, tokens=tokens)
    if pretrained:
        check_layout(forward, forward.weights, layout, scales=False)
        return params, *fine_tuning(steps, params, layout, forward, **options)
    params = initialize(key, params, **first_radii(options.get("radius")), layout=layout)
    check_layout(forward, flatten(params).arrays, layout, scales=True)
    return params, recipe(steps, layout=layout, **options), layout
