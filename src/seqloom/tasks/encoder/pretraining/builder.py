"""Building BERT for pre-training."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from seqloom.data.dataset import Dataset
from seqloom.data.findings import Finding, find_tables_among
from seqloom.data.holding_out import HoldingOut
from seqloom.errors import InputError, log
from seqloom.runs.outcome import Baseline
from seqloom.tasks.builder import Bundle, TextBuilder, extend_tokenizer
from seqloom.tasks.encoder.assets import EncoderAssets
from seqloom.tasks.encoder.builder import ENCODER_TASKS, EncoderBuilder, inherit_encoder
from seqloom.tasks.encoder.pretraining.corpus import MaskedText
from seqloom.tasks.encoder.pretraining.documents import BertAssets, DocumentCorpora, Documents
from seqloom.tasks.encoder.pretraining.loaded import MaskedLanguageModel, show_guesses
from seqloom.tasks.encoder.pretraining.task import Bert, PretrainingTask
from seqloom.tasks.encoder.settings import SIZES, BertSettings
from seqloom.tasks.encoder.vocabulary import Folding, make_tokenizer
from seqloom.tasks.encoder.wordpiece import WordPieces
from seqloom.tasks.samples import Samples


class BertBuilder(TextBuilder[BertSettings, BertAssets, Bert, DocumentCorpora]):
    settings_class = BertSettings
    loaded_class = MaskedLanguageModel
    exports = EncoderBuilder.exports
    headlines = {"masked_accuracy": "masked accuracy"}
    baselines = (
        Baseline(
            "mask_only_loss", "loss at masks", "unigram_loss", "the tokens' frequencies", False
        ),
    )
    enough_data = 100_000, "tokens"
    sizes = SIZES
    is_on_hub = True
    starts_from = ENCODER_TASKS
    bytes_per_token = 4
    holding_out = HoldingOut("sentences", most=5000, runs=1)  # so that documents stay whole

    def open(self, paths: Sequence[str]) -> DocumentCorpora:
        return DocumentCorpora(paths, self.settings.data, Folding.of(self.settings.vocab))

    def learn_assets(self) -> BertAssets:
        vocab = self.settings.vocab
        return self._assets_with(make_tokenizer(vocab, self.training_origin, self._training_lines))

    def adapt_assets(self, assets: EncoderAssets) -> BertAssets:
        if assets.config:
            raise InputError(
                f"train.init_from is a {assets.config['model_type']} model, and pre-training is "
                "only for BERT; it can be the start of classify, tag and embed"
            )
        if isinstance(assets, BertAssets):
            assets.warn_of_untrained_heads()
        size = self.settings.vocab.size
        tokenizer = extend_tokenizer(assets.tokenizer, self._training_lines(), size)
        return replace(self._assets_with(tokenizer), origin=assets.origin)

    def inherit(self, bundle: Bundle, source: Bundle) -> None:
        if isinstance(source.model, Bert):
            super().inherit(bundle, source)
        else:
            inherit_encoder(bundle.model, source.model)

    def load_assets(self, folder: Path) -> BertAssets:
        return BertAssets.load(folder)

    def read(self, assets: BertAssets, paths: Sequence[str]) -> MaskedText:
        text = self.open(paths).encode(assets.tokenizer)
        return self._masked_text(text, assets, seed=None)

    def read_training(self, assets: BertAssets) -> tuple[MaskedText, MaskedText | None]:
        text = self.training_text.encode(assets.tokenizer, self.training_items)
        train = self._masked_text(text, assets, self.settings.train.seed)
        documents = len(text.documents) - 1
        sentences = text.documents[-1]
        if self.settings.data.next_sentence and documents in (1, sentences):
            log.warning(
                "%s is one document, or has one sentence in each, so the next-sentence task "
                "teaches nothing; see data.layout and data.next_sentence",
                self.training_text.name,
            )
        if not self.split:
            return train, None
        held_out = self.training_text.encode(assets.tokenizer, self.split.held_out)
        return train, self._masked_text(held_out, assets, seed=None)

    def find_misread(self, datasets: Iterable[Dataset]) -> list[Finding]:
        return find_tables_among(datasets, self.settings.data.encoding)

    def make_model(self, assets: BertAssets) -> Bert:
        model = Bert(len(assets.tokenizer), self.settings.model, self.settings.data.next_sentence)
        if self.settings.model.unigram_start and assets.surprisals is not None:
            model.masked_lm.output.bias = nn.Parameter(torch.tensor(-assets.surprisals).float())
        return model

    def make_task(self, model: Bert, assets: BertAssets) -> PretrainingTask:
        assets.warn_of_untrained_heads()
        return PretrainingTask(model)

    def samples(self, bundle: Bundle, dataset: MaskedText) -> Samples:
        return show_guesses(bundle, dataset)

    def _assets_with(self, tokenizer: WordPieces) -> BertAssets:
        """Count the tokens' frequencies in the text that will be trained on."""
        text = self.training_text.encode(tokenizer, self.training_items)
        counts = text.counts(len(tokenizer)) + 0.5
        counts[tokenizer.special_ids] = 0.5  # they are never targets, so they get no real share
        return BertAssets(tokenizer, np.log(counts.sum() / counts))

    def _training_lines(self) -> Iterator[str]:
        return (text for _, text in self.training_text.examples(self.training_items))

    def _masked_text(self, text: Documents, assets: BertAssets, seed: int | None) -> MaskedText:
        counts = text.counts(len(assets.tokenizer))
        if not counts[assets.tokenizer.is_ordinary].any():
            raise InputError(f"{text.corpora.name} has no word that the vocabulary knows")
        return MaskedText(text, assets, self.settings, seed)
