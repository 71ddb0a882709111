"""Whisper's tokens, and what else it needs beside its weights."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import tokenizers

from seqloom.data.records import Record
from seqloom.data.tokenizers import BytePairs
from seqloom.errors import InputError
from seqloom.formats.languages import is_language
from seqloom.pretrained.published import Origin
from seqloom.tasks.speech.recognition.normalisation import Normalisation
from seqloom.tasks.speech.whisper.settings import WhisperModelSettings

TOKENIZER_FILE = "tokenizer.json"

_FOR_TEXT_ALONE = {"added_tokens": (), "post_processor": None, "truncation": None, "padding": None}
_USUAL_CODES = {"jw": "jv", "no": "nb", "tl": "fil"}


class WhisperTokenizer:
    """Pieces of text, which are followed by the markers, and those by the times."""

    def __init__(self, content: bytes, name: object) -> None:
        """`content` is a `tokenizer.json`. Text that spells a marker is only ever text."""
        self.content = content
        try:
            described = json.loads(content)
            self.markers: dict[str, int] = {
                x["content"]: x["id"] for x in described["added_tokens"]
            }
            self.text = BytePairs(
                tokenizers.Tokenizer.from_str(json.dumps(described | _FOR_TEXT_ALONE))
            )
            self.end, self.start, self.translate, self.transcribe, self.previous, self.no_times = (
                int(self.markers[f"<|{x}|>"])
                for x in (
                    "endoftext",
                    "startoftranscript",
                    "translate",
                    "transcribe",
                    "startofprev",
                    "notimestamps",
                )
            )
            ((self.space,),) = self.text.encode([" "])
            self.languages = {
                token.strip("<|>"): number
                for token, number in self.markers.items()
                if self.start < number < self.translate
            }
        except Exception as error:  # that is the class of the library's own
            raise InputError(f"{name} is not a tokenizer of Whisper: {error!r:.200}") from error
        self.no_speech = self.no_times - 1
        order = [
            0,
            self.end,
            self.start,
            self.translate,
            self.transcribe,
            self.previous,
            self.no_times,
        ]
        if order != sorted(order) or not self.end <= len(self.text) <= self.start:
            raise InputError(f"{name} does not have its markers where Whisper does")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text begins with a space, as one that follows another does."""
        return self.text.encode([text and f" {text}" for text in texts])

    def code_of(self, language: str | None) -> str:
        """Return Whisper's code for a language, or nothing if it lacks that."""
        if not language or language in self.languages:
            return language or ""
        own = (x for x in self.languages if is_language(language, _USUAL_CODES.get(x, x)))
        return next(own, "")

    def prefix(self, code: str) -> list[int]:
        """What comes before a transcript's first time, or its `no_times`. A model that knows only
        English has no code."""
        return [self.start, self.languages[code], self.transcribe] if code else [self.start]

    def time(self, step: int) -> int:
        return self.no_times + 1 + step


@dataclass(frozen=True)
class Generation(Record):
    """How a model writes."""

    file_name = "generation.json"

    tokens: int
    is_multilingual: bool
    suppressed: list[int]
    """The pieces that it never writes, as they stand for sounds that are not speech."""
    alignment_heads: list[tuple[int, int]]
    """The layer and the number of each head whose attention follows the sound."""
    language: str = ""
    """Whisper's code of the one that it was tuned with."""


@dataclass(frozen=True)
class WhisperAssets:
    tokenizer: WhisperTokenizer
    generation: Generation
    normalisation: Normalisation | None
    origin: Origin

    def __post_init__(self) -> None:
        tokenizer, generation = self.tokenizer, self.generation
        has_language = generation.language in ("", *tokenizer.languages)
        if generation.tokens <= tokenizer.no_times or not has_language:
            raise InputError(f"the tokenizer of {self.origin.name} does not fit the model")

    def language(self, wanted: str | None) -> str:
        """Return the code for the prefix, if there is one and it need not be detected."""
        if not self.generation.is_multilingual:
            return ""
        return self.tokenizer.code_of(wanted) or self.generation.language

    @property
    def suppressed(self) -> list[int]:
        return sorted({x for x in self.generation.suppressed if 0 <= x < self.tokenizer.end})

    def alignment_heads(self, shape: WhisperModelSettings) -> list[tuple[int, int]]:
        """If the model names none, they are those of its upper layers."""
        heads = list(product(range(shape.decoder_layers), range(shape.heads)))
        named = [head for head in heads if head in self.generation.alignment_heads]
        return named or heads[len(heads) // 2 :]

    def save(self, folder: Path) -> None:
        (folder / TOKENIZER_FILE).write_bytes(self.tokenizer.content)
        for record in self.generation, self.normalisation, self.origin:
            if record:
                record.save(folder)
