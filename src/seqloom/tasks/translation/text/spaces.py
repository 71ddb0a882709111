"""The spaces that typography asks for, such as the no-break space before a French colon."""

import re

SPECIAL_SPACES = "\u00a0\u202f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))


def spaced(text: str, kept: str = SPECIAL_SPACES) -> str:
    """Strip a text, and make one space of each run of white space but for those that are kept."""
    if text.isprintable() and "  " not in text:
        return text.strip()
    return re.sub(rf"[^\S{kept}]+", " ", text.strip())
