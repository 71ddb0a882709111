"""What each kind of span looks like. A model stores these rules, and goes on with its own."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

from seqloom.data.records import Pattern, Record, running_patterns
from seqloom.formats.text import UNSPACED, WIDE_PUNCTUATION
from seqloom.tasks.translation.settings import SpanKind
from seqloom.tasks.translation.text.spans import NUMBER, Protection, SpanFinder
from seqloom.tasks.translation.text.statistics import CorpusStatistics

# Every repeat that can fail late is bounded, so that a search takes time in step with the line.
_IN_LINK = rf"""[^\s<>"`(){{}}\x00\u201c\u201d\u00bb\p{{ExtPict}}{UNSPACED}{WIDE_PUNCTUATION}]"""
_LINK_PART = (
    rf"(?:(?!\[/){_IN_LINK}|\({_IN_LINK}{{0,99}}\)|\{{\w{{0,99}}\}}|(?<=[/=#])[{UNSPACED}]++)"
)
_HOST = r"(?<![\w.@-])(?:[a-zA-Z0-9-]{1,63}+\.){1,8}"
_LINK_END = r"(?<![.,;:!?'\]*\u2019\u2026])"
_BRACES = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]{0,300}+\}){0,300}+\}){0,300}+\}"
_PRINTF = (
    r"%(?:\d{1,2}\$|\([\w.]{1,99}\))?[-+#0']{0,4}(?:\*|\d{1,3})?(?:\.(?:\*|\d{1,3}|(?=f)))?"
    r"(?:<PRI\w{1,20}>|(?:hh?|ll?|[Lzjt])[diouxXeEfgG]|l[cs]|[a-zA-Z@])"
)
_NAMED = r"%(?!(?:hh|ll)[diux]%)(?:[a-z_]{3,99}|[A-Z_]{3,99})%(?![a-zA-Z])"
"""As in `%count%`, but not in `%lld%%`."""
_NOT_A_PERCENTAGE = r"(?<!\d(?=%[-'.]?[a-zA-Z]{2}))"  # as in 10%-discount
_UNTRANSLATED_ELEMENT = (
    r"""<[a-zA-Z]\w{0,30}+(?=[^<>]{0,300}?(?:\stranslate=["']?no|\bnotranslate)\b)"""
    r"\s[^<>]{0,999}+(?<!/)>[^<>]{0,999}+</\w{1,31}>"
)
_FRAMEWORKS = (  # i18next, Vue, Swift, Apple's plurals, browser extensions, MediaWiki and Laravel
    r"\$t\([^()]{1,200}\)|__[a-zA-Z]\w{0,60}?__|@(?:\.\w{1,20})?:\w[\w.]{0,99}(?<!\.)"
    r"|\\\([\w.]{1,99}\)|%#@\w{1,99}@|\$[A-Z_]\w{0,99}\$|\$\d(?![\d.,]?\d)|\\[nt]"
    r"""|(?<![^\s(\["'>]):[a-zA-Z_][a-zA-Z0-9_]{1,40}+"""
)
_BBCODE = (
    r"\[(?P<verbatim>code|codeblock|kbd|img|url|email)\].{0,999}?\[/(?P=verbatim)\]|\[/\w{1,20}\]"
    r"|\[(?P<opened>\w{1,20}+)(?:[= ][^\[\]]{0,300}+)?\](?=.{0,999}?\[/(?P=opened)\])"
    r"|\[(?:[biu*]|br|hr|\w{1,20}=[^\[\]]{1,300}+)\]"
)
_MARKDOWN = (
    r"""!?\[(?=[^\[\]]{0,300}+\]\()|\]\((?:[^()\s]|\([^()\s]{0,99}\)){0,999}+"""
    r"""(?: "[^"]{0,300}")?\)"""
    r"|\*{2,3}+|~~|(?=[*_])(?:(?<!\w)(?P<em>\*|__?)(?=[^\W_][^*_]{0,300}+(?<!\s)(?P=em)(?!\w))"
    r"(?!\w++(?<=__))|(?<=(?<!\w)[*_]{1,2}[^\W_][^*_]{0,300})(?<!\s)(?:\*|__?)(?!\w))"
)
_NAME = r"(?:[a-zA-Z0-9_.*@+~-]|%[a-z]|\{\w{0,99}\}){1,99}(?<!\.)"
_SUFFIXES = (
    "apk bat bin cfg conf cpp css csv db dll docx? exe gif gz html? ini jar java jpe?g js json log "
    "md mo mp[34] ogg pdf php png pot? py rst sh so sql svg tar toml tsv ttf txt wav webp xlsx? "
    "xml ya?ml zip"
).replace(" ", "|")
_PATHS = (
    rf"(?<![\w/.~-])(?:(?:[A-Za-z]:|%\w{{3,99}}%)\\(?:\w[\w .()-]{{0,60}}+\\){{0,50}}+{_NAME}"
    rf"|(?:[a-z]{{2,15}}://|(?:~|\.\.?)?/|[A-Za-z]:[\\/]|\\\\){_NAME}"
    rf"(?:[\\/]{_NAME}){{0,50}}+[\\/]?|[a-z]{{2,15}}://"
    rf"|(?:{_NAME}[\\/]){{1,50}}{_NAME}(?<=\w\.[a-z]\w{{1,5}})"
    rf"|\*\.\w{{1,9}}|(?:{_NAME})?\.(?:{_SUFFIXES})(?!\w))|\(\*[^()]{{0,300}}\)|;;"
)
_FLAGS = (
    r"""(?<![^\s("'\[])(?:--[a-zA-Z][a-zA-Z0-9_-]{0,99}+(?:=[\w./-]{0,99}\w)?|-[a-zA-Z](?![\w-]))"""
)
_SHORTCUTS = (
    r"(?:\b(?i:ctrl|control|alt|shift|cmd|command|meta|super|option|win) ?\+ ?"
    r"|[\u2318\u2325\u21e7])"
    r"{1,4}(?:(?:F\d{1,2}|[a-zA-Z0-9]|Enter|Return|Tab|Esc(?:ape)?|Space|Del(?:ete)?|Ins(?:ert)?"
    r"|Home|End|(?:Page ?|Pg)?(?:Up|Down|Dn)|Left|Right|Backspace|Ctrl|Alt|Shift)\b"
    r"|[-+=/\[\],.;\\])"
)
_VERSION = (
    r"(?<![\w.])(?:v\d{1,4}(?:\.\d{1,4}){1,3}|\d{1,2}\.\d{1,2}(?:\.(?:\d{1,2}|x)){1,2})"
    r"(?:-(?:alpha|beta|rc|dev)\.?\d{0,3})?(?!\.?\d)"
)
_PATTERNS: dict[SpanKind, str] = {
    "code": r"(?::[\w:-]{1,30}:)?(?:``[^`]{1,300}``|`[^`\s](?:[^`]{0,300}[^`\s])?`)_{0,2}",
    "tags": rf"{_UNTRANSLATED_ELEMENT}|"
    r"""</?\d{1,3}\s?/?>|</?[a-zA-Z][\w:.-]{0,99}+"""
    r"""(?:\s(?:"[^"]{0,999}+"|'[^']{0,999}+'|[^<>]){0,999}+|/)?>"""
    r"|<!--.{0,999}?-->|&(?:[a-zA-Z]\w{1,30}|#\d{1,7}|#x\p{AHex}{1,6});",
    "markup": f"{_BBCODE}|{_MARKDOWN}",
    "emails": r"(?<![a-zA-Z0-9._%+-])(?:mailto:)?[a-zA-Z0-9._%+-]{1,64}+@"
    r"(?:[a-zA-Z0-9-]{1,63}+\.){1,8}[a-zA-Z]{2,24}",
    "links": rf"(?:(?i:(?:https?|s?ftp|file|ssh|git)://|(?<![a-z])www\.)|{_HOST}[a-z]{{2,6}}/(?=\w))"
    rf"{_LINK_PART}{{1,9999}}{_LINK_END}|{_HOST}(?:com|org|net|edu|gov|io)(?:\.[a-z]{{2}})?(?![a-z])",
    "paths": f"{_SHORTCUTS}|{_FLAGS}|{_PATHS}",
    "placeholders": rf"{_FRAMEWORKS}|[$%#]?{_BRACES}|%%|{_NAMED}|%L\d{{1,2}}"
    rf"|{_NOT_A_PERCENTAGE}{_PRINTF}"
    r"|(?<!\d)%\d{1,2}(?!\d)|\$[a-zA-Z_][a-zA-Z0-9_]*+|(?<=[^\s|])\|(?=[^\s|])",
    "emoji": r"(?:(?=\p{ExtPict}|\p{RI}|[#*0-9]\ufe0f?\u20e3)\X)++",
    "numbers": f"(?P<version>{_VERSION})|{NUMBER}",
}
_HINT = r"[%${<&@`|/*_~+\[\]\\\d\x00-\x08\x0e-\x1b\xa9\xae\u0250-\U0010ffff]|[.:]\w|(?<!\w)-\S|;;"


