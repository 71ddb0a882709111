"""What every loaded model with BERT's encoder can do: turn texts into vectors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from seqloom.data.layout import Ids, Indices
from seqloom.errors import first_few, log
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
        pooling = self._pooling()
        prompted = [pooling.prompt + line for line in ("", *normalise_lines(lines))]
        prompt, *texts = [[line.lower() if pooling.lower_case else line] for line in prompted]
        skipped = 0
        if pooling.prompt and not pooling.pools_prompt:  # the start marker goes with it
            skipped = 1 + len(bundle.assets.tokenizer.encode_groups([prompt])[0][0])
        positions = bundle.settings.model.positions
        sequences = self._marked(texts, min(pooling.max_length or positions, positions), first_line)
        vectors = run_encoder(
            bundle, sequences, lambda x, batch: pooling(x, batch.layout, skipped).numpy(force=True)
        )
        width = bundle.settings.model.width * len(pooling.modes)
        return np.array(vectors, np.float32).reshape(
            len(texts), min(pooling.dimensions or width, width)
        )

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


def run_encoder(
    bundle: Bundle, sequences: Sequence[Ids], read: Callable[[Tensor, SequenceBatch], Iterable[R]]
) -> list[R]:
    """Run the encoder on marked sequences. `read` makes each one's result of a batch's output."""

    def run(items: Indices) -> Any:
        batch = SequenceBatch.of([sequences[item] for item in items])
        return read(bundle.model(batch), batch)

    lengths = list(map(len, sequences))
    with inference(bundle.model) as lanes:
        return map_batched(run, lengths, bundle.settings.batch.eval_size, lanes, _POSITIONS)
