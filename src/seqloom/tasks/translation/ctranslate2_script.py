"""Translates with the CTranslate2 model in this folder, as `seqloom translate --beam 1` does.

    python translate.py [LANGUAGE] < source.txt

It leaves out protected spans, glossaries, and the splitting of paragraphs.
"""

import json
import re
import sys
import unicodedata
from pathlib import Path

import ctranslate2
import sentencepiece


class Translator:
    def __init__(self, folder: Path = Path(__file__).parent) -> None:
        self.model = ctranslate2.Translator(str(folder))
        self.rules = json.loads((folder / "translate.json").read_bytes())
        if self.rules["vocabulary"] == "subwords":
            self.pieces = sentencepiece.SentencePieceProcessor(str(folder / "sentencepiece.model"))

    def translate(self, lines: list[str], language: str = "") -> list[str]:
        """Translate each line. `language` is the target, for a model that has several."""
        languages = self.rules["languages"]
        if languages and language not in languages:
            raise ValueError(f"name the target language: {' or '.join(languages)}")
        prefix = [languages[language]] if languages else []
        sources = [(prefix + self.encode(line))[: self.rules["longest_source"]] for line in lines]
        results = self.model.translate_batch(
            sources,
            beam_size=1,
            max_batch_size=64,
            max_input_length=0,
            max_decoding_length=max(map(self.limit_for, sources), default=1),
            suppress_sequences=[[token] for token in self.rules["unwritable"]],
        )
        return [
            self.decode(result.hypotheses[0][: self.limit_for(source)]) if source != prefix else ""
            for source, result in zip(sources, results, strict=True)
        ]

    def encode(self, line: str) -> list[str]:
        words = unicodedata.normalize("NFC", line.replace("\ufeff", "")).split()
        if self.rules["vocabulary"] == "subwords":
            return self.pieces.encode(" ".join(words), out_type=str)
        return words

    def decode(self, tokens: list[str]) -> str:
        if self.rules["vocabulary"] == "subwords":  # bytes that make no character are dropped
            text = self.pieces.decode(tokens).replace("\ufffd", "").strip()
            return re.sub(rf"[^\S{self.rules['spaces']}]+", " ", text)
        text = " ".join(tokens)
        return re.sub(r"(?<=\S)@@( |$)", "", text) if self.rules["vocabulary"] == "marked" else text

    def limit_for(self, source: list[str]) -> int:
        most, ratio = self.rules["max_length"], self.rules["max_ratio"]
        return min(int(len(source) * ratio) + 10, most) if ratio else most


if __name__ == "__main__":
    source_lines = [line.decode() for line in sys.stdin.buffer]
    for translation in Translator().translate(source_lines, *sys.argv[1:]):
        sys.stdout.buffer.write(f"{translation}\n".encode())
