"""What counts as a word in a transcript, and how words are joined."""

from collections.abc import Iterable

import regex

from seqloom.formats.text import single_spaced

_OWN_WORD = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\uff70"  # each of these counts as a word

WORD = regex.compile(rf"[{_OWN_WORD}]|[^\s{_OWN_WORD}]+")

_CHARACTER = regex.compile(rf"[{_OWN_WORD}]")
_SPACE_BY_CHARACTER = regex.compile(rf"(?<=[{_OWN_WORD}]) (?=[{_OWN_WORD}\P{{Alnum}}])")


def joined(words: Iterable[str]) -> str:
    return _SPACE_BY_CHARACTER.sub("", " ".join(words))


def joined_pieces(texts: Iterable[str]) -> str:
    """Join the transcripts of the pieces of a recording, with a space if the script has them."""
    parts: list[str] = []
    for text in filter(None, map(single_spaced, texts)):
        is_unspaced = parts and _CHARACTER.match(parts[-1][-1]) and _CHARACTER.match(text)
        parts.append(text if is_unspaced else f" {text}")
    return "".join(parts).lstrip()


def with_words_apart(text: str) -> str:
    """Put spaces round each character that counts as a word."""
    return _CHARACTER.sub(r" \g<0> ", text)
