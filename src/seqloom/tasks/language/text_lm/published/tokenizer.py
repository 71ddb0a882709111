"""The tokenizer and the chat template that a published model came with."""

import hashlib
import json
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers

from seqloom.data.records import Record
from seqloom.data.tokenizers import BytePairs
from seqloom.data.tokenizers.byte_pairs import read_backend, require_text
from seqloom.errors import InputError, log
from seqloom.files import read_optional_object
from seqloom.formats.chats import ASSISTANT, USER, Message
from seqloom.formats.text import read_whole
from seqloom.pretrained.published import Origin, Published
from seqloom.pretrained.stock import stock_tokenizer
from seqloom.tasks.language.text_lm.published.architecture import Architecture
from seqloom.tasks.language.text_lm.template import LONGEST_TEMPLATE, PLAIN, ChatFormat
from seqloom.tasks.language.text_lm.tokenizer import TextTokenizer

FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("generation_config.json", "chat_template.jinja", "vocab.json", "merges.txt"),
)

_ENDS_OF_TEXT = "<|endoftext|>", "<|end_of_text|>"
_OVERLAP = 128
_MOST_UNITS = 2**23
_SETTLED = {"enable_thinking": "false", "date_string": "'26 Jul 2024'"}
"""Options of a template that are written into it, so that exports ask as training did. The date is
the one that Llama 3's falls back on."""


@dataclass(frozen=True)
class Lineage(Record):
    file_name = "lineage.json"

    has_published_base: bool = True
    """Whether its weights, but for any adapters, are still the published ones."""


class PublishedTokenizer(TextTokenizer):
    def __init__(
        self, backend: tokenizers.Tokenizer, chat: ChatFormat, origin: Origin, lineage: Lineage
    ) -> None:
        backend.no_padding()
        backend.no_truncation()
        self.backend, self.chat, self.origin, self.lineage = backend, chat, origin, lineage
        self.architecture = Architecture.of(origin.config or {}, origin.name)
        self.longest = self.architecture.positions
        self.most_positions = _MOST_UNITS // self.architecture.ffn
        entries = backend.get_vocab()
        count = max(entries.values(), default=0) + 1
        if count > self.architecture.tokens:
            raise InputError(
                f"the tokenizer of {origin.name} has {count:,} tokens, and its model only "
                f"{self.architecture.tokens:,}"
            )
        self.symbols = [""] * count
        for symbol, index in entries.items():
            self.symbols[index] = symbol
        ends = [entries[x] for x in (*_ENDS_OF_TEXT, chat.eos_token) if x in entries]
        if not ends:
            raise InputError(f"{origin.name} has no token that ends a text; set its eos_token")
        self.end_id = ends[0]
        """It ends a document."""

    @classmethod
    def of(cls, published: Published) -> Self:
        folder, config = published.folder, published.config
        has_own = (folder / "tokenizer.json").is_file()
        backend = read_backend(folder) if has_own else stock_tokenizer(folder, published.name)
        code = ("auto_map", "transformers.js_config")
        kept = {key: x for key, x in config.items() if key not in code and key[:1] != "_"}
        return cls(backend, _chat_format(published, backend), published.origin(kept), Lineage())

    @classmethod
    def load(cls, folder: Path) -> Self:
        records = (kind.load(folder) for kind in (ChatFormat, Origin, Lineage))
        return cls(read_backend(folder), *records)  # type: ignore[arg-type]

    def save(self, folder: Path) -> None:
        BytePairs.save(self, folder)
        for record in self.chat, self.origin, self.lineage:
            record.save(folder)

    def tuned_for(self, answers: bool) -> Self:
        tuned = copy(self)
        tuned.chat = replace(self.chat, answers=answers)
        return tuned

    def forget_base(self) -> None:
        self.lineage = Lineage(has_published_base=False)

    @cached_property
    def identity(self) -> str:
        return hashlib.sha256(json.dumps([self.backend.to_str(), self.end_id]).encode()).hexdigest()

    @cached_property
    def stop_ids(self) -> set[int]:
        return super().stop_ids | {self.end_id}

    @cached_property
    def leading_ids(self) -> list[int]:
        """What the tokenizer puts before every text."""
        encoding = self.backend.encode("a")
        return encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)]

    @property
    def start_id(self) -> int:
        return [self.end_id, *self.leading_ids][-1]

    def encode_start(self, text: str) -> list[int]:
        return [*self.leading_ids, *self.encode([text])[0]] or [self.start_id]

    def overlap(self, context: int) -> int:
        return min(super().overlap(context), _OVERLAP)

    def encode_documents(self, lines: Sequence[str], ends: Sequence[bool]) -> list[list[int]]:
        """A token may reach across lines. It counts to the one in which it begins."""
        require_text(lines)
        cuts = sorted({0, *(np.flatnonzero(ends) + 1).tolist(), len(lines)})
        documents = [[f"{line}\n" for line in lines[slice(*cut)]] for cut in pairwise(cuts)]
        texts = list(map("".join, documents))
        encodings = self.backend.encode_batch(texts, add_special_tokens=False)
        encoded: list[list[int]] = []
        for document, encoding in zip(documents, encodings, strict=True):
            ids, starts = encoding.ids, [start for start, _ in encoding.offsets]
            bounds = np.searchsorted(starts, np.cumsum([0, *map(len, document[:-1])])).tolist()
            encoded += [ids[first:end] for first, end in pairwise([*bounds, len(ids)])]
        return [[*ids, self.end_id] if end else ids for ids, end in zip(encoded, ends, strict=True)]

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(list(ids))

    def continuation(self, prompt: Sequence[int], ids: Sequence[int]) -> str:
        """Some decoders drop the space that begins a text."""
        before, whole = self.decode(prompt[-4:]), self.decode([*prompt[-4:], *ids])
        return whole[len(before) :] if whole.startswith(before) else self.decode(ids)


