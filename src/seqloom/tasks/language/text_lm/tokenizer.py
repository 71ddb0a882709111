"""The tokenizer of a `text-lm`, which also writes chats as ids."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import regex
import tokenizers
from numpy.typing import NDArray
from rapidfuzz.distance import Prefix

from seqloom.data.plans import POSITIONS
from seqloom.data.tokenizers import BytePairs
from seqloom.errors import InputError
from seqloom.formats.chats import ASSISTANT, Chat
from seqloom.tasks.language.text_lm.template import PLAIN, ChatFormat

END_OF_ANSWER = "<|end|>"
"""What our own vocabulary gains for chats, since an answer may have line feeds."""

_SEAM = "\ufdd0"  # Unicode keeps it for a program's own use
_CHARACTERS_A_TOKEN = 64  # more than any vocabulary has on average


class EncodedChat(NamedTuple):
    ids: list[int]
    learned: NDArray[np.bool_]
    """Marks the tokens of the answers, with the one that ends each."""
    is_whole: bool


class TextTokenizer(BytePairs):
    chat = ChatFormat(PLAIN, "\n", "\n")
    longest = 8192
    """The most tokens that the model can read."""
    most_positions = POSITIONS
    """The most that a batch should have outside training, for the memory that they take."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        tokenizer = super().load(folder)
        if (folder / ChatFormat.file_name).is_file():
            tokenizer.chat = ChatFormat.load(folder)
        return tokenizer

    def save(self, folder: Path) -> None:
        super().save(folder)
        if self.chat != TextTokenizer.chat:
            self.chat.save(folder)

    def tuned_for(self, answers: bool) -> Self:
        """Return that of a model which is to learn chats, or else text."""
        backend, chat = self.copy_of_backend(), replace(self.chat, answers=answers)
        if answers:
            backend.add_special_tokens([END_OF_ANSWER])
            chat = replace(chat, eos_token=END_OF_ANSWER)
        tuned = type(self)(backend)
        tuned.chat = chat
        return tuned

    def copy_of_backend(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self.backend.to_str())

    @cached_property
    def stop_ids(self) -> set[int]:
        ids = map(self.backend.token_to_id, [self.chat.eos_token, *self.chat.stop_tokens])
        return {x for x in ids if x is not None}

    @property
    def answer_end_id(self) -> int:
        found = self.backend.token_to_id(self.chat.eos_token)
        return self.end_id if found is None else found

    @property
    def template_to_share(self) -> str | None:
        """Other programs take a model that has one for a model of chats."""
        return self.chat.template if self.chat.answers or self.chat.template != PLAIN else None

    def encode_prompt(self, chat: Chat) -> list[int]:
        """Return the ids after which the answer comes. Past `longest`, they may be cut."""
        text = self.chat.render(self._as_text(chat), asks=True)
        return self._encode_once(text[: _CHARACTERS_A_TOKEN * self.longest])[0]

    def encode_chat(self, chat: Chat, limit: int) -> EncodedChat:
        """Encode it up to the end of the last answer for which the model reads at most that many.

        The text is encoded once, and its answers are found by their offsets.
        """
        chat = self._as_text(chat)
        text = self.chat.render(chat, asks=False)[: _CHARACTERS_A_TOKEN * (limit + 1)]
        ids, ends = self._encode_once(text)
        stops = np.flatnonzero(np.isin(ids[: limit + 1], list(self.stop_ids)))
        learned = np.zeros(len(ids), bool)
        end = 0
        for turn, message in enumerate(chat):
            if message.role == ASSISTANT and turn:
                # A template may write the beginning of an earlier answer otherwise than the last's.
                prompt = self.chat.render(chat[:turn], asks=True)
                asked = Prefix.similarity(prompt, text)
                if turn == len(chat) - 1 and asked < min(len(prompt.rstrip()), len(text)):
                    raise InputError(
                        f"the chat template asks with {prompt[asked:][:40]!r} where it writes this "
                        f"answer as {text[asked:][:40]!r}, so the model would never give it"
                    )
                first = max(int(np.searchsorted(ends, asked, side="right")), end, 1)
                if not len(later := stops[stops >= first]):
                    return EncodedChat(ids[:end], learned[:end], False)
                end = int(later[0]) + 1
                learned[first:end] = True
        return EncodedChat(ids[:end], learned[:end], True)

    def _as_text(self, chat: Chat) -> Chat:
        """Put a seam into whatever a message has that would be read as a control token."""
        return tuple(
            message._replace(content=self._controls.sub(rf"\g<0>{_SEAM}", message.content))
            for message in chat
        )

    def _encode_once(self, text: str) -> tuple[list[int], list[int]]:
        """Return the ids, and where in the text each ends."""
        encoding = self._for_chats.encode(text, add_special_tokens=False)
        seam = self._for_chats.token_to_id(_SEAM)
        kept = [x for x in zip(encoding.ids, encoding.offsets, strict=True) if x[0] != seam]
        return [token for token, _ in kept], [end for _, (_, end) in kept]

    @cached_property
    def _for_chats(self) -> tokenizers.Tokenizer:
        backend = self.copy_of_backend()
        backend.post_processor = None  # it may trim the offsets
        backend.add_special_tokens([_SEAM])
        return backend

    @cached_property
    def _controls(self) -> regex.Pattern[str]:
        """It finds the first character of each."""
        added = self.backend.get_added_tokens_decoder().values()
        controls = [x.content for x in added if x.special and len(x.content) > 1]
        return regex.compile(r"(?=\L<controls>).", controls=controls or [_SEAM], flags=regex.S)

    @property
    def start_id(self) -> int:
        """What the model reads before a document's first token."""
        return self.end_id

    def encode_start(self, text: str) -> list[int]:
        """Return the ids of a text that the model is to go on with."""
        return [self.start_id, *self.encode([text])[0]]

    def overlap(self, context: int) -> int:
        """Count the tokens that a window of evaluation reads before those that it predicts."""
        return context - context // 2

    def continuation(self, prompt: Sequence[int], ids: Sequence[int]) -> str:
        """Return the text that the ids add to a prompt's."""
        return self.decode(ids)
