"""Sets of characters, to go inside a class of the `regex` library."""

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
"""The scripts that put no space between words."""

WIDE_PUNCTUATION = r"\u3001-\u303f\uff01-\uff0f\uff1a-\uff20\uff5f-\uff64"
"""The punctuation of Chinese and Japanese, which no space follows."""
