"""Getting each message's translation: from the memory, or else piece by piece from a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

from seqloom.formats.messages import icu
from seqloom.formats.messages.accelerators import Accelerators, put_back
from seqloom.formats.messages.lines import lines_of, wrapped
from seqloom.formats.messages.memory import Memory
from seqloom.formats.messages.message import Filling, Message, Places, with_edges_of
from seqloom.formats.text import single_spaced

Rewrite = Callable[[Message, Callable[[str], str]], str]
"""Translates a message, given what translates a plain piece of text."""

_SHOWN_CHARACTERS = 300


@dataclass(frozen=True)
class Filler:
    translate: Callable[[list[str]], Sequence[tuple[str, float]]]
    """Gives each line's translation, with its score."""
    language: str = ""
    memory: Memory = field(default_factory=Memory)
    spans_of: Callable[[str], Places] = lambda _: ()
    check: Callable[[str, str], Sequence[str]] = lambda source, translation: ()
    """Names the checks that a translation fails."""
    accelerators: Accelerators | None = None

    def fill(self, messages: Sequence[Message]) -> list[Filling]:
        """Return translations that the messages can spell, or else their sources.

        If a translation has lost an inline mark, the runs between the marks go one by one.
        """
        found = dict(enumerate(map(self.memory.recall, messages)))
        fillings: dict[int, Filling] = {}
        for rewrite in self._whole, self._by_run, None:
            for number, filling in found.items():
                message = messages[number]
                if filling and (
                    filling.written or filling.text == message.text or message.spelled(filling.text)
                ):
                    fillings[number] = filling
            left = [number for number in found if number not in fillings]
            wanted = [messages[number] for number in left]
            made = self._from_model(wanted, rewrite) if rewrite else map(_untranslated, wanted)
            found = dict(zip(left, made, strict=True))
        return [found.get(number) or fillings[number] for number in range(len(messages))]

    def fill_for_review(self, messages: Sequence[Message]) -> list[Filling]:
        """Also note the nearest match of each that the model translated."""
        fillings = self.fill(messages)
        new = [number for number, filling in enumerate(fillings) if not filling.is_recalled]
        nearest = self.memory.nearest([messages[number].text for number in new])
        for number, match in zip(new, nearest, strict=True):
            if match:
                similarity, (source, translation, *_) = match
                note = (
                    f"nearest match, {similarity}%: {_shown(source.text)} -> {_shown(translation)}"
                )
                fillings[number] = replace(fillings[number], notes=[*fillings[number].notes, note])
        return fillings

    def _from_model(self, messages: Sequence[Message], rewrite: Rewrite) -> list[Filling]:
        """Go through the messages twice: to gather their pieces, and to put in the translations."""
        by_message: list[dict[str, str]] = [{} for _ in messages]
        for message, own in zip(messages, by_message, strict=True):
            rewrite(message, lambda piece, own=own: own.setdefault(piece, piece))  # type: ignore[misc]
        pieces = list(dict.fromkeys(chain.from_iterable(by_message)))
        results = dict(zip(pieces, self.translate(pieces) if pieces else (), strict=True))
        fillings = []
        for message, own in zip(messages, by_message, strict=True):
            failed = sorted({name for x in own for name in self.check(x, results[x][0])})
            score = min((results[piece][1] for piece in own), default=0.0)
            notes = [f"from the model, score {score:.2f}"]
            notes += [f"failed checks: {', '.join(failed)}"] * bool(failed)
            text = rewrite(message, lambda piece: results[piece][0])
            fillings.append(Filling(text, notes=notes, failed=failed))
        return fillings

    def _whole(self, message: Message, translate: Callable[[str], str]) -> str:
        text, key = (
            self.accelerators.take(message.text) if self.accelerators else (message.text, "")
        )
        by_line = partial(self._by_line, translate=translate, keeps_lines=message.keeps_lines)
        if icu.has_choices(text):
            return icu.translated(message.text, by_line, self.language)
        if (translation := by_line(text)) == text:
            return message.text
        return put_back(key, translation, self.spans_of(translation)) if key else translation

    def _by_run(self, message: Message, translate: Callable[[str], str]) -> str:
        if icu.has_choices(message.text):  # its runs would have parts of its syntax
            return ""
        runs = message.runs_of(message.text) or []
        texts = (self._by_line(run, translate, message.keeps_lines) for run in runs)
        return "".join(chain(*zip(["", *message.stand_ins], texts, strict=True)))

    def _by_line(self, text: str, translate: Callable[[str], str], keeps_lines: bool) -> str:
        """Leave the white space around a text and, where asked, between its lines."""
        written = []
        for line in lines_of(text) if keeps_lines else [text]:
            if piece := line.strip():
                source = piece.replace("\n", " ") if keeps_lines else piece
                if (translation := translate(source)) != source:
                    count = piece.count("\n") + 1 if keeps_lines else 1
                    line = with_edges_of(line, wrapped(translation, count, self.spans_of))
            written.append(line)
        return "".join(written)


def _untranslated(message: Message) -> Filling:
    return Filling(message.text, notes=["failed checks: marks"], failed=["marks"])


def _shown(text: str) -> str:
    """Make one short line of a text, with no character that could end a comment."""
    printable = "".join(x for x in single_spaced(text)[:_SHOWN_CHARACTERS] if x.isprintable())
    return f'"{printable}"'
