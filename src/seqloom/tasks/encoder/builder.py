"""What building a model involves for every task that puts a trained encoder to use."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import torch

from seqloom.pretrained.adapters import add_lora
from seqloom.pretrained.stock import runs_packed
from seqloom.pretrained.tuning import (
    Shape,
    bytes_of_data,
    is_english,
    narrow_frozen,
    require_room_to_tune,
    tuning_for,
)
from seqloom.runs.weights import inherit, weights_of
from seqloom.settings.schema import Flat
from seqloom.tasks.builder import Bundle, C, TextBuilder, extend_tokenizer
from seqloom.tasks.encoder.assets import EncoderAssets
from seqloom.tasks.encoder.settings import TunedSettings
from seqloom.tasks.encoder.stock import Encoder
from seqloom.tasks.encoder.vocabulary import make_tokenizer

S = TypeVar("S", bound=TunedSettings)
A = TypeVar("A", bound=EncoderAssets)
M = TypeVar("M", bound=Encoder)

ENCODER_TASKS = ("bert", "classify", "tag", "embed")

_MINUTES_FOR_A_LARGE_START = 3


class EncoderBuilder(TextBuilder[S, A, M, C], Generic[S, A, M, C]):
    exports = {
        "transformers": "seqloom.tasks.encoder.exchange.to_transformers",
        "onnx": "seqloom.tasks.encoder.exchange.to_onnx",
    }
    is_on_hub = True
    starts_from = ENCODER_TASKS
    enough_data = 5000, "tokens"

    @classmethod
    def implied_by(cls, source: Bundle, chosen: Flat) -> Flat:
        model, config = source.settings.model, source.assets.config
        shape = Shape(model.layers, model.width, model.ffn, len(source.assets.tokenizer))
        implied = tuning_for(shape, chosen, data_bytes=bytes_of_data(chosen))
        return implied | ({} if not config or runs_packed(config) else {"batch.mixed": False})

    @abstractmethod
    def training_lines(self) -> Iterator[str]: ...

    @abstractmethod
    def assets_with(self, encoder: EncoderAssets, source: EncoderAssets | None) -> A:
        """Add to the tokenizer and the origin what the task learns from its training data."""

    def learn_assets(self) -> A:
        tokenizer = make_tokenizer(self.settings.vocab, self.training_origin, self.training_lines)
        return self.assets_with(EncoderAssets(tokenizer), None)

    def adapt_assets(self, assets: Any) -> A:
        size = self.settings.vocab.size
        tokenizer = extend_tokenizer(assets.tokenizer, self.training_lines(), size)
        return self.assets_with(EncoderAssets(tokenizer, origin=assets.origin), assets)

    def with_words_as_set(self, model: M) -> M:
        model.get_submodule(model.words).requires_grad_(not self.settings.train.freeze_words)
        return model

    @torch.no_grad()
    def inherit(self, bundle: Bundle, source: Bundle) -> None:
        inherit_encoder(bundle.model, source.model)
        train = self.settings.train
        words = bundle.model.get_submodule(bundle.model.words).weight
        old, new = words.tensor_split([len(source.assets.tokenizer)])
        if len(new) and (train.freeze_words or train.tune == "lora"):  # they must differ at once
            generator = torch.Generator().manual_seed(train.seed)
            new += torch.randn(new.shape, generator=generator) * old.std()

    def add_adapters(self, model: M) -> None:
        settings = self.settings
        for part in model.parts if settings.train.tune == "lora" else ():
            add_lora(model.get_submodule(part), settings.lora.rank, settings.train.seed)
        if settings.train.precision not in ("float32", "float64"):
            narrow_frozen(model)
        require_room_to_tune(model)

    def suggest_start(self) -> str:
        """A large start is behind a small one until it has had enough updates."""
        if is_english(self.training_lines()):
            return "sentence-transformers/all-MiniLM-L6-v2"
        has_time = (
            self.settings.train.minutes or _MINUTES_FOR_A_LARGE_START
        ) >= _MINUTES_FOR_A_LARGE_START
        if has_time and self.settings.task != "embed":
            return "FacebookAI/xlm-roberta-base"
        return "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def inherit_encoder(model: Encoder, source: Encoder) -> None:
    for part in model.parts:
        inherit(*(weights_of(x.get_submodule(part)) for x in (model, source)))
