"""Telling whether a column's name or a file's code is that of a language."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

from babel import Locale, UnknownLocaleError
from babel.core import get_global

from seqloom.formats.names import is_usual_word, words_of
from seqloom.formats.text import plain_name

_FILLERS = {"text", "sentence", "sentences", "translation", "lang", "source", "target"}
"""Words that may stand beside a language in the name of its column, as in `text_en`."""

_LOCALE = re.compile(r"([a-z]{2,3})(?:[-_](?:[a-z]{2}|\d{3}|han[st]|latn|cyrl|arab|deva))+")
_LONGEST_NAME = 60
_WIDELY_WRITTEN = """ar bg cs da de el es fa fi fr he hi hu id it ja ko nl no pl pt ro ru sk sv th
tr uk vi zh en"""
_SIDES = ("src", "tgt", "trg", "in", "out")
_NORWEGIAN = {"no", "nb"}  # nearly all that is written under the first is in the second


def best_matches(codes: Sequence[str], language: str) -> list[int]:
    """Find the codes that are the language's own or, failing that, of it in another spelling.

    So `es` finds `es-MX` unless there is an `es` or an `es-ES`, and `es-AR` never finds `es-MX`.
    """
    exact = [i for i, code in enumerate(codes) if canonical(code) == canonical(language)]
    return exact or [
        i
        for i, code in enumerate(codes)
        if is_language(code, language) and not (_has_variant(code) and _has_variant(language))
    ]


def canonical(code: str) -> str:
    """Spell a code one way, without the region if that is the language's usual one, as in de-DE."""
    language, *rest = name_words(code) or [""]
    likely = get_global("likely_subtags").get(language, "").rpartition("_")[2].lower()
    usual = "pt" if language == "pt" else likely  # to translators, Brazil's is always pt-BR
    return language if rest == [usual] else "-".join([language, *rest])


def are_different(code: str, other: str) -> bool:
    """Tell whether both name real languages, and not the same one in the same script."""
    if not all(map(_is_real, (code, other))):
        return False
    if not is_language(code, other):
        return {language_part(code), language_part(other)} != _NORWEGIAN
    return _has_variant(code) and _has_variant(other) and _script_of(code) != _script_of(other)


def code_of(name: str) -> str:
    """Return the code of the one language that a column's name mentions, or nothing.

    A language's name may stand among any words, and its code only among the usual ones.
    """
    if _has_variant(name):
        return name if _is_real(name) else ""
    if len(name) > _LONGEST_NAME or name.endswith(tuple(".!?")):
        return ""
    codes, names = _spellings()
    words = [word for word in words_of(name) if not is_usual_word(word)]
    for whole in language_part(name), " ".join(words):
        if code := codes.get(whole) or names.get(whole):
            return code
    mentioned = {names[word] for word in words if word in names}
    return mentioned.pop() if len(mentioned) == 1 else ""


def code_among(codes: Sequence[str], language: str) -> str:
    """Find a language among codes of any standard, as in `deu_Latn`, or return nothing."""
    own = [x for x in codes if is_language(re.split("[_-]", x)[0], language_part(language))]
    exact = [x for x in codes if canonical(x) == canonical(language)]
    in_script = [x for x in own if x.lower().endswith(_script_of(language))]
    return next(iter(exact or in_script or own), "")


def english_name(language: str) -> str:
    names = Locale("en").languages
    return next((names[x] for x in sorted(_names_of(language), key=len) if x in names), language)


def is_language(name: str, language: str) -> bool:
    return plain_name(name) == plain_name(language) or language_part(name) in _names_of(language)


def name_words(name: str) -> list[str]:
    return [
        word for word in re.findall(r"[^\s_.()\[\]-]+", name.casefold()) if word not in _FILLERS
    ]


def language_part(name: str) -> str:
    """Strip `en-US`, `English (US)` or `translation.en` down to the language."""
    if len(name) > _LONGEST_NAME or name.endswith("."):
        return ""
    name = re.sub(r"\s*\(.*\)$", "", name.rpartition(".")[2])
    locale = _LOCALE.fullmatch(name.casefold())
    return locale[1] if locale else " ".join(name_words(name))


@cache
def common_names() -> dict[str, str]:
    """Map the two-letter codes and the English names of languages to their codes."""
    english = {str(code): name for code, name in Locale("en").languages.items()}
    codes = {code: code for code in english if len(code) == 2}
    return codes | {" ".join(name_words(english[code])): code for code in codes}


@cache
def _spellings() -> tuple[dict[str, str], dict[str, str]]:
    """Map the languages' codes, and their names in the widely written ones, to their codes."""
    written = _WIDELY_WRITTEN.split()
    aliases = {x: code for x, code in get_global("language_aliases").items() if code in written}
    names = {
        " ".join(name_words(name)): str(code)
        for locale in written
        for code, name in Locale(locale).languages.items()
        if len(str(code)) == 2 or (locale == "en" and "_" not in str(code))
    }
    return aliases | common_names(), names


def _is_real(code: str) -> bool:
    """A file's suffix such as `src` names no language."""
    names = _names_of(code) - {"und", "mul", "zxx"} if code else set()
    known = common_names().keys() | Locale("en").languages.keys()
    return language_part(code) not in _SIDES and not names.isdisjoint(known)


def _script_of(code: str) -> str:
    language, *rest = name_words(code) or [""]
    likely = get_global("likely_subtags")
    tags = likely.get("_".join([language, *map(str.upper, rest[:1])])) or likely.get(language, "")
    return next((x.lower() for x in (*rest, *tags.split("_")) if len(x) == 4), "")


def _has_variant(code: str) -> bool:
    return bool(_LOCALE.fullmatch(code.casefold()))


@cache
def _names_of(language: str) -> set[str]:
    """Collect a language's codes, and its names in English and in itself."""
    given = language_part(language)
    aliases = get_global("language_aliases")
    code = common_names().get(given) or aliases.get(given, given).partition("_")[0]
    names = {given, code, Locale("en").languages.get(code, code)}
    names |= {alias for alias, canonical in aliases.items() if canonical == code}
    with suppress(ValueError, UnknownLocaleError):
        names.add(Locale(code).get_language_name() or code)
    return {" ".join(name_words(name)) for name in names} - {""}
