"""A trained translation model: translating and scoring."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from seqloom.data.arrays import Indices
from seqloom.data.tokenizers import Tokenizer
from seqloom.errors import InputError, require_within
from seqloom.tasks.inference import (
    inference,
    map_batched,
    normalise_lines,
    sequence_log_probabilities,
    truncate,
)
from seqloom.tasks.loaded import LoadedModel
from seqloom.tasks.translation.corpus import batch_of_pairs
from seqloom.tasks.translation.model import EncoderDecoder
from seqloom.tasks.translation.search import search
from seqloom.tasks.translation.settings import (
    BEAM_LIMIT,
    PAIR_LIMIT,
    SOURCE_LIMIT,
    TranslationSettings,
)


@dataclass(frozen=True)
class Translation:
    text: str
    score: float
    """The log-probability over the length penalty."""


class Translator(LoadedModel[TranslationSettings, Tokenizer, EncoderDecoder]):
    """Translates raw text, and scores given translations."""

    def translate(
        self,
        lines: Iterable[str],
        *,
        beam: int | None = None,
        batch_size: int | None = None,
        first_line: int = 1,
    ) -> list[str]:
        """Return the best translation of each line. A blank line gives a blank line."""
        ranked = self.nbest(lines, 1, beam=beam, batch_size=batch_size, first_line=first_line)
        return [best.text for (best,) in ranked]

    def nbest(
        self,
        lines: Iterable[str],
        n: int,
        *,
        beam: int | None = None,
        batch_size: int | None = None,
        first_line: int = 1,
    ) -> list[list[Translation]]:
        """Return up to `n` translations of each line, best first."""
        require_within("nbest", n, 1, BEAM_LIMIT)
        beam = max(self._settings.decode.beam, n) if beam is None else beam
        batch_size = self._settings.batch.eval_size if batch_size is None else batch_size
        require_within("the beam (at least nbest)" if n > 1 else "the beam", beam, n, BEAM_LIMIT)
        require_within("the batch size", batch_size, 1, 10**6)
        sources = self._encode(lines, SOURCE_LIMIT, first_line)
        with self._decoding(self._settings.decode) as lanes:
            ranked = search(
                self._model,
                self._assets,
                sources,
                self._settings.decode,
                beam=beam,
                batch_size=batch_size,
                lanes=lanes,
            )
        decode = self._assets.decode
        return [
            [Translation(decode(hypothesis.ids), hypothesis.score) for hypothesis in hypotheses[:n]]
            for hypotheses in ranked
        ]

    def score(self, pairs: Iterable[str | tuple[str, str]], *, first_line: int = 1) -> list[float]:
        """Return the log-probability in nats of each target given its source.

        A pair is a tuple, or a line with a tab between the two.
        """
        if isinstance(pairs, str):
            raise InputError("expected a list of pairs, not one string")
        rows = [_split_pair(pair, number) for number, pair in enumerate(pairs, first_line)]
        sources = self._encode([source for source, _ in rows], PAIR_LIMIT, first_line)
        targets = self._encode([target for _, target in rows], PAIR_LIMIT, first_line)
        model = self._model

        def run(items: Indices) -> list[float]:
            batch = batch_of_pairs(
                model.layout, [sources[i] for i in items], [targets[i] for i in items], self._assets
            )
            losses = model.output.cross_entropy(model(batch), batch.targets).per_row
            return sequence_log_probabilities(losses, batch.target_layout)

        lengths = list(zip(map(len, sources), map(len, targets), strict=True))
        with inference(model) as lanes:
            return map_batched(run, lengths, self._settings.batch.eval_size, lanes)

    def _encode(self, lines: Iterable[str], limit: int, first_line: int) -> list[list[int]]:
        return truncate(self._assets.encode(normalise_lines(lines)), limit, first_line)


def _split_pair(pair: str | tuple[str, str], number: int) -> Sequence[str]:
    sides: Sequence[str] = pair
    if isinstance(pair, str):
        sides = pair.split("\t") if pair.strip() else ("", "")
    if len(sides) != 2:
        raise InputError(f"line {number}: expected a source, a tab and a target")
    return sides
