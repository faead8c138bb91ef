"""Real checkpoints, each with a task to be fine-tuned on. They need `transformers<5`.

To save time, a text model keeps only the rows of its vocabulary that its task uses most.
"""

import importlib
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from benchmarks.steps.tasks import Batch, fashion, shakespeare

TINY, MINILM = "google/bert_uncased_L-2_H-128_A-2", "sentence-transformers/all-MiniLM-L6-v2"
_VOCABULARY, _HELD_OUT_BATCHES = 2048, 40


class Tuning(NamedTuple):
    # Of the params, the frozen weights and a batch.
    loss: Callable[[Any, Any, Batch], Array]
    # "model" has the checkpoint, or "lora" its adapters. "head" is a new layer.
    params: dict[str, Any]
    frozen: Any
    examples: Batch
    batch_size: int

    def batch(self, step: int) -> Batch:
        """No example comes twice."""
        start = (_HELD_OUT_BATCHES + step) * self.batch_size
        inputs, labels = (x[start : start + self.batch_size] for x in self.examples)
        assert len(inputs) == self.batch_size
        return inputs, labels

    def held_out(self) -> list[Batch]:
        return [self.batch(-i) for i in range(1, _HELD_OUT_BATCHES + 1)]


def _load(kind: str, name: str) -> Any:
    return getattr(importlib.import_module("transformers"), kind).from_pretrained(name)


def _cross_entropy(logits: Array, labels: Any) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _windows(name: str, text: str, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Shuffled windows of tokens, how far into the text each is, and the vocabulary's kept rows.

    Row 0 stands for all the tokens that are not kept, and row 1 is the mask if the model has one.
    """
    tokenizer = _load("AutoTokenizer", name)
    tokens = np.array(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    common = np.argsort(-np.bincount(tokens), kind="stable")[: _VOCABULARY - 2]
    kept = np.r_[tokenizer.unk_token_id, tokenizer.mask_token_id or 0, common]
    row = np.zeros(len(tokenizer), np.int32)
    row[common] = np.arange(2, _VOCABULARY)
    order = np.random.default_rng(0).permutation(len(tokens) // length)
    return row[tokens[order[:, None] * length + np.arange(length)]], order / len(order), kept


def _with_rows(model: Any, kept: np.ndarray) -> tuple[Any, Any]:
    """The model and its weights, with these rows of the vocabulary."""
    size, model.config.vocab_size = model.config.vocab_size, len(kept)
    weights = jax.tree.map(lambda x: x[kept] if len(x) == size else x, model.params)
    weights.pop("pooler", None)
    options = {"add_pooling_layer": False} if type(model).__name__ == "FlaxBertModel" else {}
    return type(model)(model.config, _do_init=False, **options), weights


def _tuning(
    loss: Callable[..., Array], weights: Any, head: Any, rank: int, *data: Any, alpha: float = 16
) -> Tuning:
    """`loss(weights, head, batch)` in full, or with LoRA on every matrix of the model's layers."""
    if not rank:
        params = {"model": weights, "head": head}
        return Tuning(lambda p, _, x: loss(p["model"], p["head"], x), params, None, *data)
    frozen: Any = flatten_dict(weights, sep=".")
    rng, lora = np.random.default_rng(0), {}
    for path, x in frozen.items():
        if path.endswith("kernel") and x.ndim == 2:
            # As PEFT draws them.
            a = rng.uniform(-1, 1, (len(x), rank)).astype(np.float32) / len(x) ** 0.5
            lora[path] = {"a": jnp.asarray(a), "b": jnp.zeros((rank, x.shape[1]))}

    def adapted(params: Any, frozen: Any, batch: Batch) -> Array:
        new = {p: frozen[p] + alpha / rank * x["a"] @ x["b"] for p, x in params["lora"].items()}
        return loss(unflatten_dict(frozen | new, sep="."), params["head"], batch)

    return Tuning(adapted, {"lora": lora, "head": head}, frozen, *data)


def _head(inputs: int, classes: int) -> dict[str, Array]:
    """As Transformers draws a new one."""
    kernel = 0.02 * jax.random.normal(jax.random.key(0), (inputs, classes))
    return {"kernel": kernel, "bias": jnp.zeros(classes)}


def passages(name: str, rank: int) -> Tuning:
    """Tells which eighth of Shakespeare's text a passage of 24 tokens is from."""
    tokens, places, kept = _windows(name, Path(shakespeare()).read_text(encoding="utf-8"), 24)
    model, weights = _with_rows(_load("FlaxAutoModel", name), kept)

    def loss(weights: Any, head: Any, batch: Batch) -> Array:
        features = model(batch[0], params=weights).last_hidden_state.mean(1)
        return _cross_entropy(features @ head["kernel"] + head["bias"], batch[1])

    examples = tokens, (8 * places).astype(np.int32)
    return _tuning(loss, weights, _head(model.config.hidden_size, 8), rank, examples, 16)


def code(name: str, rank: int) -> Tuning:
    """Fills in masked tokens of Python's standard library, with the checkpoint's own tied head."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(file.read_text(encoding="utf-8")[:10_000] for file in files)
    tokens, _, kept = _windows(name, text, 24)
    model, weights = _with_rows(_load("FlaxAutoModelForMaskedLM", name), kept)
    masked = np.arange(24) % 6 == 3

    def loss(weights: Any, _: Any, batch: Batch) -> Array:
        return _cross_entropy(model(batch[0], params=weights).logits[:, 3::6], batch[1])

    return _tuning(loss, weights, {}, rank, (np.where(masked, 1, tokens), tokens[:, masked]), 16)


def verse(rank: int) -> Tuning:
    """Predicts the next token of Shakespeare with DistilGPT2."""
    name = "distilbert/distilgpt2"
    tokens, _, kept = _windows(name, Path(shakespeare()).read_text(encoding="utf-8"), 17)
    model, weights = _with_rows(_load("FlaxAutoModelForCausalLM", name), kept)

    def loss(weights: Any, _: Any, batch: Batch) -> Array:
        return _cross_entropy(model(batch[0], params=weights).logits, batch[1])

    return _tuning(loss, weights, {}, rank, (tokens[:, :-1], tokens[:, 1:]), 8, alpha=32)


def clothes() -> Tuning:
    """Classifies Fashion-MNIST, enlarged to 3 × 3 patches, with DINOv2."""
    model = _load("FlaxDinov2Model", "facebook/dinov2-small")

    def loss(weights: Any, head: Any, batch: Batch) -> Array:
        pixels = jax.image.resize(batch[0][:, None, ..., 0], (len(batch[0]), 3, 42, 42), "linear")
        features = model(pixels, params=weights).last_hidden_state.mean(1)
        return _cross_entropy(features @ head["kernel"] + head["bias"], batch[1])

    return _tuning(loss, model.params, _head(384, 10), 0, fashion("t10k"), 16)
