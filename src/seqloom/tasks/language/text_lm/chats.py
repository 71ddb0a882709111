"""Chats as examples, of which only the answers are predicted."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from seqloom.data.cache import cached
from seqloom.data.corpora import FilePart, TextCorpora
from seqloom.data.dataset import Dataset
from seqloom.data.layout import Indices, Ints, Lengths, RowMajor, Rows
from seqloom.data.plans import ITEM
from seqloom.data.sequences import Sequences, open_writer, with_progress
from seqloom.errors import InputError, log, refuse
from seqloom.formats.chats import ASSISTANT, Chat, read_chats
from seqloom.formats.folders import find_files
from seqloom.formats.text import single_spaced
from seqloom.settings.data import BatchSettings
from seqloom.tasks.language.text_lm.tokenizer import TextTokenizer
from seqloom.tasks.language.text_lm.windows import WindowBatch

_ID, _LEARNED = range(2)  # what is stored of each token
_IS_WHOLE, _BYTES = range(2)  # and of each chat


@dataclass(frozen=True)
class _Prompt:
    """Chats that ask the same are copies, whatever their answers."""

    def __call__(self, text: str) -> str:
        return text.rpartition("\n")[0]


class ChatCorpora(TextCorpora[Chat]):
    def __init__(self, paths: Sequence[str], encoding: str) -> None:
        def find_parts(path: str) -> list[FilePart[Chat]]:
            return [FilePart(file, read_chats, encoding) for file in find_files(path)]

        def text_of(chat: Chat) -> str:
            return "\n".join(single_spaced(message.content) for message in chat)

        super().__init__(paths, find_parts, text_of, _Prompt())


class EncodedChats:
    """Each chat's ids, up to the last of its answers that fits a limit."""

    def __init__(self, corpora: ChatCorpora, tokenizer: TextTokenizer, limit: int) -> None:
        self.corpora, self.tokenizer, self.limit = corpora, tokenizer, limit
        index = corpora.index
        key = ["chats", corpora.origin(), tokenizer.identity, asdict(tokenizer.chat), limit]
        folder = cached(key, self._write)
        self.tokens = Sequences(folder / "tokens")
        self.facts = Sequences(folder / "facts").values.reshape(len(index.items), 2)

    def usable(self) -> Indices:
        """Find those that have an answer to learn, and name the ones that have lost any."""
        is_left_out = self.tokens.lengths == 0
        is_cut = (self.facts[:, _IS_WHOLE] == 0) & ~is_left_out
        past = f"past model.context={self.limit} tokens"
        if is_left_out.all():
            raise InputError(f"{self.corpora.name}: every answer ends {past}; raise that")
        for what, has_it in {"records": is_left_out, "the last answers of chats": is_cut}.items():
            if count := int(has_it.sum()):
                lines = self.corpora.name_lines(np.flatnonzero(has_it))
                name = self.corpora.name
                log.warning("%s: left out %s that end %s: %d (%s)", name, what, past, count, lines)
        return np.flatnonzero(~is_left_out)

    def require_whole(self) -> Indices:
        if len(cut := np.flatnonzero(self.facts[:, _IS_WHOLE] == 0)):
            raise InputError(
                f"{self.corpora.name}, {self.corpora.name_lines(cut)}: an answer does not end "
                f"within the {self.limit:,} tokens that the model can read; shorten the record"
            )
        return self.corpora.index.items

    def _write(self, folder: Path) -> None:
        chats = enumerate(with_progress(self.corpora.examples(), f"Reading {self.corpora.label}"))
        problems = []
        with open_writer(folder / "tokens") as tokens, open_writer(folder / "facts") as facts:
            for item, chat in chats:
                try:
                    ids, learned, is_whole = self.tokenizer.encode_chat(chat, self.limit)
                except InputError as error:
                    problems.append(f"{self.corpora.index.name(item)}: {error}")
                    refuse(problems if len(problems) > 20 else ())
                    continue
                answers = [x.content for x in chat[1:] if x.role == ASSISTANT]
                kept = answers[: np.count_nonzero(np.diff(learned.astype(int)) == 1)]
                tokens.append(np.column_stack([ids, learned]))
                facts.extend([[is_whole, sum(len(x.encode()) + 1 for x in kept)]])
        refuse(problems)


class Chats(Dataset):
    def __init__(
        self, encoded: EncodedChats, items: Indices, batch: BatchSettings, seed: int | None
    ) -> None:
        super().__init__(batch, seed, encoded.corpora.sources, encoded.corpora.index.select(items))
        self.encoded = encoded
        self.items = items
        self.most_positions = encoded.tokenizer.most_positions

    def lengths(self, epoch: int) -> Lengths:
        return self.encoded.tokens.lengths[self.items, None] - 1  # the last token is not read

    def collate(self, rows: Rows, epoch: int) -> WindowBatch:
        tokens, items = self.encoded.tokens, self.items[rows[:, ITEM]]
        layout = RowMajor(tokens.lengths[items] - 1)
        places = tokens.offsets[items][layout.rows] + layout.times
        scored = np.flatnonzero(tokens.values[places + 1, _LEARNED])
        inputs = tokens.values[places, _ID].astype(np.int64)
        targets = tokens.values[places[scored] + 1, _ID].astype(np.int64)
        size = int(self.encoded.facts[items, _BYTES].sum())
        counts = {"tokens": len(scored), "examples": len(items), "chats": len(items), "bytes": size}
        return WindowBatch(counts, len(places), layout, inputs, scored, targets)

    def facts(self) -> dict[str, Any]:
        return {"answer_tokens": int(self.answer_counts.sum())}

    @cached_property
    def answer_counts(self) -> Ints:
        """How often each token is predicted."""
        counts = np.zeros(len(self.encoded.tokenizer), np.int64)
        for item in self.items:
            tokens = self.encoded.tokens[item]
            np.add.at(counts, tokens[:, _ID], tokens[:, _LEARNED])
        return counts

    def last_turns(self) -> tuple[list[list[int]], list[list[int]]]:
        """Return the ids before each chat's last answer, and those of that answer."""
        prompts, answers = [], []
        for item in self.items:
            tokens = self.encoded.tokens[item]
            first = np.flatnonzero(tokens[:, _LEARNED] == 0)[-1] + 1
            prompts.append(tokens[:first, _ID].tolist())
            answers.append(tokens[first:-1, _ID].tolist())
        return prompts, answers
