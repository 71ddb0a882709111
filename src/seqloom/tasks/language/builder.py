"""Building language models. Their one asset is the tokenizer."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from seqloom.data.arrays import Indices
from seqloom.data.corpora import TextCorpora
from seqloom.data.dataset import Dataset
from seqloom.data.findings import Finding, find_tables_among
from seqloom.data.holding_out import Split
from seqloom.data.tokenizers import KINDS, Tokenizer, learn_tokenizer
from seqloom.runs.outcome import Baseline
from seqloom.settings.schema import Flat
from seqloom.tasks.builder import Builder, Bundle, extend_tokenizer
from seqloom.tasks.language.character_models import BaselineModel, HierarchicalModel
from seqloom.tasks.language.corpus import TokenStream
from seqloom.tasks.language.loaded import (
    PICTURED_CHARACTERS,
    CharacterLanguageModel,
    LanguageModel,
)
from seqloom.tasks.language.settings import CharacterSettings, LanguageSettings, WordSettings
from seqloom.tasks.language.sizes import BYTES_PER_WORD, WORD_SIZES
from seqloom.tasks.language.task import CharacterTask, HierarchicalTask, LanguageTask, SampledTask
from seqloom.tasks.language.text import EncodedText, LineRules, encode_text, open_text
from seqloom.tasks.language.word_model import WordModel
from seqloom.tasks.showcase import Showcase
from seqloom.tasks.sizing import Extent

S = TypeVar("S", bound=LanguageSettings)


class LanguageBuilder(Builder[S, Tokenizer, Any]):
    """Does what is the same for all of them."""

    tokenizer_kind: ClassVar[str]
    baselines = (Baseline("loss", "loss", "unigram_loss", "the tokens' frequencies", False),)

    @abstractmethod
    def line_rules(self, field: str) -> LineRules: ...

    @abstractmethod
    def make_dataset(self, text: EncodedText, seed: int | None) -> Dataset:
        """Batch a text for training with that seed or, without one, for evaluation."""

    def learn_assets(self) -> Tokenizer:
        origin = self._training_text.origin(self._training_items)
        size = self.settings.vocab.size
        return learn_tokenizer(self.tokenizer_kind, size, origin, self._training_lines)

    def adapt_assets(self, assets: Tokenizer) -> Tokenizer:
        return extend_tokenizer(assets, self._training_lines(), self.settings.vocab.size)

    def load_assets(self, folder: Path) -> Tokenizer:
        return KINDS[self.tokenizer_kind].load(folder)

    def read(self, assets: Tokenizer, paths: Sequence[str]) -> Dataset:
        return self.make_dataset(encode_text(self._open(paths), assets), seed=None)

    def read_training(self, assets: Tokenizer) -> tuple[Dataset, Dataset | None]:
        text = encode_text(self._training_text, assets)
        valid = None
        if split := self._split:
            valid = self.make_dataset(text.select(split.held_out), seed=None)
            text = text.select(split.training)
        return self.make_dataset(text, self.settings.train.seed), valid

    def showcase(self, bundle: Bundle, dataset: Any) -> Showcase:
        model = self.loaded_class(bundle)
        samples = [(model.generate(temperature=0.8, seed=seed),) for seed in range(3)]
        return Showcase(("Sampled text",), samples)

    def find_misread(self, datasets: Iterable[Dataset]) -> list[Finding]:
        data = self.settings.data
        return find_tables_among(datasets, data.encoding, data.field)

    def _open(self, paths: Sequence[str]) -> TextCorpora[str]:
        field = "" if self.is_format_1 else self.settings.data.field
        return open_text(paths, self.line_rules(field))

    @cached_property
    def _training_text(self) -> TextCorpora[str]:
        return self._open(self.training_paths)

    @cached_property
    def _split(self) -> Split | None:
        """Hold out runs from all through the text, as its end alone would be one subject."""
        return self.split(self._training_text.index, "lines", most=5000, runs=20)

    @property
    def _training_items(self) -> Indices | None:
        return self._split.training if self._split else None

    def _training_lines(self) -> Iterator[str]:
        return self._training_text.examples(self._training_items)


class WordBuilder(LanguageBuilder[WordSettings]):
    settings_class = WordSettings
    loaded_class = LanguageModel
    exports = {"onnx": "seqloom.tasks.language.to_onnx"}
    headlines = {"perplexity": "perplexity"}
    tokenizer_kind = "words"
    sizes = WORD_SIZES

    @classmethod
    def suit_recipe(cls, recipe: Flat, overrides: Flat) -> Flat:
        """Sampling takes the vocabulary's order for the words' frequencies, which these upset."""
        if overrides.get("train.init_from") or overrides.get("data.weights"):
            return {key: value for key, value in recipe.items() if key != "train.sampled_words"}
        return recipe

    def measure_corpus(self) -> Extent:
        return Extent.of_text(self._training_text.bytes_of(self._training_items), BYTES_PER_WORD)

    def line_rules(self, field: str) -> LineRules:
        return LineRules(self.settings.data.encoding, field, strip=False, skip_blank=True)

    def make_dataset(self, text: EncodedText, seed: int | None) -> TokenStream:
        return TokenStream(text, self.settings.batch, seed)

    def make_model(self, assets: Tokenizer) -> WordModel:
        return WordModel(len(assets), self.settings.model)

    def make_task(self, model: WordModel, assets: Tokenizer) -> LanguageTask:
        sampled = self.settings.train.sampled_words
        return SampledTask(model, sampled) if 0 < sampled < len(assets) else LanguageTask(model)


class CharacterBuilder(LanguageBuilder[CharacterSettings]):
    settings_class = CharacterSettings
    loaded_class = CharacterLanguageModel
    headlines = {"bits_per_character": "bits per character"}
    tokenizer_kind = "characters"

    def line_rules(self, field: str) -> LineRules:
        data = self.settings.data
        return LineRules(data.encoding, field, strip=data.strip, skip_blank=False)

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

    def showcase(self, bundle: Bundle, dataset: TokenStream) -> Showcase:
        showcase = super().showcase(bundle, dataset)
        if not self.settings.model.has_boundaries:
            return showcase
        lines = bundle.assets.decode(dataset.ids[:2000].tolist()).split("\n")
        longest = max(lines, key=len)[:PICTURED_CHARACTERS] or " "
        (segmentation,) = CharacterLanguageModel(bundle).segment([longest])
        return replace(showcase, picture=segmentation.picture())
