"""A model with its optimizer, and the compiled functions that train and measure it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import optax_mup as mup
from optax_mup._lab.config import Config
from optax_mup._lab.errors import UserError
from optax_mup._lab.train import cross_entropy, optimizer, placement
from optax_mup._lab.train.model import Signals, Transformer
from optax_mup._lab.train.paths import by_path, from_paths
from optax_mup._migrate import runs

# Compiling takes longer than a small run, so the runs of an experiment share compiled programs.
# These keys are arguments of the programs, and not constants in them.
_TRACED = ("learning_rate", "radius", "momentum")
# The programs do not read these.
_UNREAD = ("seed", "out", "data", "tokens", "sampling", "checkpoint_every", "log_every")


class _Program(NamedTuple):
    """All that a compiled function holds constant. Runs with equal ones share that function."""

    graph: Any
    layout: mup.Layout
    config: Config


def blank_model(config: Config, vocabulary: int, mesh: Mesh | None = None) -> tuple[Any, Any]:
    """The model's graph, and parameters whose matrices are yet to be drawn."""
    graph, shapes = nnx.split(
        nnx.eval_shape(lambda: Transformer(config, vocabulary, nnx.Rngs(0), mesh))
    )
    # `initialize` keeps the gains as they are, and these are the model's only other parameters.
    return graph, jax.tree.map(lambda x: np.broadcast_to(np.ones((), x.dtype), x.shape), shapes)


def _traced(config: Config) -> list[str]:
    """The recipe must know its radius, since its default one differs by role."""
    return [key for key in _TRACED if (config.rule, key) != ("recipe", "radius")]


def _static(config: Config) -> Config:
    return config.model_copy(update=dict.fromkeys([*_traced(config), *_UNREAD]))


def _draw_as_flax(config: Config, vocabulary: int, seed: int) -> Any:
    return nnx.state(Transformer(config, vocabulary, nnx.Rngs(jax.random.key(seed))))


def _draw(layout: mup.Layout, blank: Any, seed: int, radii: dict[str, float]) -> Any:
    return mup.initialize(jax.random.key(seed), blank, **radii, layout=layout)


def first_params(config: Config, layout: mup.Layout, blank: Any, mesh: Mesh | None = None) -> Any:
    """Drawn under `jit`, so that each device makes only its own part."""
    placed = placement.param_shardings(blank, mesh) if mesh else None
    if config.baseline:
        draw = jax.jit(_draw_as_flax, static_argnums=(0, 1), out_shardings=placed)
        return draw(_static(config), blank["head"]["kernel"].shape[-1], config.seed)
    blank = placement.put_params(blank, mesh) if mesh else jax.device_put(blank)
    draw = jax.jit(_draw, static_argnums=0, out_shardings=placed)
    return draw(layout, blank, config.seed, optimizer.first_radii(config))


def loss_and_signals(
    model: Transformer, tokens: Array, may_chunk: bool = True
) -> tuple[Array, Signals]:
    (features, signals), targets, head = model.features(tokens[:, :-1]), tokens[:, 1:], model.head
    if may_chunk and not cross_entropy.fits_at_once(targets, head.out_features):
        features, kernel = (x.astype(head.dtype) for x in (features, head.kernel[...]))
        return cross_entropy.in_chunks(features, kernel, targets), signals
    logits = model.logits(features)
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean(), signals


@functools.partial(jax.jit, static_argnames="graph")
def _evaluate(graph: Any, params: Any, tokens: Array) -> tuple[Array, Signals]:
    return loss_and_signals(nnx.merge(graph, params), tokens)


def loss(graph: Any, params: Any, tokens: Array) -> Array:
    return _evaluate(graph, params, tokens)[0]


def _init(program: _Program, numbers: dict[str, Any], params: Any) -> Any:
    return optimizer.build(program.config.model_copy(update=numbers), program.layout).init(params)


def _step(
    program: _Program, numbers: dict[str, Any], params: Any, opt_state: Any, parts: Array
) -> tuple[Array, Any, Any]:
    config, layout = program.config.model_copy(update=numbers), program.layout

    @jax.value_and_grad
    def of_part(params: Any, tokens: Array) -> Array:
        return loss(program.graph, optimizer.seen(config, layout, params), tokens)

    def add(total: Any, tokens: Array) -> tuple[Any, None]:
        return optax.tree.add_scale(total, 1 / len(parts), of_part(params, tokens)), None

    if len(parts) == 1:
        value, grads = of_part(params, parts[0])
    else:
        (value, grads), _ = lax.scan(add, (jnp.zeros(()), optax.tree.zeros_like(params)), parts)
    updates, opt_state = optimizer.build(config, layout).update(grads, opt_state, params)
    return value, optax.apply_updates(params, updates), opt_state


