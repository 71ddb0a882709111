"""What each kind of span looks like. A model stores these rules, and goes on with its own."""

from dataclasses import dataclass

from seqloom.data.records import Pattern, Record
from seqloom.formats.text import UNSPACED, WIDE_PUNCTUATION
from seqloom.tasks.translation.settings import SpanKind
from seqloom.tasks.translation.text.statistics import NUMBER

# Every repeat that can fail late is bounded, so that a search takes time in step with the line.
_IN_LINK = rf"""[^\s<>"`(){{}}\x00\u201c\u201d\u00bb\p{{ExtPict}}{UNSPACED}{WIDE_PUNCTUATION}]"""
_LINK_PART = rf"(?:{_IN_LINK}|\({_IN_LINK}{{0,99}}\)|\{{\w{{0,99}}\}}|(?<=[/=#])[{UNSPACED}]++)"
_HOST = r"(?<![\w.@-])(?:[a-zA-Z0-9-]{1,63}+\.){1,8}"
_LINK_END = r"(?<![.,;:!?'\]*\u2019\u2026])"
_BRACES = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]{0,300}+\}){0,300}+\}){0,300}+\}"
_PRINTF = (
    r"%(?:\d{1,2}\$|\([\w.]{1,99}\))?[-+#0']{0,4}(?:\*|\d{1,3})?(?:\.(?:\*|\d{1,3}|(?=f)))?"
    r"(?:<PRI\w{1,20}>|(?:hh?|ll?|[Lzjt])[diouxXeEfgG]|l[cs]|[a-zA-Z@])"
)
_NAMED = r"%(?!(?:hh|ll)[diux]%)[a-z_]{3,99}%(?![a-zA-Z])"  # as in %count%, but not in %lld%%
_NOT_A_PERCENTAGE = r"(?<!\d(?=%[-'.]?[a-zA-Z]{2}))"  # as in 10%-discount
_UNTRANSLATED_ELEMENT = (
    r"""<[a-zA-Z]\w{0,30}+(?=[^<>]{0,300}?(?:\stranslate=["']?no|\bnotranslate)\b)"""
    r"\s[^<>]{0,999}+(?<!/)>[^<>]{0,999}+</\w{1,31}>"
)
_PATTERNS: dict[SpanKind, str] = {
    "code": r"(?::[\w:-]{1,30}:)?(?:``[^`]{1,300}``|`[^`\s](?:[^`]{0,300}[^`\s])?`)_{0,2}",
    "tags": rf"{_UNTRANSLATED_ELEMENT}|"
    r"""</?\d{1,3}\s?/?>|</?[a-zA-Z][\w:.-]{0,99}+"""
    r"""(?:\s(?:"[^"]{0,999}+"|'[^']{0,999}+'|[^<>]){0,999}+|/)?>"""
    r"|<!--.{0,999}?-->|&(?:[a-zA-Z]\w{1,30}|#\d{1,7}|#x\p{AHex}{1,6});",
    "emails": r"(?<![a-zA-Z0-9._%+-])(?:mailto:)?[a-zA-Z0-9._%+-]{1,64}+@"
    r"(?:[a-zA-Z0-9-]{1,63}+\.){1,8}[a-zA-Z]{2,24}",
    "links": rf"(?:(?i:(?:https?|s?ftp|file|ssh|git)://|(?<![a-z])www\.)|{_HOST}[a-z]{{2,6}}/(?=\w))"
    rf"{_LINK_PART}{{1,9999}}{_LINK_END}|{_HOST}(?:com|org|net|edu|gov|io)(?:\.[a-z]{{2}})?(?![a-z])",
    "placeholders": rf"[$%]?{_BRACES}|%%|{_NAMED}|%L\d{{1,2}}|{_NOT_A_PERCENTAGE}{_PRINTF}"
    r"|(?<!\d)%\d{1,2}(?!\d)|\$[a-zA-Z_][a-zA-Z0-9_]*+|(?<=[^\s|])\|(?=[^\s|])",
    "emoji": r"(?:(?=\p{ExtPict}|\p{RI}|[#*0-9]\ufe0f?\u20e3)\X)++",
    "numbers": NUMBER,
}
_HINT = r"[%${<&@`|/\d\x00-\x08\x0e-\x1b\xa9\xae\u0250-\U0010ffff]|\.\w"


@dataclass(frozen=True)
class SpanRules(Record):
    file_name = "spans.json"

    patterns: dict[SpanKind, Pattern]
    """In the order in which they are tried at one place. Foreign scripts come after."""
    hint: Pattern
    """A line of Latin letters without a match has no span. It is quicker to find."""


def current_span_rules() -> SpanRules:
    """Return the rules that a new model gets."""
    return SpanRules(_PATTERNS, _HINT)
