"""Building a model of vectors, from a trained encoder or from nothing."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from seqloom.data.dataset import Splits
from seqloom.data.holding_out import HoldingOut
from seqloom.errors import InputError
from seqloom.runs.outcome import Baseline
from seqloom.settings.schema import Flat
from seqloom.tasks.builder import Bundle
from seqloom.tasks.encoder.assets import EncoderAssets
from seqloom.tasks.encoder.builder import EncoderBuilder
from seqloom.tasks.encoder.loaded import LoadedEncoder
from seqloom.tasks.encoder.stock import Encoder, make_encoder
from seqloom.tasks.encoder.vectors.corpus import EmbedAssets, PairCorpora, Pairs
from seqloom.tasks.encoder.vectors.settings import EmbedSettings
from seqloom.tasks.encoder.vectors.task import EmbedTask
from seqloom.tasks.loaded import inference
from seqloom.tasks.samples import Samples

_SAMPLES = 8
_SHOWN_CHARACTERS = 400


class Embedder(LoadedEncoder[EmbedSettings, EmbedAssets, Encoder]):
    """Turns texts into vectors."""


class EmbedBuilder(EncoderBuilder[EmbedSettings, EmbedAssets, Encoder, PairCorpora]):
    settings_class = EmbedSettings
    loaded_class = Embedder
    headlines = {"spearman": "Spearman", "recall_at_1": "recall at 1"}
    baselines = (
        Baseline("spearman", "Spearman correlation", "chance_spearman", "chance", True),
        Baseline("recall_at_1", "recall at 1", "chance_recall", "chance", True),
    )
    holding_out = HoldingOut("pairs", most=2000)

    @classmethod
    def implied_by(cls, source: Bundle, chosen: Flat) -> Flat:
        """However long its texts, a batch needs enough pairs to be each other's wrong answers."""
        implied = super().implied_by(source, chosen)
        return {key: value for key, value in implied.items() if key != "batch.tokens"}

    def open(self, paths: Sequence[str]) -> PairCorpora:
        return PairCorpora(paths, self.settings)

    def training_lines(self) -> Iterator[str]:
        return (" ".join(cells[:2]) for cells in self.training_text.examples(self.training_items))

    def assets_with(self, encoder: EncoderAssets, source: EncoderAssets | None) -> EmbedAssets:
        return EmbedAssets(encoder.tokenizer, (source or encoder).pooling(), origin=encoder.origin)

    def load_assets(self, folder: Path) -> EmbedAssets:
        return EmbedAssets.load(folder)

    def read(self, assets: EmbedAssets, paths: Sequence[str]) -> Pairs:
        return Pairs(self.open(paths), None, assets, self.settings, seed=None)

    def read_training(self, assets: EmbedAssets) -> tuple[Pairs, Pairs | None]:
        text, settings = self.training_text, self.settings
        train = Pairs(text, self.training_items, assets, settings, settings.train.seed)
        split = self.split
        return train, Pairs(text, split.held_out, assets, settings, seed=None) if split else None

    def read_splits(self, assets: EmbedAssets) -> Splits:
        splits = super().read_splits(assets)
        valid = splits.in_words()["validation"]
        own = "recall_at_1" if valid.scores is None else "spearman"
        if (metric := self.settings.train.metric) not in ("loss", own):
            raise InputError(f"train.metric={metric} does not suit {valid.text.name}; choose {own}")
        return splits

    def can_do_task(self, source: Bundle, assets: EmbedAssets) -> bool:
        return True

    def make_model(self, assets: EmbedAssets) -> Encoder:
        model = make_encoder(assets.config, len(assets.tokenizer), self.settings.model)
        return self.with_words_as_set(model)

    def make_task(self, model: Encoder, assets: EmbedAssets) -> EmbedTask:
        return EmbedTask(model, assets.pooling())

    def samples(self, bundle: Bundle, dataset: Pairs) -> Samples:
        items = dataset.examples.items
        items = items[:: -(-len(items) // _SAMPLES)]
        few = Pairs(dataset.text, items, bundle.assets, self.settings, seed=None)
        with inference(bundle.model) as lanes:
            cosines = self.make_task(bundle.model, bundle.assets).decode(few, lanes, False).lines
        rows = [
            (*(cell[:_SHOWN_CHARACTERS] for cell in (*cells, "a match")[:3]), cosine[:-3])
            for cells, cosine in zip(dataset.text.examples(items), cosines, strict=True)
        ]
        return Samples(("Text", "Second text", "Score", "Cosine"), rows)
