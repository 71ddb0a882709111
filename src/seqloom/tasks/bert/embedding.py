"""What every loaded model with BERT's encoder can do: turn texts into vectors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from seqloom.data.arrays import Ids, Indices
from seqloom.errors import first_few, log
from seqloom.tasks.bert.pooling import Pooling
from seqloom.tasks.bert.sequences import SequenceBatch, marked, shortened
from seqloom.tasks.builder import A, Bundle, M, S
from seqloom.tasks.inference import inference, map_batched, normalise_lines
from seqloom.tasks.loaded import LoadedModel

R = TypeVar("R")

_POSITIONS = 4096  # of a batch, so that what the layers hand on stays in the cache


class LoadedEncoder(LoadedModel[S, A, M], Generic[S, A, M]):
    def embed(self, lines: Iterable[str], *, first_line: int = 1) -> NDArray[np.float32]:
        """Return a vector of length 1 for each line, as (lines, width)."""
        bundle: Bundle = self._bundle
        pooling = self._pooling()
        texts = [[line.lower() if pooling.lower_case else line] for line in normalise_lines(lines)]
        positions = bundle.settings.model.positions
        sequences = self._marked(texts, min(pooling.max_length or positions, positions), first_line)
        vectors = encode(
            bundle, sequences, lambda x, batch: pooling(x, batch.layout).numpy(force=True)
        )
        width = bundle.settings.model.width * len(pooling.modes)
        return np.array(vectors, np.float32).reshape(len(texts), width)

    def _pooling(self) -> Pooling:
        return Pooling()

    def _marked(self, texts: Sequence[list[str]], longest: int, first_line: int) -> list[Ids]:
        """Make a sequence of each text or pair, and say how many had to be shortened."""
        bundle: Bundle = self._bundle
        tokenizer = bundle.assets.tokenizer
        whole = tokenizer.encode_groups(texts)
        cut = [shortened(parts, longest) for parts in whole]
        if lines := [first_line + index for index in range(len(cut)) if cut[index] != whole[index]]:
            log.warning(
                "%s of the texts had more than %d tokens, and lost their ends: line %s",
                f"{len(lines):,}",
                longest,
                first_few(lines),
            )
        return [marked(parts, tokenizer) for parts in cut]


def encode(
    bundle: Bundle, sequences: Sequence[Ids], read: Callable[[Tensor, SequenceBatch], Iterable[R]]
) -> list[R]:
    """Run the encoder on marked sequences. `read` makes each one's result of a batch's output."""

    def run(items: Indices) -> Any:
        batch = SequenceBatch.of([sequences[item] for item in items])
        return read(bundle.model(batch), batch)

    lengths = list(map(len, sequences))
    with inference(bundle.model) as lanes:
        return map_batched(run, lengths, bundle.settings.batch.eval_size, lanes, _POSITIONS)
