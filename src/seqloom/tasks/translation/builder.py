"""Building the translation models. Their one asset is the tokenizer, which both sides share."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from seqloom.data.cache import cached
from seqloom.data.dataset import Splits
from seqloom.data.findings import Finding
from seqloom.data.holding_out import HoldingOut, Split
from seqloom.data.layout import Indices
from seqloom.data.tokenizers import KINDS, learn_tokenizer
from seqloom.errors import InputError, log, refuse
from seqloom.formats.languages import code_of
from seqloom.nn.layers import Embedding, OutputProjection
from seqloom.pretrained.adapters import add_lora
from seqloom.pretrained.tuning import require_room_to_tune
from seqloom.runs.outcome import Baseline
from seqloom.runs.weights import inherit, weights_of
from seqloom.settings.data import as_paths
from seqloom.settings.schema import Flat
from seqloom.tasks.builder import Bundle, TextBuilder, extend_tokenizer
from seqloom.tasks.samples import Samples
from seqloom.tasks.sizing import CorpusSize
from seqloom.tasks.translation.corpus.augmentation import Augmenter
from seqloom.tasks.translation.corpus.corrections import (
    RehearsedPairs,
    implied_by_corrections,
    rehearsal_for,
)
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
from seqloom.tasks.translation.published.model import PublishedTransformer
from seqloom.tasks.translation.published.tokenizer import Heritage, PublishedTokenizer
from seqloom.tasks.translation.published.tuning import implied_by_published, with_new_rows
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
from seqloom.tasks.translation.text.masks import MARK
from seqloom.tasks.translation.text.rehearsal import Rehearsal
from seqloom.tasks.translation.text.span_rules import SpanRules, current_span_rules
from seqloom.tasks.translation.text.statistics import CorpusStatistics
from seqloom.tasks.translation.text.tokenizer import SENTINELS, PairTokenizer, completed

_CHARACTERS_A_TOKEN = 4
_MEASURED_PAIRS = 10_000
_CORRECTING_RATE = 0.003
_CORRECTING_EPOCHS = 12
"""For a published model, which learns them sooner."""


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

    @classmethod
    def implied_by(cls, source: Bundle, chosen: Flat) -> Flat:
        if not isinstance(source.assets, PublishedTokenizer):
            corrections = implied_by_corrections(source, chosen)
            return corrections and corrections | {"optimizer.lr": _CORRECTING_RATE}
        architecture = source.assets.heritage.architecture
        implied = implied_by_published(source.settings.model, architecture, chosen)
        if architecture.is_tuned or "train.corrections" in chosen:
            corrections = implied_by_corrections(source, chosen)
            return implied | (corrections and corrections | {"train.epochs": _CORRECTING_EPOCHS})
        return implied

    def learn_assets(self) -> PairTokenizer:
        vocab = self.settings.vocab
        data = self.settings.data
        if self._is_published:
            raise InputError("model.positions=published needs a published model in train.init_from")
        statistics = self._learn_statistics()
        rules = current_span_rules()
        kind = "subwords or bytes" if vocab.bytes else vocab.kind
        origin = [self.training_origin, data.protect, data.patterns, vars(rules)]
        lines = partial(self._training_lines, rules, statistics)
        vocabulary = completed(learn_tokenizer(kind, vocab.size, origin, lines), data, statistics)
        return PairTokenizer(vocabulary, rules, statistics, data.protect, data.patterns or ())

    def adapt_assets(self, assets: PairTokenizer) -> PairTokenizer:
        data = self.settings.data
        statistics = assets.statistics.followed_by(
            self._learn_statistics(), are_few=self.settings.train.corrections
        )
        rules = assets.rules.covering(data.protect)
        lines = self._training_lines(rules, statistics)
        vocabulary = extend_tokenizer(assets.vocabulary, lines, self.settings.vocab.size)
        if isinstance(assets, PublishedTokenizer):
            characters = [*vocabulary.symbols[len(assets) :], *statistics.spaces]
            statistics = replace(
                statistics,
                source_language=data.source or statistics.source_language,
                target_language=""
                if data.targets[1:]
                else data.target or statistics.target_language,
            )
            return PublishedTokenizer(
                assets.heritage.tuned_for(characters), rules, statistics, data
            )
        vocabulary = completed(vocabulary, data, statistics)
        return PairTokenizer(vocabulary, rules, statistics, data.protect, data.patterns or ())

    def assets_from(self, source: Bundle) -> PairTokenizer:
        assets = self.adapt_assets(source.assets)
        if self.settings.train.corrections:
            assets.rehearsal = rehearsal_for(self.training_text, source)
        return assets

    def load_assets(self, folder: Path) -> PairTokenizer:
        data = self.settings.data
        rules, statistics = SpanRules.load(folder), CorpusStatistics.load(folder)
        assets: PairTokenizer
        if self._is_published:
            assets = PublishedTokenizer(Heritage.load(folder), rules, statistics, data)
        else:
            vocabulary = KINDS[self.settings.vocab.kind].load(folder)
            assets = PairTokenizer(vocabulary, rules, statistics, data.protect, data.patterns or ())
        if self.settings.train.corrections:
            assets.rehearsal = Rehearsal.load(folder)
        return assets

    def save_for_run(self, assets: PairTokenizer, folder: Path) -> None:
        super().save_for_run(assets, folder)
        if assets.rehearsal:
            assets.rehearsal.save(folder)

    def inherit(self, bundle: Bundle, source: Bundle) -> None:
        live, weights = weights_of(bundle.model), weights_of(source.model)
        if self._is_published:
            weights = with_new_rows(weights, live, bundle.assets, len(source.assets))
        inherit(live, weights)

    def add_adapters(self, model: EncoderDecoder) -> None:
        train = self.settings.train
        if train.tune == "lora":
            add_lora(model, self.settings.lora.rank, train.seed)
        for layer in model.modules():
            if train.freeze_words and isinstance(layer, Embedding | OutputProjection):
                layer.requires_grad_(False)
        require_room_to_tune(model)

    @cached_property
    def split(self) -> Split | None:
        """Every correction is to be learned."""
        return None if self.settings.train.corrections else super().split

    @property
    def _is_published(self) -> bool:
        return getattr(self.settings.model, "positions", "") == "published"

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
        if self.settings.train.corrections and not self.settings.data.valid:
            return self._training_pairs(encoded, usable), self._pairs(encoded, usable)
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
        if self.settings.train.corrections and not self.settings.data.valid:
            found = [finding for finding in found if finding["kind"] != "overlap"]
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

        key = ["corpus statistics", text.origin(items), language, longest]
        measured = CorpusStatistics.load(cached(key, build))
        if not self.settings.data.protect and not self.settings.decode.split:
            return CorpusStatistics(spaces=measured.spaces)  # nothing would use the rest
        return measured

    def _training_lines(self, rules: SpanRules, statistics: CorpusStatistics) -> Iterator[str]:
        """Read the lines that the vocabulary is learned from, without the spans that pass it by."""
        data = self.settings.data
        finder = rules.finder(data.protect, statistics, data.patterns or ())
        for source, target in self.training_text.examples(self.training_items):
            if data.protect:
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
        parts = (
            encoded,
            items,
            self.model_class.layout,
            self.settings.batch,
            train.seed,
            augment,
            guide,
        )
        if not (rehearsal := encoded.tokenizer.rehearsal):
            return Pairs(*parts)
        pairs = RehearsedPairs(*parts)
        pairs.rehearse(rehearsal.earlier, self.settings.data.max_length)
        return pairs


class TransformerBuilder(TranslationBuilder):
    settings_class = TransformerSettings
    model_class = Transformer
    exports = {"ctranslate2": "seqloom.tasks.translation.to_ctranslate2"}
    sizes = SIZES
    bytes_per_token = 8  # of both sides together
    is_on_hub = True

    def suggest_start(self) -> str:
        """T5 is small, and knows three pairs of languages."""
        data, stated = self.settings.data, self._learn_statistics()
        source = code_of(data.source or stated.source_language or "en")
        target = code_of(data.target or stated.target_language)
        if source == "en" and target in ("de", "fr", "ro"):
            return "google-t5/t5-small"
        return ""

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
        if isinstance(assets, PublishedTokenizer):
            shape: Any = self.settings.model
            return PublishedTransformer(len(assets), shape, assets.heritage.architecture)
        model = super().make_model(assets)
        if self.settings.train.guided_alignment:
            assert isinstance(model, Transformer)
            model.start_as_copier()
        return model


class GNMTBuilder(TranslationBuilder):
    settings_class = GNMTSettings
    model_class = GNMT
