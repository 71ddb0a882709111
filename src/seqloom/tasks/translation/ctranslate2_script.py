"""Translates with the CTranslate2 model in this folder, as `seqloom translate --beam 1` does.

    python translate.py [LANGUAGE] < source.txt

It needs ctranslate2, sentencepiece and regex. It leaves out glossaries, memories, and the splitting
of paragraphs.
"""

import json
import re
import sys
import unicodedata
from itertools import groupby
from pathlib import Path

import ctranslate2
import sentencepiece

from seqloom.tasks.translation.text.masks import MARK, Masked
from seqloom.tasks.translation.text.spaces import spaced
from seqloom.tasks.translation.text.spans import Protection, SpanFinder


class Translator:
    def __init__(self, folder: Path = Path(__file__).parent) -> None:
        self.model = ctranslate2.Translator(str(folder))
        self.rules = json.loads((folder / "translate.json").read_bytes())
        self.finder = SpanFinder(Protection(**self.rules["protection"]))
        self.sentinels: list[str] = self.rules["sentinels"]
        self.look_alikes = dict(self.rules["look_alikes"])
        if self.rules["vocabulary"] == "subwords":
            # Protocol buffers merge. This one stops it from adding or removing spaces.
            model = (folder / "sentencepiece.model").read_bytes() + b"\x1a\x04\x18\x00\x20\x00"
            self.pieces = sentencepiece.SentencePieceProcessor(model_proto=model)

    def translate(self, lines: list[str], language: str = "") -> list[str]:
        """Translate each line. `language` is the target, for a model that has several."""
        prefixes = self.rules["prefixes"]
        if len(prefixes) > 1 and language not in prefixes:
            raise ValueError(f"name the target language: {' or '.join(prefixes)}")
        prefix = prefixes.get(language, next(iter(prefixes.values())))
        lines = [unicodedata.normalize("NFC", line.replace("\ufeff", "")) for line in lines]
        translations, faulty = self._translate(lines, prefix, with_numbers=False)
        again, _ = self._translate([lines[number] for number in faulty], prefix, with_numbers=True)
        for number, translation in zip(faulty, again, strict=True):
            translations[number] = translation
        pairs = list(zip(lines, translations, strict=True))
        return self.finder.without_copies(pairs, lambda words: self.translate(words, language))

    def _translate(
        self, lines: list[str], prefix: list[str], with_numbers: bool
    ) -> tuple[list[str], list[int]]:
        """Also return the numbers of the translations that have lost some digits."""
        masked = [self.finder.mask(line, None, with_numbers).unwrapped() for line in lines]
        by_line = [self._passages(line) for _, line, _ in masked]
        results = iter(self._search([passage for own in by_line for passage in own], prefix))
        translations, faulty = [], []
        for number, ((before, line, after), own) in enumerate(zip(masked, by_line, strict=True)):
            gaps = (Masked(" " * passage.text[-1:].isspace()) for passage in own)
            joined = Masked.joined([part for gap in gaps for part in (next(results), gap)])
            translations.append(before + self.finder.restore(joined, line) + after)
            if self.finder.has_lost_digits(line, joined):
                faulty.append(number)
        return translations, faulty

    def _passages(self, line: Masked) -> list[Masked]:
        """Cut at the bars, and where the sentinels run out."""
        most = len(self.sentinels)
        marks = [mark.start() for mark in re.finditer(MARK, line.text) if line.spans]
        cuts = {*line.around_bars(), *marks[most :: most or 1], len(line.text)}
        return line.cut_at([0, *sorted(cuts)])

    def _search(self, passages: list[Masked], prefix: list[str]) -> list[Masked]:
        """Passages go together that have as many spans, since the other sentinels are barred."""
        forced = prefix[: self.rules["moves_language"]]
        results = list(passages)
        wanted = [
            n for n, x in enumerate(passages) if x.text.strip() and self.finder.needs_translating(x)
        ]
        wanted.sort(key=lambda number: len(passages[number].spans))
        for count, own in groupby(wanted, key=lambda number: len(passages[number].spans)):
            sources = {
                n: (prefix + self.encode(passages[n]))[: self.rules["longest_source"]] for n in own
            }
            found = self.model.translate_batch(
                [source[len(forced) :] for source in sources.values()],
                [forced] * len(sources) if forced else None,
                beam_size=1,
                max_batch_size=64,
                max_input_length=0,
                min_decoding_length=len(forced) + 1,
                max_decoding_length=len(forced) + max(map(self.limit_for, sources.values())),
                suppress_sequences=[
                    [x] for x in self.rules["unwritable"] if x not in self.sentinels[:count]
                ],
            )
            for (number, source), result in zip(sources.items(), found, strict=True):
                tokens = result.hypotheses[0][len(forced) :][: self.limit_for(source)]
                results[number] = self.decode(tokens, passages[number])
        return results

    def encode(self, passage: Masked) -> list[str]:
        text = spaced(passage.text.translate(self.look_alikes), "")
        if self.rules["vocabulary"] != "subwords":
            return text.split()
        first, *fragments = f" {text}".split(MARK) if passage.spans else [f" {text}"]
        tokens: list[str] = self.pieces.encode(first, out_type=str)
        for sentinel, fragment in zip(self.sentinels, fragments, strict=False):
            tokens += [sentinel, *self.pieces.encode(fragment, out_type=str)]
        return tokens

    def decode(self, tokens: list[str], source: Masked) -> Masked:
        """Mend the sentinels: each comes once, and those that have an order come in it."""
        if self.rules["vocabulary"] != "subwords":
            text = " ".join(tokens)
            is_marked = self.rules["vocabulary"] == "marked"
            return Masked(re.sub(r"(?<=\S)@@( |$)", "", text) if is_marked else text)
        predecessors = source.predecessors()
        missing = self.sentinels[: len(predecessors)]
        fragments: list[list[str]] = [[]]
        written: list[int] = []
        for token in tokens + [x for sentinel in missing for x in ("\u2581", sentinel)]:
            if token not in self.sentinels:
                fragments[-1].append(token)
            elif (number := self.sentinels.index(token)) not in written:
                while predecessors[number] >= 0 and predecessors[number] not in written:
                    number = predecessors[number]
                written.append(number)
                fragments.append([])
        text = MARK.join(self.pieces.decode(fragment) if fragment else "" for fragment in fragments)
        text = text.replace("\ufffd", "")  # bytes that make no character
        return Masked(spaced(text, self.rules["spaces"]), [source.spans[x] for x in written])

    def limit_for(self, source: list[str]) -> int:
        most, ratio = self.rules["max_length"], self.rules["max_ratio"]
        return min(int(len(source) * ratio) + 10, most) if ratio else most


if __name__ == "__main__":
    source_lines = [line.decode() for line in sys.stdin.buffer]
    for translation in Translator().translate(source_lines, *sys.argv[1:]):
        sys.stdout.buffer.write(f"{translation}\n".encode())