def _chat_format(published: Published, backend: tokenizers.Tokenizer) -> ChatFormat:
    """Take its own template, if that ends an answer with a token at which the model stops.

    A base model may come with the template of its tuned sibling, whose tokens it never learned.
    """
    folder = published.folder
    options = read_optional_object(folder / "special_tokens_map.json")
    options |= read_optional_object(folder / "tokenizer_config.json")
    configs = published.config, read_optional_object(folder / "generation_config.json")

    def tokens(role: str) -> list[str]:
        named = options.get(f"{role}_token")
        found = [named.get("content") if isinstance(named, dict) else named]
        for given in (config.get(f"{role}_token_id") for config in configs):
            ids = given if isinstance(given, list) else [given]
            found += [backend.id_to_token(x) for x in ids if type(x) is int and 0 <= x < 2**31]
        known = (x for x in found if isinstance(x, str) and backend.token_to_id(x) is not None)
        return list(dict.fromkeys(known))

    stops = tokens("eos")
    plain = ChatFormat(PLAIN, [*tokens("bos"), ""][0], [*stops, ""][0], tuple(stops))
    if not (template := _template_of(folder, options.get("chat_template"))):
        return plain
    own = replace(plain, template=template, answers=True)
    try:
        trial = own.render((Message(USER, "Who?"), Message(ASSISTANT, "Nobody")), asks=False)
    except InputError as error:  # text needs no template, so only chats will be refused
        log.warning("%s: %s", published.name, error)
        return own
    after = trial.rpartition("Nobody")[2].lstrip()
    if ending := next((x for x in stops if after.startswith(x)), None):
        return replace(own, eos_token=ending)
    log.info("%s does not stop where its chat template does, so chats are plain", published.name)
    return plain


def _template_of(folder: Path, stated: Any) -> str:
    if (file := folder / "chat_template.jinja").is_file():
        stated = read_whole(file, "utf-8", LONGEST_TEMPLATE)
    elif isinstance(stated, list):
        named = (x for x in stated if isinstance(x, dict) and x.get("name") == "default")
        stated = next(named, {}).get("template")
    if not isinstance(stated, str):
        return ""
    for name, value in _SETTLED.items():
        setting = f"{{%- if {name} is not defined %}}{{%- set {name} = {value} %}}{{%- endif %}}"
        if name in stated and setting not in stated:
            stated = setting + stated
    if len(stated) > LONGEST_TEMPLATE:
        raise InputError(f"the chat template in {folder} has over {LONGEST_TEMPLATE:,} characters")
    return stated
