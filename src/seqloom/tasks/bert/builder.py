"""Building BERT for pre-training."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import nn

from seqloom.data.arrays import Indices
from seqloom.data.dataset import Dataset
from seqloom.data.findings import Finding, find_tables_among
from seqloom.data.holding_out import Split, hold_out_as_format_1
from seqloom.errors import InputError, log
from seqloom.runs.outcome import Baseline
from seqloom.tasks.bert.assets import BertAssets
from seqloom.tasks.bert.corpus import MaskedText
from seqloom.tasks.bert.documents import Documents, Shards
from seqloom.tasks.bert.loaded import MaskedLanguageModel
from seqloom.tasks.bert.model import Bert
from seqloom.tasks.bert.settings import BertSettings
from seqloom.tasks.bert.showcase import show_guesses
from seqloom.tasks.bert.sizes import BYTES_PER_TOKEN, SIZES
from seqloom.tasks.bert.task import PretrainingTask
from seqloom.tasks.bert.vocabulary import make_tokenizer
from seqloom.tasks.bert.wordpiece import WordPieces
from seqloom.tasks.builder import Builder, Bundle, extend_tokenizer
from seqloom.tasks.showcase import Showcase
from seqloom.tasks.sizing import Extent

_MOST_HELD_OUT = 5000


class BertBuilder(Builder[BertSettings, BertAssets, Bert]):
    settings_class = BertSettings
    loaded_class = MaskedLanguageModel
    exports = {"transformers": "seqloom.tasks.bert.to_transformers"}
    headlines = {"masked_accuracy": "masked accuracy"}
    baselines = (
        Baseline(
            "mask_only_loss", "loss at masks", "unigram_loss", "the tokens' frequencies", False
        ),
    )
    enough_data = 100_000, "tokens"
    sizes = SIZES
    is_on_hub = True

    def measure_corpus(self) -> Extent:
        return Extent.of_text(self._training_shards.bytes_of(self._training_items), BYTES_PER_TOKEN)

    def learn_assets(self) -> BertAssets:
        origin = self._training_shards.origin(self._training_items)
        return self.assets_with(make_tokenizer(self.settings.vocab, origin, self._training_lines))

    def adapt_assets(self, assets: BertAssets) -> BertAssets:
        assets.warn_of_untrained_heads()
        size = self.settings.vocab.size
        return self.assets_with(extend_tokenizer(assets.tokenizer, self._training_lines(), size))

    def assets_with(self, tokenizer: WordPieces) -> BertAssets:
        """Count the tokens' frequencies in the text that will be trained on."""
        text = self._training_shards.encode(tokenizer, self._training_items)
        return BertAssets.counted_on(text, tokenizer)

    def load_assets(self, folder: Path) -> BertAssets:
        return BertAssets.load(folder)

    def read(self, assets: BertAssets, paths: Sequence[str]) -> MaskedText:
        text = Shards(paths, self.settings.data).encode(assets.tokenizer)
        return self._masked_text(text, assets, seed=None)

    def read_training(self, assets: BertAssets) -> tuple[MaskedText, MaskedText | None]:
        text, held_out = self._training_text(assets.tokenizer)
        train = self._masked_text(text, assets, self.settings.train.seed)
        documents = len(text.documents) - 1
        sentences = text.documents[-1]
        if self.settings.data.next_sentence and documents in (1, sentences):
            log.warning(
                "%s is one document, or has one sentence in each, so the next-sentence task "
                "teaches nothing; see data.layout and data.next_sentence",
                self._training_shards.name,
            )
        return train, self._masked_text(held_out, assets, seed=None) if held_out else None

    def find_misread(self, datasets: Iterable[Dataset]) -> list[Finding]:
        data = self.settings.data
        return find_tables_among(datasets, data.encoding, data.field)

    def make_model(self, assets: BertAssets) -> Bert:
        model = Bert(len(assets.tokenizer), self.settings.model, self.settings.data.next_sentence)
        if self.settings.model.unigram_start and assets.surprisals is not None:
            model.masked_lm.output.bias = nn.Parameter(torch.tensor(-assets.surprisals).float())
        return model

    def make_task(self, model: Bert, assets: BertAssets) -> PretrainingTask:
        assets.warn_of_untrained_heads()
        return PretrainingTask(model)

    def showcase(self, bundle: Bundle, dataset: MaskedText) -> Showcase:
        return show_guesses(bundle, dataset)

    @cached_property
    def _training_shards(self) -> Shards:
        return Shards(self.training_paths, self.settings.data)

    @cached_property
    def _split(self) -> Split | None:
        """Hold out one run of sentences, at each corpus's end, so that its documents stay whole."""
        return self.split(self._training_shards.index, "sentences", most=_MOST_HELD_OUT, runs=1)

    @property
    def _training_items(self) -> Indices | None:
        return self._split.training if self._split else None

    def _training_lines(self) -> Iterator[str]:
        return (text for _, text in self._training_shards.examples(self._training_items))

    def _training_text(self, tokenizer: WordPieces) -> tuple[Documents, Documents | None]:
        shards = self._training_shards
        if self.settings.data.valid:
            return shards.encode(tokenizer), None
        if self.is_format_1:  # it counted only the sentences that the tokenizer gave ids
            text = shards.encode(tokenizer)
            count = len(text.sentences) - 1
            split = hold_out_as_format_1(count, "sentences", most=_MOST_HELD_OUT, runs=1)
            cut = len(split.training)
            return text.between(0, cut), text.between(cut, count)
        assert self._split is not None
        training = shards.encode(tokenizer, self._split.training)
        return training, shards.encode(tokenizer, self._split.held_out)

    def _masked_text(self, text: Documents, assets: BertAssets, seed: int | None) -> MaskedText:
        counts = text.counts(len(assets.tokenizer))
        if not np.delete(counts, assets.tokenizer.special_ids).any():
            raise InputError(f"{text.shards.name} has no word that the vocabulary knows")
        return MaskedText(text, assets, self.settings, seed)
