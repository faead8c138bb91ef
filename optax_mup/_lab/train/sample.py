"""`optax-mup sample`: continues a prompt with a run's latest checkpoint."""

import functools
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from optax_mup._lab import settings, storage
from optax_mup._lab.commands import Sample
from optax_mup._lab.config import BYTES, Config
from optax_mup._lab.errors import UserError
from optax_mup._lab.train import checkpoints, learner, optimizer
from optax_mup._lab.train.paths import from_paths
from optax_mup._lab.train.resume import stored_settings

# Control characters. They are replaced in the output, since a terminal would obey them.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Codec(NamedTuple):
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]
    # How many tokens it can write. A model's vocabulary may be padded beyond that.
    size: int | None


def _numbers(prompt: str) -> list[int]:
    words = prompt.strip("[] ").replace(",", " ").split()
    if not (words and all(word.isdecimal() for word in words)):
        raise UserError(
            "the run was trained on tokens. Give `--prompt` their numbers, or name their "
            "`--tokenizer`, such as openai-community/gpt2."
        )
    return [int(word) for word in words]


def _tokenizer(name: str) -> _Codec:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise UserError("`--tokenizer` needs one more package: `pip install tokenizers`.") from None
    try:
        if name.endswith(".json"):
            found: Any = Tokenizer.from_file(str(storage.locate(name)))
        else:
            found = Tokenizer.from_pretrained(name)
        # From version 1.0, a tokenizer has to be compiled before it is used.
        found = found.compile() if hasattr(found, "compile") else found
    except Exception as error:  # It raises a bare `Exception`.
        raise UserError(
            f"cannot load the tokenizer {name}: {storage.reason(error)}. Give a tokenizer.json, or "
            "the name of a Hugging Face model."
        ) from None
    return _Codec(
        lambda text: found.encode(text, add_special_tokens=False).ids,
        functools.partial(found.decode, skip_special_tokens=False),
        found.get_vocab_size(),
    )


def _codec(config: Config, tokenizer: str | None) -> _Codec:
    if config.tokens is None:
        if tokenizer:
            raise UserError("the run was trained on bytes of text. Remove `--tokenizer`.")
        return _Codec(
            lambda text: [*text.encode(errors="surrogateescape")],
            lambda tokens: bytes(tokens).decode(errors="replace"),
            BYTES,
        )
    if tokenizer:
        return _tokenizer(tokenizer)
    return _Codec(_numbers, lambda tokens: " ".join(map(str, tokens)), None)


def _tell(line: str) -> None:
    print(line, file=sys.stderr)


def load_model(run: Path, config: Config) -> Any:
    """The model of the latest whole checkpoint, on one device. The run may still be training."""
    here = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])

    def weights(saved: checkpoints.Named) -> checkpoints.Named:
        own = saved["params"].items()
        return {
            "params": {k: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=here) for k, x in own}
        }

    step, named = checkpoints.read_latest(run, weights, _tell)
    if not step:
        raise UserError(f"{run} has no checkpoint. Train with a `checkpoint_every` above 0.")
    _tell(f"From step {step} of {config.steps}")
    vocabulary = len(named["params"]["embed/embedding"])
    graph, blank = learner.blank_model(config, vocabulary)
    params = from_paths(blank, named["params"])
    # No other rule needs the layout here, and tracing a deep model for it takes seconds.
    if config.rule == "reparametrize":
        params = optimizer.seen(config, optimizer.read_layout(config, vocabulary), params)
    return nnx.merge(graph, params)


def continued(
    model: Any, prompt: Sequence[int], context: int, given: Sample, size: int | None = None
) -> list[int]:
    """Draws tokens one by one, each below `size` and from the last `context` tokens before it."""
    graph, params = nnx.split(model)

    @jax.jit
    def draw(params: Any, window: Array, last: int, count: int) -> Array:
        model = nnx.merge(graph, params)
        # Attention is causal, so the padding after `last` changes nothing.
        logits = model.logits(model.features(window[None])[0][0, last])[:size]
        noise = jax.random.gumbel(
            jax.random.fold_in(jax.random.key(given.seed), count), logits.shape
        )
        return jnp.argmax(logits + given.temperature * noise)

    tokens, length = list(prompt), min(context, len(prompt) + given.length)
    for count in range(given.length):
        seen = np.array(tokens[-length:], np.int32)
        tokens.append(
            int(draw(params, np.pad(seen, (0, length - len(seen))), len(seen) - 1, count))
        )
    return tokens[len(prompt) :]


def sample(run: Path, given: Sample) -> str:
    if not (saved := stored_settings(run)):
        raise UserError(f"{run} holds no run. Give the folder that has its run.json.")
    config = settings.validate(Config, run / "config.toml", saved, {})
    codec = _codec(config, given.tokenizer)
    if not (prompt := codec.encode(given.prompt or "\n")):
        raise UserError("the tokenizer makes no token of `--prompt`. Give a longer one.")
    model = load_model(run, config)
    if max(prompt) >= (vocabulary := model.head.out_features):
        raise UserError(
            f"`--prompt` has the token {max(prompt)}, and the run's vocabulary is {vocabulary}. "
            "Use the tokenizer that made its corpus."
        )
    tokens = continued(model, prompt, config.context, given, codec.size)
    return _CONTROLS.sub("\ufffd", codec.decode(prompt + tokens if given.prompt else tokens))
