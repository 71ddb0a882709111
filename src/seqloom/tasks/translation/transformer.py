"""The Transformer task."""

from dataclasses import replace
from typing import Literal, Self

from pydantic import model_validator

from seqloom.models.transformer import Transformer
from seqloom.tasks.settings import AttentionShape
from seqloom.tasks.translation.settings import PairSettings, PairShape
from seqloom.tasks.translation.task import TranslationTask


class TransformerShape(PairShape, AttentionShape):
    norm: Literal["pre", "post"] = "pre"
    """Layer normalisation before each sublayer, or after its residual sum."""
    input_norm: bool = False
    """Normalise the embedded input of both stacks too."""
    positions: Literal["paper", "gluon", "rotary"] = "paper"
    """Sinusoids added to the embeddings, with a frequency for each pair of columns or, as in
    GluonNLP, for each column; or queries and keys rotated in self-attention."""

    @model_validator(mode="after")
    def _can_rotate(self) -> Self:
        if self.positions == "rotary" and self.width % (2 * self.heads):
            raise ValueError(
                "model.positions=rotary needs model.width / model.heads to be even; "
                "change one of those, or choose model.positions=paper"
            )
        return self


class TransformerSettings(PairSettings):
    model: TransformerShape = TransformerShape()


class TransformerTask(TranslationTask[TransformerSettings]):
    settings_class = TransformerSettings
    layout = Transformer.layout

    def make_model(self) -> Transformer:
        shape = self.settings.model
        return Transformer(
            len(self.vocabulary),
            replace(shape.blocks(pre_norm=shape.norm == "pre"), rotary=shape.positions == "rotary"),
            layers=shape.layers,
            tied=shape.tied,
            smoothing=self.settings.train.label_smoothing,
            paired=shape.positions == "paper",
            input_norm=shape.input_norm,
        )
