"""Building the translation models. Their one asset is the tokenizer, which both sides share."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import ClassVar

import numpy as np

from seqloom.data.arrays import Indices
from seqloom.data.cache import cached
from seqloom.data.dataset import Splits
from seqloom.data.findings import Finding
from seqloom.data.holding_out import Split, hold_out_as_format_1
from seqloom.data.tokenizers import KINDS, Tokenizer, learn_tokenizer
from seqloom.errors import InputError, log, refuse
from seqloom.runs.outcome import Baseline
from seqloom.settings.data import as_paths
from seqloom.settings.schema import Flat
from seqloom.tasks.builder import Builder, Bundle, extend_tokenizer
from seqloom.tasks.showcase import Showcase
from seqloom.tasks.sizing import Extent
from seqloom.tasks.translation.augmentation import Augmenter
from seqloom.tasks.translation.corpus import Guide, Pairs
from seqloom.tasks.translation.findings import find_copies, find_slip
from seqloom.tasks.translation.gnmt import GNMT
from seqloom.tasks.translation.habits import Habits
from seqloom.tasks.translation.lexicon import Lexicon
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
from seqloom.tasks.translation.sizes import (
    BYTES_PER_TOKEN,
    SIZES,
    epochs_between_validations,
    for_few_pairs,
)
from seqloom.tasks.translation.spans import MARK, SpanFinder
from seqloom.tasks.translation.task import TranslationTask
from seqloom.tasks.translation.tokenizer import SENTINELS, PairTokenizer, with_control_tokens
from seqloom.tasks.translation.transformer import Transformer

_MOST_HELD_OUT = 1000
_CHARACTERS_A_TOKEN = 4
_HABIT_PAIRS = 10_000


class TranslationBuilder(Builder[TranslationSettings, PairTokenizer, EncoderDecoder]):
    """Builds either model. A subclass names the model's class and its settings."""

    model_class: ClassVar[type[EncoderDecoder]]
    loaded_class = Translator
    headlines = {"bleu": "BLEU", "perplexity": "perplexity"}
    baselines = (Baseline("bleu", "BLEU", "copy_bleu", "copying the source", True),)
    enough_data = 30_000, "target tokens"

    def learn_assets(self) -> PairTokenizer:
        vocab = self.settings.vocab
        data = self.settings.data
        habits = self._learn_habits()
        kind = "subwords or bytes" if vocab.bytes else vocab.kind
        origin = [self._training_text.origin(self._training_items), data.protect]
        vocabulary = learn_tokenizer(
            kind, vocab.size, origin, partial(self._training_lines, habits)
        )
        return self._tokenizer(with_control_tokens(vocabulary, data), habits)

    def adapt_assets(self, assets: PairTokenizer) -> PairTokenizer:
        data = self.settings.data
        habits = assets.habits.followed_by(self._learn_habits())
        lines = self._training_lines(habits)
        vocabulary = extend_tokenizer(assets.vocabulary, lines, self.settings.vocab.size)
        return self._tokenizer(with_control_tokens(vocabulary, data), habits)

    def load_assets(self, folder: Path) -> PairTokenizer:
        vocabulary = KINDS[self.settings.vocab.kind].load(folder)
        return self._tokenizer(vocabulary, Habits.load(folder))

    def read(self, assets: PairTokenizer, paths: Sequence[str]) -> Pairs:
        text = ParallelText(paths, self.settings.data, self.is_format_1)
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
        encoded = self._training_text.encode(assets)
        usable = self._usable(encoded)
        if self.settings.data.valid:
            return self._training_pairs(encoded, usable), None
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

    def showcase(self, bundle: Bundle, dataset: Pairs) -> Showcase:
        return show_translations(bundle, dataset)

    @cached_property
    def _training_text(self) -> ParallelText:
        data = self.settings.data
        text = ParallelText(self.training_paths, data, self.is_format_1)
        present = {part.data.target for part in text.parts}
        refuse(
            f"{text.name} has nothing in {one.target}, which data.target names"
            for one in data.for_each_target()
            if one.target not in present
        )
        return text

    @cached_property
    def _split(self) -> Split | None:
        return self.split(self._training_text.index, "pairs", most=_MOST_HELD_OUT)

    @property
    def _training_items(self) -> Indices | None:
        return self._split.training if self._split else None

    def _tokenizer(self, vocabulary: Tokenizer, habits: Habits) -> PairTokenizer:
        return PairTokenizer(vocabulary, habits, self.settings.data.protect)

    def _learn_habits(self) -> Habits:
        stated = zip(*(part.stated_languages() for part in self._training_text.parts), strict=True)
        source, target = (next(filter(None, codes), "") for codes in stated)
        languages = {"source_language": source, "target_language": target}
        return self._measure_habits().model_copy(update=languages)

    def _measure_habits(self) -> Habits:
        if not self.settings.data.protect and not self.settings.decode.split:
            return Habits()  # nothing would use them
        text = self._training_text
        items = text.index.select(self._training_items).items
        language = self.settings.data.source
        longest = _CHARACTERS_A_TOKEN * self.settings.data.max_length  # the model sees no others

        def build(folder: Path) -> None:
            sample = text.examples(items[:: len(items) // _HABIT_PAIRS + 1])
            Habits.learn(sample, language, longest).save(folder)

        return Habits.load(cached(["habits", text.origin(items), language, longest], build))

    def _training_lines(self, habits: Habits) -> Iterator[str]:
        """Read the lines that the vocabulary is learned from, without the spans that pass it by."""
        finder = SpanFinder(self.settings.data.protect, habits)
        for source, target in self._training_text.examples(self._training_items):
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

    def measure_corpus(self) -> Extent:
        return Extent.of_text(self._training_text.bytes_of(self._training_items), BYTES_PER_TOKEN)

    def choose_size(self, corpus: Extent, ranks: int) -> Flat:
        size = super().choose_size(corpus, ranks)
        data = self.settings.data
        if self.settings.vocab.bytes:  # without them, a small vocabulary cannot write all the text
            size |= for_few_pairs(corpus.examples)
        if data.valid:
            with suppress(InputError):  # `read_splits` names it, with the faults of the other files
                valid = ParallelText(as_paths(data.valid), data).bytes_of().sum()
                share = valid / self._training_text.bytes_of().sum()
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
