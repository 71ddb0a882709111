"""Building the translation models. Their one asset is the tokenizer, which both sides share."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import ClassVar

import numpy as np

from seqloom.data.cache import cached
from seqloom.data.dataset import Splits
from seqloom.data.findings import Finding
from seqloom.data.holding_out import HoldingOut
from seqloom.data.layout import Indices
from seqloom.data.tokenizers import KINDS, learn_tokenizer
from seqloom.errors import InputError, log, refuse
from seqloom.runs.outcome import Baseline
from seqloom.settings.data import as_paths
from seqloom.settings.schema import Flat
from seqloom.tasks.builder import Bundle, TextBuilder, extend_tokenizer
from seqloom.tasks.samples import Samples
from seqloom.tasks.sizing import CorpusSize
from seqloom.tasks.translation.corpus.augmentation import Augmenter
from seqloom.tasks.translation.corpus.lexicon import Lexicon
from seqloom.tasks.translation.corpus.pairs import Guide, Pairs
from seqloom.tasks.translation.corpus.parallel_text import (
    EncodedPairs,
    ParallelText,
    find_copies,
    find_slip,
)
from seqloom.tasks.translation.loaded import Translator, show_translations
from seqloom.tasks.translation.models.base import EncoderDecoder
from seqloom.tasks.translation.models.gnmt import GNMT
from seqloom.tasks.translation.models.transformer import Transformer
from seqloom.tasks.translation.settings import (
    PAIR_LIMIT,
    SIZES,
    GNMTSettings,
    TransformerSettings,
    TranslationSettings,
    epochs_between_validations,
    for_few_pairs,
)
from seqloom.tasks.translation.task import TranslationTask
from seqloom.tasks.translation.text.span_rules import SpanRules, current_span_rules
from seqloom.tasks.translation.text.spans import MARK, SpanFinder
from seqloom.tasks.translation.text.statistics import CorpusStatistics
from seqloom.tasks.translation.text.tokenizer import SENTINELS, PairTokenizer, completed

_CHARACTERS_A_TOKEN = 4
_MEASURED_PAIRS = 10_000


class TranslationBuilder(
    TextBuilder[TranslationSettings, PairTokenizer, EncoderDecoder, ParallelText]
):
    """Builds either model. A subclass names the model's class and its settings."""

    model_class: ClassVar[type[EncoderDecoder]]
    loaded_class = Translator
    headlines = {"bleu": "BLEU", "perplexity": "perplexity"}
    baselines = (Baseline("bleu", "BLEU", "copy_bleu", "copying the source", True),)
    enough_data = 30_000, "target tokens"
    holding_out = HoldingOut("pairs", most=1000)

    def learn_assets(self) -> PairTokenizer:
        vocab = self.settings.vocab
        data = self.settings.data
        statistics = self._learn_statistics()
        rules = current_span_rules()
        kind = "subwords or bytes" if vocab.bytes else vocab.kind
        origin = [self.training_origin, data.protect, vars(rules)]
        lines = partial(self._training_lines, rules, statistics)
        vocabulary = completed(learn_tokenizer(kind, vocab.size, origin, lines), data, statistics)
        return PairTokenizer(vocabulary, rules, statistics, data.protect)

    def adapt_assets(self, assets: PairTokenizer) -> PairTokenizer:
        data = self.settings.data
        statistics = assets.statistics.followed_by(self._learn_statistics())
        lines = self._training_lines(assets.rules, statistics)
        vocabulary = extend_tokenizer(assets.vocabulary, lines, self.settings.vocab.size)
        vocabulary = completed(vocabulary, data, statistics)
        return PairTokenizer(vocabulary, assets.rules, statistics, data.protect)

    def load_assets(self, folder: Path) -> PairTokenizer:
        vocabulary = KINDS[self.settings.vocab.kind].load(folder)
        rules, statistics = SpanRules.load(folder), CorpusStatistics.load(folder)
        return PairTokenizer(vocabulary, rules, statistics, self.settings.data.protect)

    def open(self, paths: Sequence[str]) -> ParallelText:
        return ParallelText(paths, self.settings.data)

    def read(self, assets: PairTokenizer, paths: Sequence[str]) -> Pairs:
        text = self.open(paths)
        encoded = text.encode(assets)
        too_long = np.flatnonzero(encoded.lengths.max(1) > PAIR_LIMIT + 1)
        if len(too_long):
            raise InputError(
                f"{text.name}, {text.name_lines(too_long)}: "
                f"longer than {PAIR_LIMIT:,} tokens; split it up"
            )
        pairs = self._pairs(encoded, np.arange(len(encoded.source)))
        _ = pairs.references  # read now, so that a faulty further one is named before training
        return pairs

    def read_training(self, assets: PairTokenizer) -> tuple[Pairs, Pairs | None]:
        encoded = self.training_text.encode(assets)
        usable = self._usable(encoded)
        if not self.split:
            return self._training_pairs(encoded, usable), None
        training = np.intersect1d(usable, self.split.training)
        held_out = np.intersect1d(usable, self.split.held_out)
        if not len(training) or not len(held_out):
            raise InputError(
                f"{encoded.text.name}: too few pairs are within data.max_length to hold some out; "
                "raise it, or give data.valid"
            )
        return self._training_pairs(encoded, training), self._pairs(encoded, held_out)

    def findings(self, splits: Splits) -> list[Finding]:
        found = super().findings(splits)
        texts = {pairs.encoded.text: pairs.encoded for pairs in splits.in_words().values()}
        for encoded in texts.values():
            found += [*find_slip(encoded), *find_copies(encoded)]
        return found

    def make_model(self, assets: PairTokenizer) -> EncoderDecoder:
        return self.model_class(len(assets), self.settings.model)

    def make_task(self, model: EncoderDecoder, assets: PairTokenizer) -> TranslationTask:
        return TranslationTask(model, assets, self.settings)

    def samples(self, bundle: Bundle, dataset: Pairs) -> Samples:
        return show_translations(bundle, dataset)

    @cached_property
    def training_text(self) -> ParallelText:
        data = self.settings.data
        text = self.open(self.training_paths)
        present = {part.data.target for part in text.parts}
        refuse(
            f"{text.name} has nothing in {one.target}, which data.target names"
            for one in data.for_each_target()
            if one.target not in present
        )
        return text

    def _learn_statistics(self) -> CorpusStatistics:
        stated = zip(*(part.stated_languages() for part in self.training_text.parts), strict=True)
        source, target = (next(filter(None, codes), "") for codes in stated)
        return replace(self._measure_statistics(), source_language=source, target_language=target)

    def _measure_statistics(self) -> CorpusStatistics:
        text = self.training_text
        items = self.training_items
        language = self.settings.data.source
        longest = _CHARACTERS_A_TOKEN * self.settings.data.max_length  # the model sees no others

        def build(folder: Path) -> None:
            sample = text.examples(items[:: len(items) // _MEASURED_PAIRS + 1])
            CorpusStatistics.learn(sample, language, longest).save(folder)

        key = ["statistics and spaces", text.origin(items), language, longest]
        measured = CorpusStatistics.load(cached(key, build))
        if not self.settings.data.protect and not self.settings.decode.split:
            return CorpusStatistics(spaces=measured.spaces)  # nothing would use the rest
        return measured

    def _training_lines(self, rules: SpanRules, statistics: CorpusStatistics) -> Iterator[str]:
        """Read the lines that the vocabulary is learned from, without the spans that pass it by."""
        finder = SpanFinder(self.settings.data.protect, rules, statistics)
        for source, target in self.training_text.examples(self.training_items):
            if self.settings.data.protect:
                sides = finder.mask_pair(source, target, len(SENTINELS))[:2]
                source, target = (side.text.replace(MARK, " ") for side in sides)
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

    def _pairs(self, encoded: EncodedPairs, items: Indices) -> Pairs:
        return Pairs(encoded, items, self.model_class.layout, self.settings.batch)

    def _training_pairs(self, encoded: EncodedPairs, items: Indices) -> Pairs:
        train = self.settings.train
        lexicon = cache(partial(Lexicon.of, encoded, items))
        augment = guide = None
        if self.settings.data.protect or train.subword_dropout:
            augment = Augmenter(encoded.tokenizer, lexicon, train)
        if train.guided_alignment:
            guide = Guide(lexicon(), train.guided_epochs or math.inf)
        layout = self.model_class.layout
        return Pairs(encoded, items, layout, self.settings.batch, train.seed, augment, guide)


class TransformerBuilder(TranslationBuilder):
    settings_class = TransformerSettings
    model_class = Transformer
    exports = {"ctranslate2": "seqloom.tasks.translation.to_ctranslate2"}
    sizes = SIZES
    bytes_per_token = 8  # of both sides together

    def choose_size(self, corpus: CorpusSize, ranks: int) -> Flat:
        size = super().choose_size(corpus, ranks)
        data = self.settings.data
        if self.settings.vocab.bytes:  # without them, a small vocabulary cannot write all the text
            size |= for_few_pairs(corpus.examples)
        if data.valid:
            with suppress(InputError):  # `read_splits` names it, with the faults of the other files
                valid = self.open(as_paths(data.valid)).bytes_of().sum()
                share = valid / self.training_text.bytes_of().sum()
                size["train.validate_epochs"] = epochs_between_validations(share)
        return size

    def make_model(self, assets: PairTokenizer) -> EncoderDecoder:
        model = super().make_model(assets)
        if self.settings.train.guided_alignment:
            assert isinstance(model, Transformer)
            model.start_as_copier()
        return model


class GNMTBuilder(TranslationBuilder):
    settings_class = GNMTSettings
    model_class = GNMT
