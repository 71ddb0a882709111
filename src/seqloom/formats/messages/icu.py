"""ICU messages, such as `{count, plural, one{# file} other{# files}}`."""

import re
from collections.abc import Callable
from typing import NamedTuple

from seqloom.formats.messages.plurals import plural_forms

_CHOICE = re.compile(r"\{\s*[\w.]+\s*,\s*(plural|selectordinal|select)\s*,(?:\s*offset:\s*\d+)?")
_BRANCH = re.compile(r"\s*([^\s{}]+)\s*\{")
_END = re.compile(r"\s*\}")
_SIGN = re.compile(r"''|'[{}]'|[{}]")
_NUMBER = "{#}"
_BARE_NUMBER = re.compile(r"(\{[^{}]*\}|'#')|#")
_OPENS_QUOTE = re.compile(r"(?<!')'(?=[{}#]|\Z)")
_STAND_IN = re.compile(r"</?[a-z]+\d+/?>")
"""It is one of the file's inline marks, so it cannot be copied into another branch."""
_DEEPEST = 8
_LONGEST = 10_000


class _Choice(NamedTuple):
    start: int
    end: int
    head: str
    kind: str
    branches: dict[str, str]


def has_choices(text: str) -> bool:
    return len(text) <= _LONGEST and bool(_choices(text))


def translated(text: str, translate: Callable[[str], str], language: str) -> str:
    """Translate the text of each branch, and give each plural the forms of the language."""
    result = _translated(text, translate, language, is_counted=False, depth=0)
    return text if result == _translated(text, str, "", is_counted=False, depth=0) else result


def _translated(
    text: str, translate: Callable[[str], str], language: str, is_counted: bool, depth: int
) -> str:
    """The text around a lone choice moves into its branches, so that each is a whole sentence."""

    def written(choice: _Choice, before: str = "", after: str = "") -> str:
        forms = {form: form for form in choice.branches}
        is_plural = choice.kind != "select"
        if is_plural and not any(map(_STAND_IN.search, choice.branches.values())):
            forms = plural_forms(choice.branches, language, choice.kind == "selectordinal")
        rest = translate, language, is_counted or is_plural, depth + 1
        texts = (_translated(before + choice.branches[x] + after, *rest) for x in forms.values())
        branches = (f" {form}{{{text}}}" for form, text in zip(forms, texts, strict=True))
        return f"{choice.head}{''.join(branches)}}}"

    if depth > _DEEPEST:
        return text
    choices = _choices(text)
    if len(choices) == 1:
        before, after = text[: choices[0].start], text[choices[0].end :]
        if "#" not in before + after and not _STAND_IN.search(before + after):
            return written(choices[0], before, after)
    source = text
    for number, choice in reversed(list(enumerate(choices))):
        source = f"{source[: choice.start]}{{#{number}}}{source[choice.end :]}"
    source = _BARE_NUMBER.sub(lambda x: x[1] or _NUMBER, source) if is_counted else source
    result = translate(source)
    if any(result.count(sign) != source.count(sign) for sign in ("{", "}", "{#", "#")):
        result = source
    if not _OPENS_QUOTE.search(source):  # as in French, before a name
        result = _OPENS_QUOTE.sub("\u2019", result)
    for number, choice in enumerate(choices):
        result = result.replace(f"{{#{number}}}", written(choice))
    return result.replace(_NUMBER, "#")


def _choices(text: str) -> list[_Choice]:
    """Find the outermost choices. A text that has a malformed one has none."""
    choices: list[_Choice] = []
    while head := _CHOICE.search(text, choices[-1].end if choices else 0):
        branches, place = {}, head.end()
        while (branch := _BRANCH.match(text, place)) and (place := _past_close(text, branch.end())):
            branches[branch[1]] = text[branch.end() : place - 1]
        if not place or not branches or not (end := _END.match(text, place)):
            return []
        choices.append(_Choice(head.start(), end.end(), head[0], head[1], branches))
    return choices


def _past_close(text: str, start: int) -> int:
    """Find the end of the braces that are open at that place, or return 0."""
    depth = 1
    for sign in _SIGN.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(sign[0], 0)
        if not depth:
            return sign.end()
    return 0
