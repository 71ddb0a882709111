"""A trained `text-lm`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain

import numpy as np
import regex

from seqloom.data.layout import Floats, Indices, offsets_of
from seqloom.data.tokenizers.byte_pairs import require_text
from seqloom.errors import InputError, first_few, log, refuse
from seqloom.formats.chats import Chat, as_prompt
from seqloom.search.sampling import Sampling
from seqloom.tasks.language.loaded import Draw, LanguageModel
from seqloom.tasks.language.settings import TextSettings
from seqloom.tasks.language.text import size_in_bytes
from seqloom.tasks.language.text_lm.answering import Answerer
from seqloom.tasks.language.text_lm.model import TextModel
from seqloom.tasks.language.text_lm.published.tokenizer import PublishedTokenizer
from seqloom.tasks.language.text_lm.reading import CachedReader, Stack, stack_of
from seqloom.tasks.language.text_lm.task import TextTask
from seqloom.tasks.language.text_lm.tokenizer import TextTokenizer
from seqloom.tasks.language.text_lm.windows import Windows
from seqloom.tasks.loaded import Score, map_batched
from seqloom.training.task import bits

_CONTROL = regex.compile(rb"[\x00-\x08\x0b-\x1f\x7f]")
_LONGEST_ANSWER = 512


class TextLanguageModel(LanguageModel):
    """A language model of raw text or of chats. It takes any character, and lines of any length."""

    _settings: TextSettings
    _assets: TextTokenizer
    _model: TextModel
    _default_length = 200

    def _length(self, given: int | None) -> int:
        if given is None and self._assets.chat.answers:
            return _LONGEST_ANSWER
        return super()._length(given)

    def score_with_counts(self, lines: Iterable[str], *, first_line: int = 1) -> list[Score]:
        """Score each line, and count its tokens. A token may have both its end and more."""
        lines = self._tidy(lines)
        encoded = self._assets.encode([line.replace("\r\n", "\n") + "\n" for line in lines])
        return [
            Score(
                log_probability=value,
                tokens=len(ids),
                unknown=0,
                bits_per_byte=bits(-value / size_in_bytes(line)),
            )
            for line, ids, value in zip(lines, encoded, self._score_ids(encoded), strict=True)
        ]

    def _score_ids(self, encoded: list[list[int]]) -> list[float]:
        tokenizer, context = self._assets, self._model.context
        ids = np.fromiter(chain.from_iterable(encoded), np.int32)
        lines = offsets_of(list(map(len, encoded)))
        windows = Windows.overlapping(lines, context, tokenizer.overlap(context))
        task = TextTask(self._model, self._settings)

        def run(items: Indices) -> list[float]:
            batch = windows.batch(items, ids, tokenizer.start_id)
            losses = task.cross_entropy(self._model(batch), batch).per_row
            return np.bincount(batch.layout.rows[batch.scored], losses.cpu().numpy()).tolist()

        size = self._settings.batch.eval_size
        with self._decoding(self._settings.decode) as lanes:
            losses = map_batched(run, windows.lengths, size, lanes, tokenizer.most_positions)
        return (-np.bincount(windows.documents, losses)).tolist()

    def _generate(
        self, prompt: str, length: int, sampling: Sampling, add: Callable[[str], None]
    ) -> None:
        if not self._stops:
            return super()._generate(prompt, length, sampling, add)
        require_text([prompt])
        chat = as_prompt(prompt, "the prompt")
        (ids,) = self._prompts([chat], ["the prompt"])
        add("" if self._is_answered(chat) else prompt)
        said = ""

        def show(answer: list[int], is_whole: bool = False) -> None:
            nonlocal said
            text = self._text_of(chat, ids, answer)
            if is_whole or not text.endswith("\ufffd"):  # the rest of a character may follow
                add(text[len(said) :])
                said = text

        with self._decoding(self._settings.decode, divide=False):
            (answer,) = self._answerer(sampling).answer([ids], [length], show)
        return show(answer.ids, is_whole=True)

    def _complete(
        self, chats: list[Chat], names: Sequence[str], length: int, sampling: Sampling
    ) -> list[str]:
        if not self._stops:
            return super()._complete(chats, names, length, sampling)
        prompts, size = self._prompts(chats, names), self._settings.batch.eval_size
        with self._decoding(self._settings.decode, divide=False) as lanes:
            answerer = self._answerer(sampling)
            answers = answerer.answer_all(prompts, [length] * len(prompts), size, lanes)
        rows = list(zip(chats, prompts, answers, names, strict=True))
        cut = [name for chat, _, x, name in rows if self._is_answered(chat) and not x.has_ended]
        if cut:
            log.warning("answers that were cut before their end: %d (%s)", len(cut), first_few(cut))
        return [self._text_of(chat, prompt, answer.ids) for chat, prompt, answer, _ in rows]

    @property
    def _stops(self) -> bool:
        """A model from nothing that has learned only text has no token for an end."""
        return self._assets.chat.answers or isinstance(self._assets, PublishedTokenizer)

    def _is_answered(self, chat: Chat) -> bool:
        return self._assets.chat.answers or len(chat) > 1

    def _prompts(self, chats: list[Chat], names: Sequence[str]) -> list[list[int]]:
        prompts, problems = [], []
        for chat, name in zip(chats, names, strict=True):
            try:
                prompts.append(self._prompt(chat))
            except InputError as error:
                problems.append(f"{name}: {error}")
        refuse(problems)
        return prompts

    def _prompt(self, chat: Chat) -> list[int]:
        tokenizer = self._assets
        if self._is_answered(chat):
            ids = tokenizer.encode_prompt(chat)
        else:
            ids = tokenizer.encode_start(chat[0].content)
        if not 0 < len(ids) <= tokenizer.longest:
            raise InputError(f"the model reads from 1 to {tokenizer.longest:,} tokens; shorten it")
        return ids

    def _text_of(self, chat: Chat, prompt: list[int], ids: list[int]) -> str:
        return self._assets.continuation([] if self._is_answered(chat) else prompt, ids)

    def _answerer(self, sampling: Sampling) -> Answerer:
        return Answerer(self._model, self._stack, self._assets, sampling)

    @cached_property
    def _stack(self) -> Stack:
        return stack_of(self._model)

    @cached_property
    def _kinds_of_pieces(self) -> tuple[Indices, Indices]:
        """List those that have a control character, and those that begin with no space."""
        pieces = self._assets.pieces
        controls = np.flatnonzero([bool(_CONTROL.search(piece)) for piece in pieces])
        return controls, np.flatnonzero([not piece.startswith(b" ") for piece in pieces])

    def _continue(self, prompt: str, draw: Draw) -> Iterator[str]:
        """A space belongs to the piece after it. So one that ends the prompt is not read, but
        must begin the first piece that is drawn."""
        space = " " if prompt.endswith(" ") else ""
        controls, unspaced = self._kinds_of_pieces
        reader, end = CachedReader(self._model, self._stack), self._assets.end_id

        def step(tokens: Sequence[int], banned: Indices) -> tuple[Floats, Indices]:
            if self._settings.decode.lines_apart is True and end in tokens:
                reader.tokens.clear()
                tokens = tokens[len(tokens) - 1 - tokens[::-1].index(end) :]
            logits = reader.read(tokens)
            logits[banned] = -np.inf
            return logits, controls

        context = self._context(prompt.removesuffix(space))
        cannot_begin = np.union1d(controls, unspaced) if space else controls
        parts = self._assets.spell(draw(step, context, cannot_begin))
        return (part if index else part.removeprefix(space) for index, part in enumerate(parts))
