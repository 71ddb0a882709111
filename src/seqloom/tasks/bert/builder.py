"""Building BERT for pre-training."""

from functools import cached_property
from pathlib import Path

import numpy as np

from seqloom.data import dataset
from seqloom.data.cache import cached
from seqloom.data.sequences import with_progress
from seqloom.errors import InputError, log
from seqloom.tasks.bert.assets import BertAssets
from seqloom.tasks.bert.corpus import MaskedText
from seqloom.tasks.bert.documents import Documents, Shards
from seqloom.tasks.bert.loaded import MaskedLanguageModel
from seqloom.tasks.bert.model import Bert
from seqloom.tasks.bert.settings import BertSettings
from seqloom.tasks.bert.showcase import show_guesses
from seqloom.tasks.bert.task import PretrainingTask
from seqloom.tasks.bert.wordpiece import WordPieces
from seqloom.tasks.builder import Builder, Bundle
from seqloom.tasks.showcase import Showcase


class BertBuilder(Builder[BertSettings, BertAssets, Bert]):
    settings_class = BertSettings
    loaded_class = MaskedLanguageModel
    exports = {"transformers": "seqloom.tasks.bert.to_transformers"}
    headlines = {"masked_accuracy": "masked accuracy"}

    def learn_assets(self) -> BertAssets:
        return self.adapt_assets(BertAssets(self._learn_tokenizer()))

    def load_assets(self, folder: Path) -> BertAssets:
        return BertAssets.load(folder)

    def adapt_assets(self, assets: BertAssets) -> BertAssets:
        """Count the tokens' frequencies anew, on the text that will be trained on."""
        text, _ = self._training_text(assets.tokenizer, hold_out=not self.settings.data.valid)
        return BertAssets.counted_on(text, assets.tokenizer)

    def read(self, assets: BertAssets, path: str) -> MaskedText:
        text = Shards(path, self.settings.data).encode(assets.tokenizer)
        return self._masked_text(text, assets, seed=None)

    def read_training(
        self, assets: BertAssets, hold_out: bool
    ) -> tuple[MaskedText, MaskedText | None]:
        text, held_out = self._training_text(assets.tokenizer, hold_out)
        train = self._masked_text(text, assets, self.settings.train.seed)
        documents = len(text.documents) - 1
        sentences = text.documents[-1]
        if self.settings.data.next_sentence and documents in (1, sentences):
            log.warning(
                "%s is one document, or has one sentence in each, so the next-sentence task "
                "teaches nothing; see data.layout and data.next_sentence",
                self.training_path,
            )
        return train, self._masked_text(held_out, assets, seed=None) if held_out else None

    def make_model(self, assets: BertAssets) -> Bert:
        return Bert(len(assets.tokenizer), self.settings.model, self.settings.data.next_sentence)

    def make_task(self, model: Bert, assets: BertAssets) -> PretrainingTask:
        return PretrainingTask(model)

    def showcase(self, bundle: Bundle, dataset: MaskedText) -> Showcase:
        return show_guesses(bundle, dataset)

    @cached_property
    def _training_shards(self) -> Shards:
        return Shards(self.training_path, self.settings.data)

    def _learn_tokenizer(self) -> WordPieces:
        vocab = self.settings.vocab
        if vocab.file:
            return WordPieces.read(Path(vocab.file), vocab.lower_case)
        shards = self._training_shards

        def build(folder: Path) -> None:
            lines = with_progress(
                (text for _, text in shards.sentences()), "Learning the vocabulary"
            )
            WordPieces.learn(lines, vocab.size, vocab.lower_case).save(folder)

        folder = cached(["wordpiece", vocab.size, vocab.lower_case, shards.origin], build)
        return WordPieces.read(folder / "tokenizer.json")

    def _training_text(
        self, tokenizer: WordPieces, hold_out: bool
    ) -> tuple[Documents, Documents | None]:
        """Return the text to train on and, if asked, its last sentences for validation."""
        text = self._training_shards.encode(tokenizer)
        if not hold_out:
            return text, None
        count = len(text.sentences) - 1
        training, _ = dataset.hold_out(count, "sentences", most=5000, runs=1)
        return text.between(0, len(training)), text.between(len(training), count)

    def _masked_text(self, text: Documents, assets: BertAssets, seed: int | None) -> MaskedText:
        counts = text.counts(len(assets.tokenizer))
        if not np.delete(counts, assets.tokenizer.special_ids).any():
            raise InputError(f"{text.shards.path} has no word that the vocabulary knows")
        return MaskedText(text, assets, self.settings, seed)
