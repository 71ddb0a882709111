"""What people call the columns of their tables."""

import re

SOURCES = """question prompt query instruction request text sentence phrase word term article
document dialogue before incorrect wrong noisy raw complex msgid source src input original"""
TARGETS = """answer completion response reply summary abstract highlights after correct corrected
correction clean simple simplified paraphrase rewrite definition meaning reference msgstr
translated target tgt trg output translation"""
TEXTS = """text sentence utterance review message tweet comment content question answer query
prompt response reply completion title headline subject body description summary abstract article
document passage paragraph context premise hypothesis claim evidence phrase post sms feedback"""
LABELS = """label class category intent sentiment target topic emotion polarity tag type rating
score stars spam language genre"""
NUMBERING = "id idx index number key row uuid unnamed"
_OTHERS = """segment string line column col version lang name value token formal informal front back
transcript transcription file path audio pos lemma chunk"""

_USUAL = {*f"{SOURCES} {TARGETS} {TEXTS} {LABELS} {NUMBERING} {_OTHERS}".split()}
_PLACEHOLDER = re.compile(r"(field|[vx])_?\d+", re.IGNORECASE)
_LONGEST = 60


def words_of(name: str) -> list[str]:
    """Split `reviewText`, `sentence_1` or `Text (A)`, and leave out what numbers the column."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:_LONGEST]).casefold()
    words = [word for word in re.split(r"[\s\d_./:#()\[\]-]+", spaced) if word]
    return words[:-1] if words[1:] and words[-1] in ("a", "b") else words


def is_usual_word(word: str) -> bool:
    return word in _USUAL or word.removesuffix("s") in _USUAL


def is_usual(name: str) -> bool:
    """Tell whether many tables have such a column. In `airline_sentiment` the last word decides."""
    words = words_of(name)
    if not words or len(name) > _LONGEST or name.endswith("."):
        return False
    deciding = words[-1:] if "_" in name and " " not in name else words
    return all(map(is_usual_word, deciding)) or bool(_PLACEHOLDER.fullmatch(name))


def is_among(name: str, kind: str) -> bool:
    """Tell whether a name's last word is one of a kind, such as `TEXTS`."""
    return any(
        x in kind.split() for word in words_of(name)[-1:] for x in (word, word.removesuffix("s"))
    )
