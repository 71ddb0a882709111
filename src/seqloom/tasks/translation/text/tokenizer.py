"""From text to a translation model's ids and back, with sentinels in the place of spans."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

from seqloom.data.tokenizers import Subwords, Tokenizer
from seqloom.errors import InputError
from seqloom.formats.text import single_spaced
from seqloom.tasks.translation.settings import PairDataSettings
from seqloom.tasks.translation.text.span_rules import SpanRules
from seqloom.tasks.translation.text.spans import MARK, Masked, SpanFinder
from seqloom.tasks.translation.text.statistics import CorpusStatistics

SENTINELS = [f"<span:{number}>" for number in range(1, 17)]
"""The tokens that stand for a passage's spans, in the order of its source."""

_TO = "<to:"


def with_control_tokens(vocabulary: Tokenizer, data: PairDataSettings) -> Tokenizer:
    """Give a vocabulary the sentinels and the languages' tokens that it needs and lacks."""
    if not isinstance(vocabulary, Subwords):
        return vocabulary
    names = list(SENTINELS) if data.protect else []
    if len(data.targets) > 1 or _language_ids(vocabulary.controls):
        names += [f"{_TO}{language.lower()}>" for language in data.targets]
    return vocabulary.with_controls(names)


def _language_ids(controls: Mapping[str, int]) -> dict[str, int]:
    return {name[len(_TO) : -1]: index for name, index in controls.items() if name.startswith(_TO)}


class PairTokenizer:
    """A vocabulary that both sides share, with the spans that pass by it and the target's token."""

    def __init__(
        self,
        vocabulary: Tokenizer,
        rules: SpanRules,
        statistics: CorpusStatistics,
        protected: Sequence[str],
    ) -> None:
        self.vocabulary = vocabulary
        self.rules = rules
        self.statistics = statistics
        self.finder = SpanFinder(protected, rules, statistics)
        self.identity = [vocabulary.identity, vars(rules), vars(statistics), list(protected)]
        """All that decides the ids of a text, as a key for the cache."""
        self.symbols = vocabulary.symbols
        self.end_id = vocabulary.end_id
        self.unknown_id = vocabulary.unknown_id

        controls = vocabulary.controls if isinstance(vocabulary, Subwords) else {}
        self.unwritable_ids = vocabulary.unwritable_ids if isinstance(vocabulary, Subwords) else []
        self.sentinel_ids = [controls[name] for name in SENTINELS if name in controls]
        self.language_ids = _language_ids(controls)
        """For a model of several target languages, the token that starts a source for each."""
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
        encoded = self._encode(sources, [range(len(source.spans)) for source in sources])
        return [prefix + ids if ids else ids for ids in encoded]

    def encode_pairs(
        self, pairs: Sequence[tuple[str, str]], language: str | None
    ) -> tuple[list[list[int]], list[list[int]]]:
        """Return the ids of the sources and of the targets, with sentinels for what they share."""
        if not self.sentinel_ids and not self.language_ids:
            encode = self.vocabulary.encode
            return encode([source for source, _ in pairs]), encode([target for _, target in pairs])
        masked = [self.finder.mask_pair(*pair, len(self.sentinel_ids)) for pair in pairs]
        sources = self.encode_sources([source for source, _, _ in masked], language)
        return sources, self._encode([x for _, x, _ in masked], [order for _, _, order in masked])

    def decode(self, ids: Sequence[int], source: Masked) -> Masked:
        """Turn ids into text, with the source's span for each sentinel."""
        if not source.spans:
            return Masked(self.vocabulary.decode(ids))
        assert isinstance(self.vocabulary, Subwords)
        text = ""
        for is_sentinel, run in groupby(ids, self.sentinel_ids.__contains__):
            tokens = list(run)
            text += MARK * len(tokens) if is_sentinel else self.vocabulary.decode_fragment(tokens)
        numbers = [self.sentinel_ids.index(token) for token in ids if token in self.sentinel_ids]
        return Masked(single_spaced(text), [source.spans[number] for number in numbers])

    def _encode(self, texts: Sequence[Masked], orders: Sequence[Sequence[int]]) -> list[list[int]]:
        """`orders` gives, for each text, the number of each mark's sentinel."""
        encoded = self.vocabulary.encode(["" if text.spans else text.text for text in texts])
        for ids, text, order in zip(encoded, texts, orders, strict=True):
            if text.spans:
                assert isinstance(self.vocabulary, Subwords)
                first, *fragments = f" {single_spaced(text.text)}".split(MARK)
                ids += self.vocabulary.encode_fragment(first)
                for number, fragment in zip(order, fragments, strict=True):
                    ids += [self.sentinel_ids[number], *self.vocabulary.encode_fragment(fragment)]
        return encoded
