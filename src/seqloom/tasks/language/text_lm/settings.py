"""The settings of `text-lm`."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from seqloom.settings.data import VocabularySize
from seqloom.settings.recipe import AttentionModelSettings, SizedModelSettings
from seqloom.tasks.language.settings import LanguageSettings, VocabSettings


class PieceVocabSettings(VocabSettings):
    size: VocabularySize = 3840
    """The most entries that the vocabulary may have, apart from the 256 bytes."""


class TextModelSettings(AttentionModelSettings, SizedModelSettings):
    context: Annotated[int, Field(ge=2, le=8192)] = 256
    """The most tokens that the model reads at once."""

    @model_validator(mode="after")
    def _can_rotate(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("rotary positions need model.width / model.heads to be even")
        return self


class TextSettings(LanguageSettings):
    vocab: PieceVocabSettings = PieceVocabSettings()
    model: TextModelSettings = TextModelSettings()
