"""Building language models. Their one asset is the tokenizer."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from seqloom.data.corpora import TextCorpora
from seqloom.data.dataset import Dataset
from seqloom.data.findings import Finding, find_tables_among
from seqloom.data.holding_out import HoldingOut
from seqloom.data.tokenizers import KINDS, Tokenizer, learn_tokenizer
from seqloom.runs.outcome import Baseline
from seqloom.tasks.builder import Bundle, TextBuilder, extend_tokenizer
from seqloom.tasks.language.character_models import BaselineModel, HierarchicalModel
from seqloom.tasks.language.corpus import TokenStream
from seqloom.tasks.language.loaded import PICTURED_CHARACTERS, CharacterLanguageModel, LanguageModel
from seqloom.tasks.language.settings import (
    WORD_SIZES,
    CharacterSettings,
    LanguageSettings,
    WordSettings,
)
from seqloom.tasks.language.task import CharacterTask, HierarchicalTask, SampledTask, WordTask
from seqloom.tasks.language.text import EncodedText, encode_text, open_text
from seqloom.tasks.language.word_model import WordModel
from seqloom.tasks.samples import Samples

S = TypeVar("S", bound=LanguageSettings)


class LanguageBuilder(TextBuilder[S, Tokenizer, Any, TextCorpora[str]]):
    """Reads lines of text. A subclass chooses the tokens, the batches and the model."""

    tokenizer_kind: ClassVar[str]
    baselines = (Baseline("loss", "loss", "unigram_loss", "the tokens' frequencies", False),)
    holding_out = HoldingOut("lines", most=5000, runs=20)  # the end alone would be one subject

    @abstractmethod
    def make_dataset(self, text: EncodedText, seed: int | None) -> Dataset:
        """Batch a text for training with that seed or, without one, for evaluation."""

    def learn_assets(self) -> Tokenizer:
        size = self.settings.vocab.size
        return learn_tokenizer(
            self.tokenizer_kind, size, self.training_origin, self._training_lines
        )

    def adapt_assets(self, assets: Tokenizer) -> Tokenizer:
        return extend_tokenizer(assets, self._training_lines(), self.settings.vocab.size)

    def load_assets(self, folder: Path) -> Tokenizer:
        return KINDS[self.tokenizer_kind].load(folder)

    def read(self, assets: Tokenizer, paths: Sequence[str]) -> Dataset:
        return self._read_text(self.open(paths), assets)

    def read_training(self, assets: Tokenizer) -> tuple[Dataset, Dataset | None]:
        text = encode_text(self.training_text, assets)
        valid = None
        if split := self.split:
            valid = self.make_dataset(text.select(split.held_out), seed=None)
            text = text.select(split.training)
        return self.make_dataset(text, self.settings.train.seed), valid

    def samples(self, bundle: Bundle, dataset: Any) -> Samples:
        model = self.loaded_class(bundle)
        samples = [(model.generate(temperature=0.8, seed=seed),) for seed in range(3)]
        return Samples(("Sampled text",), samples)

    def find_misread(self, datasets: Iterable[Dataset]) -> list[Finding]:
        return find_tables_among(datasets, self.settings.data.encoding)

    def open(self, paths: Sequence[str]) -> TextCorpora[str]:
        return open_text(paths, self.settings.data)

    def _read_text(self, corpora: TextCorpora[str], assets: Tokenizer) -> Dataset:
        return self.make_dataset(encode_text(corpora, assets), seed=None)

    def _training_lines(self) -> Iterator[str]:
        return self.training_text.examples(self.training_items)


class WordBuilder(LanguageBuilder[WordSettings]):
    settings_class = WordSettings
    loaded_class = LanguageModel
    exports = {"onnx": "seqloom.tasks.language.to_onnx"}
    headlines = {"perplexity": "perplexity"}
    tokenizer_kind = "words"
    sizes = WORD_SIZES
    bytes_per_token = 5.5

    def open(self, paths: Sequence[str]) -> TextCorpora[str]:
        return open_text(paths, self.settings.data, skip_blank=True)

    def make_dataset(self, text: EncodedText, seed: int | None) -> TokenStream:
        return TokenStream(text, self.settings.batch, seed)

    def make_model(self, assets: Tokenizer) -> WordModel:
        return WordModel(len(assets), self.settings.model)

    def make_task(self, model: WordModel, assets: Tokenizer) -> WordTask:
        sampled, decoding = self.settings.train.sampled_words, self.settings.decode
        if 0 < sampled < len(assets):
            return SampledTask(model, decoding, sampled)
        return WordTask(model, decoding)


class CharacterBuilder(LanguageBuilder[CharacterSettings]):
    settings_class = CharacterSettings
    loaded_class = CharacterLanguageModel
    headlines = {"bits_per_character": "bits per character"}
    tokenizer_kind = "characters"

    def open(self, paths: Sequence[str]) -> TextCorpora[str]:
        return open_text(paths, self.settings.data, strip=self.settings.data.strip)

    def make_dataset(self, text: EncodedText, seed: int | None) -> TokenStream:
        return TokenStream(text, self.settings.batch, seed)

    def make_model(self, assets: Tokenizer) -> HierarchicalModel | BaselineModel:
        kind = HierarchicalModel if self.settings.model.cell == "hmlstm" else BaselineModel
        return kind(len(assets), self.settings.model)

    def make_task(
        self, model: HierarchicalModel | BaselineModel, assets: Tokenizer
    ) -> CharacterTask:
        if isinstance(model, HierarchicalModel):
            return HierarchicalTask(model, self.settings.model)
        return CharacterTask(model)

    def samples(self, bundle: Bundle, dataset: TokenStream) -> Samples:
        samples = super().samples(bundle, dataset)
        if not self.settings.model.has_boundaries:
            return samples
        lines = bundle.assets.decode(dataset.ids[:2000].tolist()).split("\n")
        longest = max(lines, key=len)[:PICTURED_CHARACTERS] or " "
        (segmentation,) = CharacterLanguageModel(bundle).segment([longest])
        return replace(samples, picture=segmentation.picture())
