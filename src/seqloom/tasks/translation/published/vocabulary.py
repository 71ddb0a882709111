"""A published model's pieces, as SentencePiece models that have its ids and our sentinels."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from seqloom.data.tokenizers.subwords import LONGEST_PIECE, Subwords
from seqloom.pretrained.published import Published
from seqloom.pretrained.stock import blaming, library
from seqloom.tasks.translation.text.tokenizer import SENTINELS

FILES = [
    "*.spm",
    "added_tokens.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
]

_CONTROL = re.compile(r"</?[\w:]+>|>>\w+<<|__\w+__|[a-z]{3}_[A-Z][a-z]{3}|madeupword\d+")
_INITIALS = re.compile("[A-Z]{3}")

Scores = tuple[dict[str, float], bool]
"""Each piece's score, and whether text is cut by merging pairs and not by a unigram model."""


def read_vocabularies(published: Published, tokens: int) -> tuple[Subwords, Subwords]:
    """Return those of the sources and of the targets, which differ only in Marian."""
    with blaming(f"the tokenizer of {published.name}"):
        load = library().AutoTokenizer.from_pretrained
        stock = load(published.folder, trust_remote_code=False, local_files_only=True)
        ids = stock.get_vocab() | getattr(stock, "lang_token_to_id", {})
        symbols = _with_sentinels(_by_id(ids, tokens))
        controls = {x for x in symbols if _CONTROL.fullmatch(x)}
        sides = [
            Subwords.assembled(symbols, scores, controls, merges).with_controls(SENTINELS)
            for scores, merges in _scores_of(stock)
        ]
        if sides[0].end_id < 0:
            raise ValueError("it has no </s>")
        return sides[0], sides[-1]


def _by_id(ids: Mapping[str, int], tokens: int) -> list[str]:
    """A model may have more rows than its tokenizer has pieces."""
    symbols = [f"<unused:{index}>" for index in range(tokens)]
    for symbol, index in ids.items():
        if 0 <= index < tokens and 0 < len(symbol.encode()) <= LONGEST_PIECE and "\0" not in symbol:
            symbols[index] = symbol
    return symbols


def _with_sentinels(symbols: list[str]) -> list[str]:
    """Make sentinels of some initials, which a model copies without having been taught to.

    Text that has those letters is then cut into smaller pieces.
    """
    initials = (symbol for symbol in reversed(symbols) if _is_initials(symbol))
    renamed = dict(zip(initials, SENTINELS, strict=False))
    return [renamed.get(symbol, symbol) for symbol in symbols]


def _is_initials(symbol: str) -> bool:
    return bool(_INITIALS.fullmatch(symbol))


def _scores_of(stock: Any) -> Iterable[Scores]:
    if hasattr(stock, "spm_source"):
        return map(_of_sentencepiece, (stock.spm_source, stock.spm_target))
    if hasattr(stock, "sp_model"):
        return [_of_sentencepiece(stock.sp_model)]
    model = json.loads(stock.backend_tokenizer.to_str())["model"]
    if model["type"] == "Unigram":
        return [(dict(model["vocab"]), False)]
    return [({piece: -index for piece, index in model["vocab"].items()}, True)]


def _of_sentencepiece(model: Any) -> Scores:
    """The scores of merges are their ranks."""
    ids = list(range(len(model)))
    scores = dict(zip(model.id_to_piece(ids), model.get_score(ids), strict=True))
    return scores, all(score.is_integer() for score in scores.values())
