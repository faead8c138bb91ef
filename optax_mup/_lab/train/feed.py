"""Brings batches to the devices. Each process reads only the sequences that its own devices get."""

import collections
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from optax_mup._lab.config import Config
from optax_mup._lab.data.corpus import Corpus, Part
from optax_mup._lab.errors import UserError
from optax_mup._lab.train.placement import batch_sharding

_AHEAD = 2


class Feed:
    def __init__(self, config: Config, corpus: Corpus, mesh: Mesh) -> None:
        self._config, self._corpus, self._mesh = config, corpus, mesh
        # Set once a batch could not be read. That batch is replaced by zeros, so that this process
        # keeps in step with the others. The loop raises this before it logs or saves again.
        self.failure: UserError | None = None

    def _put(self, starts: np.ndarray, read: Callable[[np.ndarray], np.ndarray]) -> Array:
        shape, rows = (*starts.shape, self._config.context + 1), {}

        def of_device(index: tuple[slice, ...] | None) -> np.ndarray:
            # Devices along the tensor axis get the same sequences.
            if (key := str(index)) not in rows:
                rows[key] = read(starts[(index or ())[:-1]])
            return rows[key]

        return jax.make_array_from_callback(
            shape, batch_sharding(self._mesh, len(shape)), of_device
        )

    def _read(self, part: Part, starts: np.ndarray) -> Array:
        return self._put(starts, lambda own: self._corpus.windows(part, own, self._config.context))

    def validation(self) -> list[Array]:
        config = self._config
        starts = self._corpus.validation_starts(config.batch_size, config.context)
        return [self._read(self._corpus.parts[1], x) for x in starts.reshape(-1, config.part_size)]

    def _batch(self, step: int) -> tuple[Array, UserError | None]:
        config, epochs = self._config, self._config.sampling == "epochs"
        starts = self._corpus.starts(config.seed, step, config.batch_size, config.context, epochs)
        starts = starts.reshape(-1, config.part_size)
        try:
            return self._read(self._corpus.parts[0], starts), None
        except UserError as error:
            length = config.context + 1
            return self._put(starts, lambda own: np.zeros((*own.shape, length), np.int32)), error

    def training(self, done: int) -> Iterator[Array]:
        """The batches after step `done`, each cut into its parts, and read ahead in a thread."""
        with ThreadPoolExecutor(1) as reader:
            steps = range(done, self._config.steps)
            coming = collections.deque(reader.submit(self._batch, step) for step in steps[:_AHEAD])
            for step in steps:
                if step + _AHEAD in steps:
                    coming.append(reader.submit(self._batch, step + _AHEAD))
                batch, failure = coming.popleft().result()
                self.failure = self.failure or failure
                yield batch
