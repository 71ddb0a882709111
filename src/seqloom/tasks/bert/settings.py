"""BERT's settings."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from seqloom.data.settings import DataSettings
from seqloom.data.vocabulary import SIZE_LIMIT
from seqloom.settings import Count, Location, Positive, Section, Share, when
from seqloom.tasks.settings import AttentionShape, Settings
from seqloom.training.settings import TrainSettings

Length = Annotated[int, Field(ge=5, le=16_384)]


class DocumentData(DataSettings):
    layout: Literal["auto", "blank-lines", "wikitext", "lines", "jsonl"] = "auto"
    """What separates documents: blank lines, WikiText's titles, or each line or JSON record is
    one."""
    field: Annotated[str, when("data.layout", "auto", "jsonl")] = "text"
    """The key of the text in JSON Lines records."""
    max_length: Length = 128
    """The most tokens in a sequence, its markers included."""
    short_share: Share = 0.1
    """How often a document is cut into shorter sequences, of a random length."""
    next_sentence: bool = True
    """Train the next-sentence task too. Without it, a sequence is one stretch of text."""


class PieceVocab(Section):
    size: Annotated[int, Field(ge=20, le=SIZE_LIMIT), when("vocab.file", None)] = 8000
    """The most WordPieces to learn."""
    file: Location = None
    """A `vocab.txt` or `tokenizer.json` to use, in place of learning one."""
    lower_case: bool = True
    """Lower the case and strip accents. A `tokenizer.json` has its own rule."""


class MaskSettings(Section):
    share: Annotated[float, Field(gt=0, le=1)] = 0.15
    """The share of a sequence's positions that are predicted."""
    most: Count = 20
    """The most positions of one sequence that are."""
    whole_words: bool = False
    """Choose all the pieces of a word together."""


class BertShape(AttentionShape):
    positions: Length = 512
    """The longest input that the model can take."""
    epsilon: Positive = 1e-12
    """Added to the variance in layer normalisation."""


class BertTrain(TrainSettings):
    divisor: Literal["tokens"] = "tokens"
    """Each of the two losses is divided by its own count."""
    metric: Literal["loss", "masked_accuracy"] = "loss"  # type: ignore[assignment]
    """What picks the best model, and what patience and the schedule watch."""


class BertSettings(Settings):
    data: DocumentData = DocumentData()
    vocab: PieceVocab = PieceVocab()
    masking: MaskSettings = MaskSettings()
    model: BertShape = BertShape()
    train: BertTrain

    @model_validator(mode="after")
    def _fits_the_model(self) -> Self:
        if self.data.max_length > self.model.positions:
            raise ValueError(
                f"data.max_length must be at most model.positions={self.model.positions}"
            )
        return self
