"""Where the data is, and how it is batched."""

import codecs
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from seqloom.settings.schema import (
    ANY_TIME,
    AT_INFERENCE,
    TRAINING_ONLY,
    WHEN_FINE_TUNING,
    Amount,
    Count,
    Location,
    Section,
    Whole,
    when,
)

VOCABULARY_LIMIT = 1_000_000
VocabularySize = Annotated[int, Field(ge=3, le=VOCABULARY_LIMIT), TRAINING_ONLY]


class DataSettings(Section):
    changes = WHEN_FINE_TUNING | AT_INFERENCE

    train: Annotated[Location, ANY_TIME] = None
    """The training data."""
    valid: Annotated[Location, ANY_TIME] = None
    """The validation data. Without it, a part of the training data is held out."""
    test: Annotated[Location, ANY_TIME] = None
    """The test data, scored once at the end."""
    encoding: str = "utf-8"
    """The encoding of text files that have no byte-order mark."""

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, encoding: str) -> str:
        try:
            return codecs.lookup(encoding).name
        except LookupError as error:
            raise ValueError(str(error)) from error


class BatchSettings(Section):
    changes = WHEN_FINE_TUNING

    size: Count | None = None
    """Examples (or streams) in one update, over all ranks. Replaces `batch.tokens`."""
    tokens: Count | None = None
    """Real target tokens in one update, over all ranks. Replaces `batch.size`."""
    buckets: Annotated[int, Field(ge=0, le=1000)] | list[Count] | list[tuple[Count, Count]] = 0
    """Fixed buckets: a count, or their keys. With 0, batches are cut from examples sorted by
    length."""
    scheme: Annotated[Literal["constant", "linear", "exp"], when("batch.buckets")] = "constant"
    """How the widths of counted buckets grow."""
    growth: Annotated[float, Field(gt=1, le=2), when("batch.scheme", "exp")] = 1.2
    """Each bucket's width over that of the one before."""
    ratio: Annotated[Amount, when("batch.buckets"), when("batch.size")] = 0
    """Above 0, shorter buckets get more examples: `ratio` x longest key / own key times."""
    eval_size: Annotated[Count, ANY_TIME] = 64
    """Examples (or streams) in one batch of evaluation. It does not change the result."""

    @model_validator(mode="after")
    def _has_one_size(self) -> Self:
        if (self.size is None) == (self.tokens is None):
            raise ValueError("give exactly one of batch.size and batch.tokens")
        if isinstance(self.buckets, list) and self.scheme != "constant":
            raise ValueError("batch.scheme generates keys, so it needs a count in batch.buckets")
        return self


class StreamSettings(BatchSettings):
    """The batches of a model that can carry its state from one batch to the next."""

    window: Annotated[Whole, WHEN_FINE_TUNING | AT_INFERENCE] = 0
    """Above 0, truncated BPTT: parallel streams advance this many steps an update, carrying their
    state. Replaces `batch.buckets`."""

    @property
    def streams(self) -> int:
        return self.size or max((self.tokens or 0) // self.window, 1)

    @model_validator(mode="after")
    def _has_one_method(self) -> Self:
        if self.window and self.buckets:
            raise ValueError("give only one of batch.window and batch.buckets")
        return self
