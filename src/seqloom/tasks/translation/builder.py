"""Building the translation models. Their one asset is the tokenizer, which both sides share."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np

from seqloom.data.arrays import Indices
from seqloom.data.holding_out import Split, hold_out_as_format_1
from seqloom.data.tokenizers import KINDS, Tokenizer, learn_tokenizer
from seqloom.errors import InputError, log
from seqloom.tasks.builder import Builder, Bundle, extend_tokenizer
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

_MOST_HELD_OUT = 1000


class TranslationBuilder(Builder[TranslationSettings, Tokenizer, EncoderDecoder]):
    """Builds either model. A subclass names the model's class and its settings."""

    model_class: ClassVar[type[EncoderDecoder]]
    loaded_class = Translator
    headlines = {"bleu": "BLEU", "perplexity": "perplexity"}

    def learn_assets(self) -> Tokenizer:
        vocab = self.settings.vocab
        origin = self._training_text.origin(self._training_items)
        return learn_tokenizer(vocab.kind, vocab.size, origin, self._training_lines)

    def adapt_assets(self, assets: Tokenizer) -> Tokenizer:
        return extend_tokenizer(assets, self._training_lines(), self.settings.vocab.size)

    def load_assets(self, folder: Path) -> Tokenizer:
        return KINDS[self.settings.vocab.kind].load(folder)

    def read(self, assets: Tokenizer, paths: Sequence[str]) -> Pairs:
        text = ParallelText(paths, self.settings.data, self.is_format_1)
        encoded = text.encode(assets)
        too_long = np.flatnonzero(encoded.lengths.max(1) > PAIR_LIMIT + 1)
        if len(too_long):
            raise InputError(
                f"{text.name}, {text.name_lines(too_long)}: "
                f"longer than {PAIR_LIMIT:,} tokens; split it up"
            )
        pairs = self._pairs(encoded, np.arange(len(encoded.source)), seed=None)
        _ = pairs.references  # read now, so that a faulty further one is named before training
        return pairs

    def read_training(self, assets: Tokenizer) -> tuple[Pairs, Pairs | None]:
        encoded = self._training_text.encode(assets)
        usable = self._usable(encoded)
        seed = self.settings.train.seed
        if self.settings.data.valid:
            return self._pairs(encoded, usable, seed), None
        if self.is_format_1:  # it chose among the usable pairs, which the tokenizer decides
            split = hold_out_as_format_1(len(usable), "pairs", most=_MOST_HELD_OUT)
            training = usable[split.training]
            held_out = usable[split.held_out]
        else:
            assert self._split is not None
            training = np.intersect1d(usable, self._split.training)
            held_out = np.intersect1d(usable, self._split.held_out)
        if not len(training) or not len(held_out):
            raise InputError(
                f"{encoded.text.name}: too few pairs are within data.max_length to hold some out; "
                "raise it, or give data.valid"
            )
        return self._pairs(encoded, training, seed), self._pairs(encoded, held_out, seed=None)

    def make_model(self, assets: Tokenizer) -> EncoderDecoder:
        return self.model_class(len(assets), self.settings.model)

    def make_task(self, model: EncoderDecoder, assets: Tokenizer) -> TranslationTask:
        return TranslationTask(model, assets, self.settings)

    def showcase(self, bundle: Bundle, dataset: Pairs) -> Showcase:
        return show_translations(bundle, dataset)

    @cached_property
    def _training_text(self) -> ParallelText:
        return ParallelText(self.training_paths, self.settings.data, self.is_format_1)

    @cached_property
    def _split(self) -> Split | None:
        return self.split(self._training_text.index, "pairs", most=_MOST_HELD_OUT)

    @property
    def _training_items(self) -> Indices | None:
        return self._split.training if self._split else None

    def _training_lines(self) -> Iterator[str]:
        """Read the lines that the tokenizer is learned from."""
        for source, target in self._training_text.examples(self._training_items):
            # A large corpus is sampled at an even stride, which must not meet one side only.
            yield from (source, target) if len(source) % 2 else (target, source)

    def _usable(self, encoded: EncodedPairs) -> Indices:
        """Find the pairs that can be trained on, and warn of the others."""
        path = encoded.text.name
        limit = self.settings.data.max_length
        lengths = encoded.lengths - 1  # without the end markers
        is_blank = lengths.min(1) == 0
        is_long = lengths.max(1) > limit
        faults = {"a blank side": is_blank, f"more than data.max_length={limit} tokens": is_long}
        for fault, has_it in faults.items():
            if count := has_it.sum():
                lines = encoded.text.name_lines(np.flatnonzero(has_it))
                log.warning("%s: left out %d pairs with %s (%s)", path, count, fault, lines)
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
