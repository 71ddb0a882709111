"""From text to a translation model's ids and back, with sentinels in the place of spans."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

from seqloom.data.tokenizers import Subwords, Tokenizer
from seqloom.errors import InputError
from seqloom.tasks.translation.settings import PairDataSettings
from seqloom.tasks.translation.text.masks import MARK, Masked
from seqloom.tasks.translation.text.rehearsal import Rehearsal
from seqloom.tasks.translation.text.spaces import spaced
from seqloom.tasks.translation.text.span_rules import SpanRules
from seqloom.tasks.translation.text.statistics import CorpusStatistics

SENTINELS = [f"<span:{number}>" for number in range(1, 17)]
"""The tokens that stand for a passage's spans, in the order of its source."""

_TO = "<to:"


def completed(
    vocabulary: Tokenizer, data: PairDataSettings, statistics: CorpusStatistics
) -> Tokenizer:
    """Give a vocabulary the spaces, sentinels and languages' tokens that it needs and lacks."""
    if not isinstance(vocabulary, Subwords):
        return vocabulary
    names = list(SENTINELS) if data.protect else []
    if len(data.targets) > 1 or _language_ids(vocabulary.controls):
        names += [f"{_TO}{language.lower()}>" for language in data.targets]
    return vocabulary.with_characters(statistics.spaces).with_controls(names)


def _language_ids(controls: Mapping[str, int]) -> dict[str, int]:
    return {name[len(_TO) : -1]: index for name, index in controls.items() if name.startswith(_TO)}


class PairTokenizer:
    """A vocabulary that both sides share, with the spans that pass by it and the target's token."""

    moves_language = False
    """Whether a source's first token names the target language, and belongs before the target."""

    def __init__(
        self,
        vocabulary: Tokenizer,
        rules: SpanRules,
        statistics: CorpusStatistics,
        protected: Sequence[str],
        patterns: Sequence[str] = (),
        unwritable: str = "",
    ) -> None:
        self.vocabulary = self.target_vocabulary = vocabulary
        self.rules = rules.covering(protected)
        self.statistics = statistics
        self.finder = self.rules.finder(protected, statistics, patterns, unwritable)
        self.identity = [vocabulary.identity, vars(self.finder.protection), vars(statistics)]
        """All that decides the ids of a text, as a key for the cache."""
        self.rehearsal: Rehearsal | None = None
        """What a run on corrections has besides. No model folder does."""
        self.symbols = vocabulary.symbols
        self.end_id = self.start_id = vocabulary.end_id
        self.unknown_id = vocabulary.unknown_id

        controls = vocabulary.controls if isinstance(vocabulary, Subwords) else {}
        self.unwritable_ids = vocabulary.unwritable_ids if isinstance(vocabulary, Subwords) else []
        self.sentinel_ids = [controls[name] for name in SENTINELS if name in controls]
        self.language_ids = _language_ids(controls)
        """For a model of several target languages, the token that starts a source for each."""
        self._spaces = statistics.spaces if isinstance(vocabulary, Subwords) else ""
        if protected:
            self.require_sentinels("data.protect")

    def __len__(self) -> int:
        return len(self.vocabulary)

    def save(self, folder: Path) -> None:
        self.vocabulary.save(folder)
        self.rules.save(folder)
        self.statistics.save(folder)

    def require_sentinels(self, feature: str) -> None:
        if not self.sentinel_ids:
            raise InputError(
                f"{feature} needs a model that was trained with data.protect, which this was not; "
                "fine-tune it with train.init_from and data.protect=all"
            )

    def source_prefix(self, language: str | None) -> list[int]:
        """Return what starts a source that is to be translated into that language."""
        if not self.language_ids:
            return []
        if (index := self.language_ids.get((language or "").lower())) is None:
            known = " and ".join(self.language_ids)
            problem = f"not into {language}" if language else "so choose one, with --to"
            raise InputError(f"this model translates into {known}, {problem}")
        return [index]

    def encode_sources(self, sources: Sequence[Masked], language: str | None) -> list[list[int]]:
        """Return each source's ids, without an end marker. A blank one has none."""
        prefix = self.source_prefix(language)
        encoded = self._encode(self.vocabulary, sources, [range(len(x.spans)) for x in sources])
        return [prefix + ids if ids else ids for ids in encoded]

    def encode_pairs(
        self, pairs: Sequence[tuple[str, str]], language: str | None
    ) -> tuple[list[list[int]], list[list[int]]]:
        """Return the ids of the sources and of the targets, with sentinels for what they share."""
        if not self.sentinel_ids and not self.language_ids and not self._spaces:
            encode = self.vocabulary.encode
            return encode([source for source, _ in pairs]), encode([target for _, target in pairs])
        masked = [self.finder.mask_pair(*pair, len(self.sentinel_ids)) for pair in pairs]
        sources = self.encode_sources([source for source, _, _ in masked], language)
        targets, orders = [x for _, x, _ in masked], [order for _, _, order in masked]
        return sources, self._encode(self.target_vocabulary, targets, orders, self._spaces)

    def decode(self, ids: Sequence[int], source: Masked) -> Masked:
        """Turn ids into text, with the source's span for each sentinel."""
        if not source.spans and not self._spaces:
            return Masked(self.vocabulary.decode(ids))
        assert isinstance(self.vocabulary, Subwords)
        text = ""
        for is_sentinel, run in groupby(ids, self.sentinel_ids.__contains__):
            tokens = list(run)
            text += MARK * len(tokens) if is_sentinel else self.vocabulary.decode_fragment(tokens)
        numbers = [self.sentinel_ids.index(token) for token in ids if token in self.sentinel_ids]
        return Masked(spaced(text, self._spaces), [source.spans[number] for number in numbers])

    def _encode(
        self,
        vocabulary: Tokenizer,
        texts: Sequence[Masked],
        orders: Sequence[Sequence[int]],
        spaces: str = "",
    ) -> list[list[int]]:
        """`orders` gives, for each text, the number of each mark's sentinel. `spaces` are kept."""
        are_plain = [not x.spans and not any(y in x.text.strip() for y in spaces) for x in texts]
        lines = [x.text if is_plain else "" for x, is_plain in zip(texts, are_plain, strict=True)]
        encoded = vocabulary.encode(lines)
        for ids, text, order, is_plain in zip(encoded, texts, orders, are_plain, strict=True):
            if not is_plain:
                assert isinstance(vocabulary, Subwords)
                line = f" {spaced(text.text, spaces)}"
                first, *fragments = line.split(MARK) if text.spans else [line]
                ids += vocabulary.encode_fragment(first)
                for number, fragment in zip(order, fragments, strict=True):
                    ids += [self.sentinel_ids[number], *vocabulary.encode_fragment(fragment)]
        return encoded