@dataclass(frozen=True)
class SpanRules(Record):
    file_name = "spans.json"

    patterns: dict[SpanKind, Pattern]
    """In the order in which they are tried at one place. Foreign scripts come after."""
    hint: Pattern
    """A line of Latin letters without a match has no span. It is quicker to find."""

    def covering(self, kinds: Collection[str]) -> "SpanRules":
        """Return these rules or, if one of the kinds is newer than they are, today's."""
        is_lacking = any(kind in _PATTERNS and kind not in self.patterns for kind in kinds)
        return current_span_rules() if is_lacking else self

    def finder(
        self,
        kinds: Collection[str],
        statistics: CorpusStatistics,
        own_patterns: Sequence[str] = (),
        unwritable: str = "",
    ) -> SpanFinder:
        """Find the spans of those kinds. `unwritable` is what a published model cannot read."""
        patterns: dict[str, str] = {x: y for x, y in self.patterns.items() if x in kinds}
        foreign = [_foreign_words(statistics.scripts)] if statistics.scripts else []
        if "scripts" in kinds and (foreign or unwritable):
            patterns["scripts"] = "|".join(filter(None, [*foreign, unwritable]))
        hint_holds = "scripts" not in patterns or ("Latn" in statistics.scripts and not unwritable)
        protection = Protection(
            patterns,
            own_patterns,
            self.hint if hint_holds else "",
            statistics.rewritten,
            is_on=bool(kinds),
            copies_wordless=bool(kinds and (statistics.scripts or unwritable)),
            keeps_digits="numbers" in kinds and statistics.keeps_digits,
            folds_capitals=statistics.folds_capitals,
            copies_enclosed=bool(unwritable),
        )
        return SpanFinder(
            protection, partial(running_patterns, f"{self.file_name} or data.patterns")
        )


def current_span_rules() -> SpanRules:
    """Return the rules that a new model gets."""
    return SpanRules(_PATTERNS, _HINT)


def _foreign_words(scripts: Sequence[str]) -> str:
    """Match a run of words whose letters are of none of these scripts."""
    known = "".join(rf"\p{{Script={code}}}" for code in (*scripts, "Zyyy", "Zinh"))
    letter = rf"[^\P{{L}}{known}]"
    word = rf"{letter}(?:{letter}|[\p{{M}}\p{{Lm}}\u200c\u200d])*+"
    return rf"{word}(?: {word})*+"
