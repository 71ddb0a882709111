"""Transcripts as words, and as the symbols that a model spells them with."""

from collections.abc import Iterable

import regex

from seqloom.data.text import normalise_text, single_spaced
from seqloom.data.tokenizers import Subwords, Tokenizer

_OWN_WORD = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\uff70"  # each of these counts as a word

WORD = regex.compile(rf"[{_OWN_WORD}]|[^\s{_OWN_WORD}]+")

_CHARACTER = regex.compile(rf"[{_OWN_WORD}]")
_SPACE_BY_CHARACTER = regex.compile(rf"(?<=[{_OWN_WORD}]) (?=[{_OWN_WORD}\P{{Alnum}}])")
_PUNCTUATION = regex.compile(r"(?!(?<=[\p{L}\p{M}])'\p{L})\p{P}")


def normalised(text: str) -> str:
    """Put text in lower case, with a space for all punctuation but an apostrophe inside a word."""
    lower = normalise_text(text.replace("\u0130", "i").lower()).replace("\u2019", "'")
    return single_spaced(_PUNCTUATION.sub(" ", lower))


def joined(words: Iterable[str]) -> str:
    return _SPACE_BY_CHARACTER.sub("", " ".join(words))


def joined_pieces(texts: Iterable[str]) -> str:
    """Join what was heard in the pieces of a recording, with a space where the script has them."""
    parts: list[str] = []
    for text in filter(None, map(single_spaced, texts)):
        is_unspaced = parts and _CHARACTER.match(parts[-1][-1]) and _CHARACTER.match(text)
        parts.append(text if is_unspaced else f" {text}")
    return "".join(parts).lstrip()


def with_words_apart(text: str) -> str:
    """Put spaces round each character that counts as a word."""
    return _CHARACTER.sub(r" \g<0> ", text)


def spellings_of(tokenizer: Tokenizer) -> list[str]:
    """Return the text of each symbol, with any space that it has."""
    spell = tokenizer.decode_fragment if isinstance(tokenizer, Subwords) else tokenizer.decode
    return [spell([symbol]) for symbol in range(len(tokenizer))]


def encode_word(tokenizer: Tokenizer, word: str, is_first: bool, follows_space: bool) -> list[int]:
    """Return the symbols that a word has in its transcript, with any space before it."""
    if isinstance(tokenizer, Subwords):
        return tokenizer.encode_fragment(f" {word}" if is_first or follows_space else word)
    needs_space = follows_space and not is_first and " " in tokenizer.symbols
    return tokenizer.encode([f" {word}" if needs_space else word])[0]