def summarize(signals: Signals) -> dict[str, float]:
    """The sizes of the activations, from signals that are stacked by batch."""
    mean_square, largest = np.mean(signals.mean_square, 0), np.max(signals.largest, 0)
    summary = {
        "activation_rms": np.sqrt(mean_square.mean()),
        "largest_activation": largest.max(),
        "outlier_ratio": np.max(largest / np.sqrt(mean_square)),
    }
    if signals.load is not None:
        load = np.mean(signals.load, 0)
        summary["expert_overload"] = np.mean(load.max(-1) / load.mean(-1) - 1)
    return {name: float(value) for name, value in summary.items()}


def _placed(tree: Any, shardings: Any) -> Any:
    return jax.tree.map(
        lambda x, to: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=to), tree, shardings
    )


class Learner:
    """Holds `params` and `opt_state`, which are only shapes until `initialize` or `restore`."""

    def __init__(self, config: Config, vocabulary: int, mesh: Mesh) -> None:
        self.config, self._mesh = config, mesh
        graph, self._blank = blank_model(config, vocabulary, mesh)
        self.layout = optimizer.read_layout(config, vocabulary)
        self.tx = optimizer.build(config, self.layout)
        self._program = _Program(graph, self.layout, _static(config))
        self._numbers = config.model_dump(include={*_traced(config)})
        self._params_placed = placement.param_shardings(self._blank, mesh)
        self.params = _placed(self._blank, self._params_placed)
        self._state_placed = mup.state_shardings(self.tx, self.params)
        self._init = jax.jit(_init, static_argnums=0, out_shardings=self._state_placed)
        shapes = self._init.eval_shape(self._program, self._numbers, self.params)
        self.opt_state = _placed(shapes, self._state_placed)

    @property
    def state(self) -> dict[str, Any]:
        return {"params": self.params, "opt_state": self.opt_state}

    @functools.cached_property
    def compiled_step(self) -> Any:
        config, whole = self.config, NamedSharding(self._mesh, PartitionSpec())
        shape = (config.accumulation_steps, config.part_size, config.context + 1)
        split = placement.batch_sharding(self._mesh, len(shape))
        parts = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=split)
        step = jax.jit(
            _step,
            static_argnames="program",
            donate_argnames=("params", "opt_state"),
            out_shardings=(whole, self._params_placed, self._state_placed),
        )
        return step.lower(
            self._program, self._numbers, self.params, self.opt_state, parts
        ).compile()

    def initialize(self) -> None:
        self.params = first_params(self.config, self.layout, self._blank, self._mesh)
        self.opt_state = self._init(self._program, self._numbers, self.params)

    def targets(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Where on the mesh a checkpoint's arrays go, given their `saved` shapes by path."""
        current = by_path(self.opt_state)
        state = runs.state_targets(self.config.rule, saved["opt_state"], current, self._mesh)
        return {"params": by_path(self.params), "opt_state": state}

    def restore(self, arrays: dict[str, Any]) -> None:
        """Takes a checkpoint's arrays by path, as any release saved them."""
        self.params = from_paths(self.params, arrays["params"])
        saved = runs.state_by_current_paths(self.config.rule, arrays["opt_state"])
        try:
            state = mup.upgrade_state(saved, self.tx, self.params)
        except ValueError as error:
            raise UserError(f"the checkpoint does not fit the run's settings. {error}") from error
        self.opt_state = jax.device_put(state, self._state_placed)

    def step(self, parts: Array) -> Array:
        """Trains on one batch, and returns its loss without waiting for it."""
        value, self.params, self.opt_state = self.compiled_step(
            self._numbers, self.params, self.opt_state, parts
        )
        return value

    def evaluate(self, batches: Sequence[Array]) -> dict[str, float]:
        """The validation loss, and the sizes of the activations."""
        params = optimizer.seen(self.config, self.layout, self.params)
        whole = NamedSharding(self._mesh, PartitionSpec())
        results = [
            jax.device_get(jax.device_put(_evaluate(self._program.graph, params, batch), whole))
            for batch in batches
        ]
        losses, signals = jax.tree.map(lambda *each: np.array(each, float), *results)
        # The loop reports a diverged run, so NumPy need not warn of its NaNs.
        with np.errstate(all="ignore"):
            return {"validation_loss": float(losses.mean())} | summarize(signals)

    def norms(self) -> Any:
        """The norm report. Under a rule with no bound, norms are compared with the radius."""
        params = optimizer.seen(self.config, self.layout, self.params)
        return mup.norm_report(
            params, self.opt_state, radius=self.config.radius, layout=self.layout
        )
