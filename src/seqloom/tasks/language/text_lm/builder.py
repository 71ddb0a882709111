"""Building a `text-lm`: from nothing or from a published model, for text or for chats."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from seqloom.data.corpora import TextCorpora
from seqloom.data.dataset import Dataset
from seqloom.data.holding_out import HoldingOut, Split, hold_out
from seqloom.errors import InputError
from seqloom.formats.chats import holds_chats
from seqloom.formats.folders import find_files
from seqloom.pretrained.adapters import add_lora, merged, rank_of
from seqloom.pretrained.published import Origin
from seqloom.pretrained.tuning import is_english, require_room_to_tune, training_files
from seqloom.runs.weights import Weights, assign, inherit, weights_of
from seqloom.settings.data import as_paths
from seqloom.settings.schema import Flat
from seqloom.tasks.builder import Bundle, WithoutFilling
from seqloom.tasks.language.builder import LanguageBuilder
from seqloom.tasks.language.settings import TEXT_SIZES, TextDataSettings, TextSettings
from seqloom.tasks.language.text import EncodedText
from seqloom.tasks.language.text_lm.chats import ChatCorpora, Chats, EncodedChats
from seqloom.tasks.language.text_lm.loaded import TextLanguageModel
from seqloom.tasks.language.text_lm.model import TextModel
from seqloom.tasks.language.text_lm.published.model import PublishedModel
from seqloom.tasks.language.text_lm.published.tokenizer import PublishedTokenizer
from seqloom.tasks.language.text_lm.published.tuning import CONTEXT, implied_by_published, is_large
from seqloom.tasks.language.text_lm.task import OF_CHATS, TextTask
from seqloom.tasks.language.text_lm.tokenizer import TextTokenizer
from seqloom.tasks.language.text_lm.windows import PackedText
from seqloom.tasks.loaded import inference
from seqloom.tasks.samples import Samples
from seqloom.tasks.sizing import CorpusSize

_HELD_OUT_CHATS = HoldingOut("records", most=200)
_SHOWN_CHATS = 8
_SHOWN_CHARACTERS = 600


class TextLMBuilder(LanguageBuilder[TextSettings]):
    settings_class = TextSettings
    loaded_class = TextLanguageModel
    exports = {
        "transformers": "seqloom.tasks.language.text_lm.to_transformers",
        "gguf": "seqloom.tasks.language.text_lm.published.to_gguf",
    }
    headlines = {"bits_per_byte": "bits per byte"}
    tokenizer_kind = "byte pairs"
    sizes = TEXT_SIZES
    bytes_per_token = 4
    is_on_hub = True

    @classmethod
    def implied_by(cls, source: Bundle, chosen: Flat) -> Flat:
        has_chats = any(_is_read_as_chats(file, chosen) for file in training_files(chosen)[:1])
        implied: Flat = {"model.context": max(source.settings.model.context, CONTEXT * has_chats)}
        if rank := rank_of(weights_of(source.model)):
            implied["lora.rank"] = rank
        if not isinstance(source.assets, PublishedTokenizer):
            return implied
        return implied | implied_by_published(source.assets.architecture, chosen, has_chats)

    def choose_size(self, corpus: CorpusSize, ranks: int) -> Flat:
        size = super().choose_size(corpus, ranks)
        return size | {"model.context": CONTEXT} if self._has_chats else size

    def suggest_start(self) -> str:
        if not is_english(self._training_lines()):
            return "Qwen/Qwen2.5-0.5B-Instruct" if self._has_chats else "Qwen/Qwen2.5-0.5B"
        return "HuggingFaceTB/SmolLM2-135M" + "-Instruct" * self._has_chats

    def learn_assets(self) -> TextTokenizer:
        learned: Any = super().learn_assets()
        return TextTokenizer(learned.backend).tuned_for(self._has_chats)

    def adapt_assets(self, assets: Any) -> TextTokenizer:
        return assets.tuned_for(self._has_chats)

    def assets_from(self, source: Bundle) -> TextTokenizer:
        assets = self.adapt_assets(source.assets)
        train = self.settings.train
        if len(assets) > len(source.assets) and (train.tune == "lora" or train.freeze_words):
            raise InputError(
                "the start has no token that ends an answer, and could not learn one with frozen "
                "embeddings; set train.tune=all and train.freeze_words=false"
            )
        keeps_base = train.tune == "lora" and self._keeps_adapters_of(source)
        if isinstance(assets, PublishedTokenizer) and not keeps_base:
            assets.forget_base()
        return assets

    def load_assets(self, folder: Path) -> TextTokenizer:
        return (PublishedTokenizer if Origin.find(folder) else TextTokenizer).load(folder)

    def open(self, paths: Sequence[str]) -> TextCorpora[Any]:
        data, flat = self.settings.data, self.settings.flat()
        kinds = {_is_read_as_chats(file, flat): file for x in paths for file in find_files(x)}
        if len(kinds) > 1:
            raise InputError(
                f"{kinds[True]} has prompts with answers, and {kinds[False]} has not; "
                "give files of one kind"
            )
        return ChatCorpora(paths, data.encoding) if True in kinds else super().open(paths)

    def choose_held_out(self, examples: Any) -> Split:
        return hold_out(examples, _HELD_OUT_CHATS if self._has_chats else self.holding_out)

    def read(self, assets: Any, paths: Sequence[str]) -> Dataset:
        corpora = self.open(paths)
        if not isinstance(corpora, ChatCorpora):
            return self._read_text(corpora, assets)
        if assets.chat == TextTokenizer.chat:
            raise InputError(f"{corpora.name} has chats, and this model learns only text")
        encoded = EncodedChats(corpora, assets, assets.longest)
        return Chats(encoded, encoded.require_whole(), self.settings.batch, seed=None)

    def read_training(self, assets: Any) -> tuple[Dataset, Dataset | None]:
        corpora, settings = self.training_text, self.settings
        if (metric := settings.train.metric) in OF_CHATS:
            judged = self.open(as_paths(settings.data.valid)) if settings.data.valid else corpora
            if not isinstance(judged, ChatCorpora):
                raise InputError(f"train.metric={metric} needs prompts with answers to validate on")
        if not isinstance(corpora, ChatCorpora):
            return super().read_training(assets)
        encoded = EncodedChats(corpora, assets, settings.model.context)
        items, valid = encoded.usable(), None
        if split := self.split:
            items, held_out = (np.intersect1d(items, x) for x in (split.training, split.held_out))
            if not len(items) or not len(held_out):
                raise InputError(
                    f"{corpora.name}: too few records fit model.context to hold some out; "
                    "raise it, or give data.valid"
                )
            valid = Chats(encoded, held_out, settings.batch, seed=None)
        return Chats(encoded, items, settings.batch, settings.train.seed), valid

    def find_misread(self, datasets: Any) -> list[Any]:
        return super().find_misread(x for x in datasets if not isinstance(x, Chats))

    def make_dataset(self, text: EncodedText, seed: int | None) -> PackedText:
        return PackedText(text, self.settings.model.context, self.settings.batch, seed)

    def make_model(self, assets: Any) -> TextModel:
        if not isinstance(assets, PublishedTokenizer):
            return TextModel(len(assets), self.settings.model)
        if self.settings.model.context > assets.longest:
            raise InputError(f"model.context must be at most {assets.longest:,} for this model")
        with WithoutFilling():
            return PublishedModel(assets.architecture, self.settings.model).requires_grad_(False)

    def make_task(self, model: TextModel, assets: Any) -> TextTask:
        return TextTask(model, self.settings)

    def inherit(self, bundle: Bundle, source: Bundle) -> None:
        if isinstance(source.assets, PublishedTokenizer) and self.settings.train.tune == "lora":
            for weight in source.model.parameters() if is_large(source.assets.architecture) else ():
                if weight.dim() == 2 and not weight.requires_grad and weight.itemsize > 2:
                    weight.data = weight.data.bfloat16()
        weights = weights_of(source.model)
        weights = weights if self._keeps_adapters_of(source) else merged(weights)
        if isinstance(bundle.model, PublishedModel):
            self.restore(bundle.model, weights, "train.init_from")
        else:
            self._add_adapters_of(weights, bundle.model)
            inherit(weights_of(bundle.model), weights)

    def add_adapters(self, model: TextModel) -> None:
        train = self.settings.train
        if train.tune == "lora":
            if not rank_of(weights_of(model)):
                add_lora(model, self.settings.lora.rank, train.seed)
        else:
            words = {*model.embedding.parameters(), *model.output.parameters()}
            for weight in model.parameters():
                if not (weight.requires_grad or (train.freeze_words and weight in words)):
                    weight.data = weight.data.to(next(model.norm.parameters()).dtype, copy=True)
                weight.requires_grad_(not (train.freeze_words and weight in words))
        require_room_to_tune(model)

    def finished(self, model: TextModel) -> Weights:
        """Adapters stay apart. Merged, they would be rounded away or double the model's size."""
        return weights_of(model)

    def restore(self, model: TextModel, weights: Weights, origin: object) -> None:
        self._add_adapters_of(weights, model)
        live = weights_of(model)
        is_narrow = isinstance(model, PublishedModel) and self.settings.train.precision != "float64"
        frozen = [name for name, x in live.items() if x.dim() == 2 and not x.requires_grad]
        assign(live, weights, origin, frozen if is_narrow else ())

    def samples(self, bundle: Bundle, dataset: Any) -> Samples:
        if not isinstance(dataset, Chats):
            return super().samples(bundle, dataset)
        with inference(bundle.model) as lanes:
            rows = TextTask(bundle.model, self.settings).answer(dataset, _SHOWN_CHATS, lanes)
        shown = [(prompt[-_SHOWN_CHARACTERS:], *answers) for prompt, *answers in rows]
        return Samples(("Prompt", "Reference", "Answer"), shown)

    @cached_property
    def _has_chats(self) -> bool:
        return isinstance(self.training_text, ChatCorpora)

    def _keeps_adapters_of(self, source: Bundle) -> bool:
        """A source's adapters go on learning if they fit. Otherwise they are merged."""
        rank = rank_of(weights_of(source.model))
        return not rank or (self.settings.train.tune, self.settings.lora.rank) == ("lora", rank)

    def _add_adapters_of(self, weights: Weights, model: TextModel) -> None:
        if (rank := rank_of(weights)) and not rank_of(weights_of(model)):
            add_lora(model, min(rank, 1024), seed=0)

    def _training_lines(self) -> Iterator[str]:
        if not self._has_chats:
            return super()._training_lines()
        chats: Iterator[Any] = self.training_text.examples(self.training_items)
        texts = (TextTokenizer.chat.render(chat, asks=False) for chat in chats)
        return (line for text in texts for line in text.split("\n"))


def _is_read_as_chats(file: str, chosen: Flat) -> bool:
    """A faulty setting is named later, when all are checked."""
    with suppress(ValidationError):
        keys = "chats", "field", "encoding"
        data = TextDataSettings(**{x: chosen[f"data.{x}"] for x in keys if f"data.{x}" in chosen})
        return data.chats and data.field == "text" and holds_chats(file, data.encoding)
    return False
