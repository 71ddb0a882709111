"""Where the data is, and how it is batched."""

import codecs
import glob
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from seqloom.settings.schema import (
    ANY_TIME,
    AT_INFERENCE,
    LOCAL,
    TRAINING_ONLY,
    WHEN_FINE_TUNING,
    Amount,
    Count,
    Section,
    Whole,
    when,
)

VOCABULARY_LIMIT = 1_000_000
VocabularySize = Annotated[int, Field(ge=3, le=VOCABULARY_LIMIT), TRAINING_ONLY]


def _split_list(text: str) -> list[Any]:
    """Read `a,b`, `[a, b]` or a JSON list. Spaces inside an item stay."""
    with suppress(ValueError, RecursionError):
        if isinstance(items := json.loads(text), list):
            return items
    is_bracketed = text.startswith("[") and text.endswith("]")
    items = (text[1:-1] if is_bracketed else text).split(",")
    return [item.strip().strip("\"'") for item in items if item.strip()]


def _names_something(text: str) -> bool:
    """Tell whether it is a file, a folder, a pattern with a match, or the prefix of some files."""
    path = os.path.expanduser(text)  # noqa: PTH111
    patterns = glob.escape(path), f"{glob.escape(path)}.*", path
    return any(next(glob.iglob(pattern, recursive=True), None) for pattern in patterns)  # noqa: PTH207


def _corpora(value: Any) -> Any:
    """Make paths absolute. Commas separate corpora, unless the whole names something."""
    if isinstance(value, str) and ("," in value or value.startswith("[")):
        value = value if _names_something(value) else _split_list(value)
    if not value:
        return None
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        raise ValueError("give a path, or a list of paths")
    paths = [str(Path(os.path.expanduser(item)).absolute()) for item in items]  # noqa: PTH111
    return paths[0] if len(paths) == 1 else paths


def _columns(value: Any) -> Any:
    items = _split_list(value) if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        return None if items is None else [items]
    columns = [int(x) if isinstance(x, str) and x.isdecimal() else x for x in items]
    if 0 in columns or len(set(map(str, columns))) < len(columns):
        raise ValueError("give different columns, each by its name or by its number from 1")
    return columns or None


def as_paths(corpora: Any) -> list[str]:
    """List the corpora that a value such as that of `data.train` names."""
    paths = _corpora(corpora)
    return [paths] if isinstance(paths, str) else paths or []


Corpora = Annotated[str | list[str] | None, BeforeValidator(_corpora), ANY_TIME, LOCAL]
TableColumns = Annotated[str | list[str | Count] | None, BeforeValidator(_columns), LOCAL]


class DataSettings(Section):
    changes = WHEN_FINE_TUNING | AT_INFERENCE

    train: Corpora = None
    """The training data: a file, a folder or a pattern, or a list of such corpora."""
    weights: Annotated[list[Amount] | None, WHEN_FINE_TUNING, LOCAL] = None
    """Each training corpus's share of an epoch's examples. By default each is drawn once."""
    valid: Corpora = None
    """The validation data. Without it, a part of the training data is held out."""
    test: Corpora = None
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

    @model_validator(mode="after")
    def _has_a_weight_for_each_corpus(self) -> Self:
        count = len(self.train) if isinstance(self.train, list) else 1
        if self.weights is not None and (len(self.weights) != count or not any(self.weights)):
            raise ValueError(
                f"data.weights needs a number for each of the {count} corpora of data.train, "
                "and one above 0"
            )
        return self


class BatchSettings(Section):
    changes = WHEN_FINE_TUNING

    size: Count | None = None
    """Examples (or streams) in one update, over all ranks. Replaces `batch.tokens`."""
    tokens: Count | None = None
    """Real target tokens in one update, over all ranks. Replaces `batch.size`."""
    buckets: Annotated[int, Field(ge=0, le=1000)] | list[Count] | list[tuple[Count, Count]] = 0
    """Fixed buckets: a count, or their keys."""
    mixed: Annotated[bool, when("batch.buckets", 0)] = False
    """Cut batches from examples in random order, rather than sorted by length."""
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
        if self.window and self.mixed:
            raise ValueError("give only one of batch.window and batch.mixed")
        return self
