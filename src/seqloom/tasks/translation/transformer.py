"""The Transformer task."""

from typing import Literal

from seqloom.models.transformer import Transformer
from seqloom.tasks.settings import AttentionShape
from seqloom.tasks.translation.settings import PairSettings, PairShape
from seqloom.tasks.translation.task import TranslationTask


class TransformerShape(PairShape, AttentionShape):
    norm: Literal["pre", "post"] = "pre"
    """Layer normalisation before each sublayer, or after its residual sum."""
    input_norm: bool = False
    """Normalise the embedded input of both stacks too."""
    positions: Literal["paper", "gluon"] = "paper"
    """The sinusoids: a frequency for each pair of columns, or GluonNLP's, one for each column."""


class TransformerSettings(PairSettings):
    model: TransformerShape = TransformerShape()


class TransformerTask(TranslationTask[TransformerSettings]):
    settings_class = TransformerSettings
    layout = Transformer.layout

    def make_model(self) -> Transformer:
        shape = self.settings.model
        return Transformer(
            len(self.vocabulary),
            shape.blocks(pre_norm=shape.norm == "pre"),
            layers=shape.layers,
            tied=shape.tied,
            smoothing=self.settings.train.label_smoothing,
            paired=shape.positions == "paper",
            input_norm=shape.input_norm,
        )
