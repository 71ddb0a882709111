"""Building the translation models. Their one asset is the tokenizer, which both sides share."""

from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

import numpy as np

from seqloom.data import dataset
from seqloom.data.arrays import Indices
from seqloom.data.tokenizers import KINDS, Tokenizer, learn_tokenizer
from seqloom.errors import InputError, first_few, log
from seqloom.tasks.builder import Builder, Bundle
from seqloom.tasks.showcase import Showcase
from seqloom.tasks.translation.corpus import Pairs
from seqloom.tasks.translation.gnmt import GNMT
from seqloom.tasks.translation.loaded import Translator
from seqloom.tasks.translation.model import EncoderDecoder
from seqloom.tasks.translation.parallel_text import EncodedPairs, ParallelText
from seqloom.tasks.translation.settings import (
    PAIR_LIMIT,
    GNMTSettings,
    TransformerSettings,
    TranslationSettings,
)
from seqloom.tasks.translation.showcase import show_translations
from seqloom.tasks.translation.task import TranslationTask
from seqloom.tasks.translation.transformer import Transformer


class TranslationBuilder(Builder[TranslationSettings, Tokenizer, EncoderDecoder]):
    """Builds either model. A subclass names the model's class and its settings."""

    model_class: ClassVar[type[EncoderDecoder]]
    loaded_class = Translator
    headlines = {"bleu": "BLEU", "perplexity": "perplexity"}

    def learn_assets(self) -> Tokenizer:
        text = ParallelText(self.training_path, self.settings.data)
        vocab = self.settings.vocab
        return learn_tokenizer(vocab.kind, vocab.size, text.origin, lambda: _both_sides(text))

    def load_assets(self, folder: Path) -> Tokenizer:
        return KINDS[self.settings.vocab.kind].load(folder)

    def read(self, assets: Tokenizer, path: str) -> Pairs:
        encoded = ParallelText(path, self.settings.data).encode(assets)
        too_long = encoded.line_numbers[encoded.lengths.max(1) > PAIR_LIMIT + 1]
        if len(too_long):
            raise InputError(
                f"{path}, line {first_few(too_long.tolist())}: "
                f"longer than {PAIR_LIMIT:,} tokens; split it up"
            )
        pairs = self._pairs(encoded, np.arange(len(encoded.source)), seed=None)
        _ = pairs.references  # read now, so that a faulty further one is named before training
        return pairs

    def read_training(self, assets: Tokenizer, hold_out: bool) -> tuple[Pairs, Pairs | None]:
        encoded = ParallelText(self.training_path, self.settings.data).encode(assets)
        items = self._usable(encoded)
        valid = None
        if hold_out:
            training, held_out = dataset.hold_out(len(items), "pairs", most=1000)
            valid = self._pairs(encoded, items[held_out], seed=None)
            items = items[training]
        return self._pairs(encoded, items, self.settings.train.seed), valid

    def make_model(self, assets: Tokenizer) -> EncoderDecoder:
        return self.model_class(len(assets), self.settings.model)

    def make_task(self, model: EncoderDecoder, assets: Tokenizer) -> TranslationTask:
        return TranslationTask(model, assets, self.settings)

    def showcase(self, bundle: Bundle, dataset: Pairs) -> Showcase:
        return show_translations(bundle, dataset)

    def _usable(self, encoded: EncodedPairs) -> Indices:
        """Find the pairs that can be trained on, and warn of the others."""
        path = encoded.text.path
        limit = self.settings.data.max_length
        lengths = encoded.lengths - 1  # without the end markers
        is_blank = lengths.min(1) == 0
        is_long = lengths.max(1) > limit
        faults = {"a blank side": is_blank, f"more than data.max_length={limit} tokens": is_long}
        for fault, has_it in faults.items():
            if count := has_it.sum():
                lines = first_few(encoded.line_numbers[has_it].tolist())
                log.warning("%s: left out %d pairs with %s (lines %s)", path, count, fault, lines)
        items = np.flatnonzero(~is_blank & ~is_long)
        if not len(items):
            raise InputError(f"{path}: every pair is blank or longer than data.max_length={limit}")
        return items

    def _pairs(self, encoded: EncodedPairs, items: Indices, seed: int | None) -> Pairs:
        return Pairs(encoded, items, self.model_class.layout, self.settings.batch, seed)


class TransformerBuilder(TranslationBuilder):
    settings_class = TransformerSettings
    model_class = Transformer
    exports = {"ctranslate2": "seqloom.tasks.translation.to_ctranslate2"}


class GNMTBuilder(TranslationBuilder):
    settings_class = GNMTSettings
    model_class = GNMT


def _both_sides(text: ParallelText) -> Iterator[str]:
    """Read the lines that the tokenizer is learned from."""
    has_text = False
    for _, source, target in text.pairs():
        has_text = has_text or bool(source.strip())
        # A large corpus is sampled at an even stride, which must not meet one side only.
        yield from (source, target) if len(source) % 2 else (target, source)
    if not has_text:
        raise InputError(f"{text.files[0]} holds no text")
