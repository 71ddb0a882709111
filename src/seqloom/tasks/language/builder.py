"""Building the word and character language models. Their one asset is the tokenizer."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from seqloom.data.cache import digest
from seqloom.data.text import read_lines
from seqloom.data.tokenizers import KINDS, Tokenizer, learn_tokenizer
from seqloom.tasks.builder import Builder, Bundle
from seqloom.tasks.language.character_models import BaselineModel, HierarchicalModel
from seqloom.tasks.language.corpus import EncodedText, TokenStream, encode_text
from seqloom.tasks.language.loaded import (
    PICTURED_CHARACTERS,
    CharacterLanguageModel,
    LanguageModel,
)
from seqloom.tasks.language.settings import CharacterSettings, LanguageSettings, WordSettings
from seqloom.tasks.language.task import CharacterTask, HierarchicalTask, LanguageTask
from seqloom.tasks.language.word_model import WordModel
from seqloom.tasks.showcase import Showcase

S = TypeVar("S", bound=LanguageSettings)


class LanguageBuilder(Builder[S, Tokenizer, Any]):
    """Does what is the same for words and for characters."""

    tokenizer_kind: ClassVar[str]

    @abstractmethod
    def lines(self, path: str) -> Iterator[str]:
        """Read the lines of a file that the model is to predict."""

    def learn_assets(self) -> Tokenizer:
        path = self.training_path
        origin = [digest(path), self._reading_rules()]
        size = self.settings.vocab.size
        return learn_tokenizer(self.tokenizer_kind, size, origin, lambda: self.lines(path))

    def load_assets(self, folder: Path) -> Tokenizer:
        return KINDS[self.tokenizer_kind].load(folder)

    def read(self, assets: Tokenizer, path: str) -> TokenStream:
        return TokenStream(self._encode(assets, path), self.settings.batch, seed=None)

    def read_training(
        self, assets: Tokenizer, hold_out: bool
    ) -> tuple[TokenStream, TokenStream | None]:
        text = self._encode(assets, self.training_path)
        valid = None
        if hold_out:
            text, held_out = text.split()
            valid = TokenStream(held_out, self.settings.batch, seed=None)
        return TokenStream(text, self.settings.batch, self.settings.train.seed), valid

    def showcase(self, bundle: Bundle, dataset: TokenStream) -> Showcase:
        model = self.loaded_class(bundle)
        samples = [(model.generate(temperature=0.8, seed=seed),) for seed in range(3)]
        return Showcase(("Sampled text",), samples)

    def _encode(self, tokenizer: Tokenizer, path: str) -> EncodedText:
        return encode_text(self.lines(path), tokenizer, path, self._reading_rules())

    def _reading_rules(self) -> Any:
        """Return the settings that decide which lines a file gives."""
        return self.settings.data.model_dump(exclude={"train", "valid", "test"})


class WordBuilder(LanguageBuilder[WordSettings]):
    settings_class = WordSettings
    loaded_class = LanguageModel
    exports = {"onnx": "seqloom.tasks.language.to_onnx"}
    headlines = {"perplexity": "perplexity"}
    tokenizer_kind = "words"

    def lines(self, path: str) -> Iterator[str]:
        return filter(str.strip, read_lines(path, self.settings.data.encoding))

    def make_model(self, assets: Tokenizer) -> WordModel:
        return WordModel(len(assets), self.settings.model)

    def make_task(self, model: WordModel, assets: Tokenizer) -> LanguageTask:
        return LanguageTask(model)


class CharacterBuilder(LanguageBuilder[CharacterSettings]):
    settings_class = CharacterSettings
    loaded_class = CharacterLanguageModel
    headlines = {"bits_per_character": "bits per character"}
    tokenizer_kind = "characters"

    def lines(self, path: str) -> Iterator[str]:
        lines = read_lines(path, self.settings.data.encoding)
        return map(str.strip, lines) if self.settings.data.strip else lines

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
