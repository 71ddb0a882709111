"""What every loaded model with an encoder can do: turn texts into vectors."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from seqloom.data.layout import Ids, Indices
from seqloom.errors import first_few, log
from seqloom.kernels.cpu.products import Arithmetic
from seqloom.tasks.builder import A, Bundle, M, S
from seqloom.tasks.encoder.model import SequenceBatch, marked, shortened
from seqloom.tasks.encoder.pooling import Pooling
from seqloom.tasks.loaded import LoadedModel, inference, map_batched, normalise_lines

R = TypeVar("R")

_POSITIONS = 4096  # of a batch, so that what the layers hand on stays in the cache


class LoadedEncoder(LoadedModel[S, A, M]):
    def embed(self, lines: Iterable[str], *, first_line: int = 1) -> NDArray[np.float32]:
        """Return a vector of length 1 for each line, as (lines, width)."""
        bundle: Bundle = self._bundle
        pooling = self._pooling
        prompt = pooling.prompt_named(bundle.settings.decode.prompt)
        texts = [[pooling.prompted(prompt, line)] for line in normalise_lines(lines)]
        skipped = pooling.skipped(prompt, bundle.assets.tokenizer)
        sequences = self._marked(
            texts, pooling.longest(bundle.settings.model.positions), first_line
        )

        def read(batch: SequenceBatch) -> NDArray[np.float32]:
            return pooling(bundle.model(batch), batch.layout, skipped).numpy(force=True)

        vectors = run_encoder(bundle, sequences, read, self._answering())
        width = bundle.settings.model.width * len(pooling.modes)
        return np.array(vectors, np.float32).reshape(
            len(texts), min(pooling.dimensions or width, width)
        )

    @cached_property
    def _pooling(self) -> Pooling:
        bundle: Bundle = self._bundle
        return bundle.assets.pooling()

    def _answering(self) -> Arithmetic:
        bundle: Bundle = self._bundle
        return self._arithmetic_for(bundle.settings.decode)

    def _marked(self, texts: Sequence[list[str]], longest: int, first_line: int) -> list[Ids]:
        """Make a sequence of each text or pair, and say how many had to be shortened."""
        bundle: Bundle = self._bundle
        tokenizer = bundle.assets.tokenizer
        whole = tokenizer.encode_groups(texts)
        cut = [shortened(parts, longest, tokenizer) for parts in whole]
        if lines := [first_line + index for index in range(len(cut)) if cut[index] != whole[index]]:
            log.warning(
                "%s of the texts had more than %d tokens, and lost their ends: line %s",
                f"{len(lines):,}",
                longest,
                first_few(lines),
            )
        return [marked(parts, tokenizer) for parts in cut]


def run_encoder(
    bundle: Bundle,
    sequences: Sequence[Ids],
    read: Callable[[SequenceBatch], Iterable[R]],
    arithmetic: Arithmetic | None = None,
) -> list[R]:
    """Put marked sequences in batches, on which `read` runs the model for each one's result."""

    def run(items: Indices) -> Any:
        return read(SequenceBatch.of([sequences[item] for item in items]))

    lengths = list(map(len, sequences))
    with inference(bundle.model, arithmetic, divide=len(sequences) > 1) as lanes:
        return map_batched(run, lengths, bundle.settings.batch.eval_size, lanes, _POSITIONS)
