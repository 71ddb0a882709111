"""Records of tokens with their tags, and of texts with spans, as annotation programs write them."""

import json
import re
import reprlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from seqloom.errors import InputError, first_few, import_extra, log, quoted
from seqloom.formats.conll import Sentence
from seqloom.formats.json_records import flatten_record, read_records
from seqloom.formats.kinds import Kind, kind_of
from seqloom.formats.names import TEXTS, is_among
from seqloom.formats.spans import COUNTINGS, Placed, Span, cut_words, place_spans
from seqloom.formats.tables import note_left_out
from seqloom.formats.tables.header import Chosen, TwoReadings
from seqloom.formats.tables.records import Record, as_text, read_parquet
from seqloom.formats.text import normalise_text, single_spaced

_TOKENS = ("tokens", "words")
_TAGS = ("ner_tags", "ner", "tags", "labels", "label", "upos", "pos_tags")
_SPANS = ("label", "labels", "entities", "ents", "spans")
_NOT_TEXTS = ("id", "annotator", "annotation_id", "created_at", "updated_at")
_OFFSET = re.compile(r"(\d{1,12})(?:\.0)?")
_IMPOSSIBLE = 10
"""A span that a counting cannot place tells against it as much as this many odd ones."""


class TaggedRecords:
    """A file of JSON or Parquet, which is read once. Spans become BIO tags."""

    def __init__(self, name: str, encoding: str, columns: Chosen = None, unlabelled: str = "auto"):
        if len(columns or ()) > 2:
            raise InputError("data.columns must name the labels, or the words and the labels")
        self.name = name
        self._encoding = encoding
        self._unlabelled = unlabelled
        chosen = [str(column).casefold() for column in columns or ()]
        self._text_key, self._label_key = chosen[:-1], chosen[-1:]
        self._left_out: dict[str, list[int]] = defaultdict(list)
        self._widened: list[int] = []
        self._counts: Counter[str] = Counter()

    def read(self) -> Iterator[tuple[int, Sentence]]:
        """Yield each annotation of each record, after the record's line."""
        keys: list[str] = []
        seen: set[int] = set()
        for line, record in self._records():
            keys = keys or list(record)
            for words, tags in self._sentences(line, record):
                if not any(tags):
                    self._left_out["records without a word or a tag"].append(line)
                    continue
                self._counts["all"] += 1
                seen.add(hash(tuple(words)))
                yield line, (words, tags)
        if keys and not seen:
            raise InputError(
                f"{self.name} has no annotated text with spans, and no tokens with tags. Its first "
                f"record has {quoted(keys)}; if two of those are such, name them with data.columns"
            )
        self._report(len(seen))

    def _report(self, different: int) -> None:
        for what, lines in self._left_out.items():
            note_left_out(self.name, lines, what)
        if lines := self._widened:
            said = "%s: widened spans that begin or end inside a word: %s (line %s)"
            log.warning(said, self.name, f"{len(lines):,}", first_few(lines))
        for counting in COUNTINGS[1:]:
            if self._counts[counting]:
                log.info("%s: reading offsets as %s", self.name, counting)
        if repeats := self._counts["all"] - different:
            log.info("%s: repeated texts, each an example of its own: %d", self.name, repeats)
        if empty := self._counts["empty"]:
            (log.warning if 2 * empty > self._counts["all"] else log.info)(
                "%s: texts with an empty list of spans, which are read as having no entity: %d. "
                "Remove any that nobody has annotated",
                self.name,
                empty,
            )

    def _records(self) -> Iterator[tuple[int, Record]]:
        if kind_of(self.name) == Kind.PARQUET:
            yield from read_parquet(self.name)
            return
        for line, value in read_records(self.name, self._encoding):
            match value:
                case [str(text), dict(others)]:  # spaCy's
                    value = others | {"text": text}
                case dict():
                    pass
                case _:
                    raise InputError(f"{self._at(line)}: the record is not a JSON object")
            yield line, flatten_record(value, self._at(line))

    def _sentences(self, line: int, record: Record) -> Iterator[Sentence]:
        tokens = next((x for x in self._text_key or _TOKENS if _lists(record.get(x), str)), "")
        tags = (x for x in self._label_key or _TAGS if _lists(record.get(x), str | int))
        if tokens and (key := next(tags, "")):
            yield self._tagged_tokens(line, record[tokens], record[key], key)
            return
        for spans in self._annotations(line, record, self._left_out):
            text = self._text_of(line, record)
            if (placed := self._placed(line, text, spans)) is None:
                self._left_out["texts whose offsets can be counted in two ways"].append(line)
                continue
            words = list(map(normalise_text, cut_words(text)))
            yield words, self._tags_of(line, len(words), spans, placed)

    def _tagged_tokens(self, line: int, tokens: list[Any], tags: list[Any], key: str) -> Sentence:
        where = self._at(line)
        if len(tokens) != len(tags):
            raise InputError(f"{where}: {len(tokens)} tokens, but {len(tags)} tags in {key!r}")
        nulls = [] if self._unlabelled == "auto" else self._unlabelled.split(",")
        labels = []
        for tag in tags:
            if isinstance(tag, int | float):
                names = self._class_names.get(key, [])
                if not isinstance(tag, int) or tag >= len(names):
                    raise InputError(
                        f"{where}: {key!r} has the number {tag}, and the file does not name it. "
                        "Write the tags as names, such as B-PER, or save the data set with "
                        "to_parquet, which keeps them"
                    )
                tag = names[tag] if tag >= 0 else None
            label = as_text(tag, where, key)
            labels.append("" if label in map(str.strip, nulls) else label)
        self._left_out["words without a label"] += [line] * labels.count("")
        return [as_text(token, where, "tokens") for token in tokens], labels

    @cached_property
    def _class_names(self) -> dict[str, list[str]]:
        """Read what Hugging Face's `datasets` calls the numbers in a Parquet file's lists."""
        if kind_of(self.name) == Kind.PARQUET:
            metadata = import_extra("pyarrow.parquet", "parquet").read_schema(self.name).metadata
            with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
                features = json.loads(metadata[b"huggingface"])["info"]["features"]
                items = {
                    key.casefold(): x[0] if isinstance(x, list) else x.get("feature", {})
                    for key, x in features.items()
                }
                return {key: list(x["names"]) for key, x in items.items() if "names" in x}
        return {}

    def _annotations(
        self, line: int, record: Record, left_out: dict[str, list[int]]
    ) -> Iterator[list[Span]]:
        """Yield the spans that each annotator gave."""
        if record.get("answer") in ("reject", "ignore") or record.get("_view_id") == "ner":
            left_out["texts that were rejected, ignored or asked about one span"].append(line)
            return
        given = record.get("annotations") or record.get("completions")
        if given and self._label_key != ["annotations"]:  # which would name a plain list of spans
            found = self._results(line, given, left_out)
        else:
            found = self._listed(line, record)
        if not found:
            left_out["texts that nobody annotated"].append(line)
        for items in found:
            kept = [x for x in items if not isinstance(x, dict) or x.get("answer") != "reject"]
            left_out["rejected spans"] += [line] * (len(items) - len(kept))
            yield [span for item in kept for span in _spans_in(item, self._at(line))]

    def _results(self, line: int, given: Any, left_out: dict[str, list[int]]) -> list[list[Any]]:
        """Read the annotations of a task of Label Studio's."""
        if not _all_objects(given) or not all(_all_objects(x.get("result")) for x in given):
            raise InputError(f"{self._at(line)}: an annotation has no list under 'result'")
        done = [x for x in given if not (x.get("was_cancelled") or x.get("skipped"))]
        kept = [x for x in done if x.get("ground_truth")] or done
        left_out["cancelled annotations"] += [line] * (len(given) - len(done))
        left_out["annotations beside a ground truth"] += [line] * (len(done) - len(kept))
        found = [[x.get("value") for x in own["result"] if self._is_span(x)] for own in kept]
        others = sum(len(own["result"]) for own in kept) - sum(map(len, found))
        left_out["results other than labelled spans"] += [line] * others
        return found

    def _is_span(self, result: Record) -> bool:
        is_chosen = self._label_key in ([], [str(result.get("from_name")).casefold()])
        return is_chosen and str(result.get("type", "labels")).endswith("labels")

    def _listed(self, line: int, record: Record) -> list[list[Any]]:
        """Find the spans under one of a record's keys. JSON-MIN's are named by their project."""
        if "annotation_id" in record:
            lists = (record.get(key, []) for key in self._label_key or record)
            items = [x for own in lists if _all_objects(own) for x in own if "start" in x]
            return [items] if record["annotation_id"] not in (None, "") else []
        keys = self._label_key or _SPANS
        filled = [key for key in keys if _lists(record.get(key), list | dict)]
        if any(record[key] != record[filled[0]] for key in filled):
            one, *_, other = filled
            first = f"{self._at(line)}: two keys have spans. For {one!r}"
            raise TwoReadings(first, [one], f"for {other!r}", [other])
        if filled:
            return [record[filled[0]]]
        if record.get("answer") == "accept":  # Prodigy's, which then needs no list
            return [[]]
        has_only_tokens = "text" not in record and record.keys() & _TOKENS
        return [[]] if [] in map(record.get, keys) and not has_only_tokens else []

    def _text_of(self, line: int, record: Record) -> str:
        """Go by its name. In Label Studio, where a project names it, it may be the only text."""
        keys = [x for x in record if x.removeprefix("data.") in (self._text_key or ["text"])]
        if not keys and not self._text_key:
            texts = [x for x in record if isinstance(record[x], str) and x not in _NOT_TEXTS]
            data = [x for x in texts if x.startswith("data.")]
            keys = [x for x in data or texts if is_among(x, f"{TEXTS} data")]
            keys = keys or (texts if "annotation_id" in record else data)
        if len(keys) != 1:
            raise InputError(
                f"{self._at(line)}: cannot tell the text among {quoted(keys or list(record))}; "
                "name the keys of the text and the spans with data.columns"
            )
        text = record[keys[0]]
        return str(text) if as_text(text, self._at(line), keys[0]) else ""

    def _placed(self, line: int, text: str, spans: list[Span]) -> list[Placed] | None:
        """Count offsets as fits the whole file best, unless this text leaves that in doubt."""
        placings = place_spans(text, spans)
        fits = {way: list(filter(None, own)) for way, own in placings.items() if all(own)}
        if not fits:
            start, end, _, quote = spans[min(placings.values(), key=_misfit).index(None)]
            fault = f"does not lie within the text's {len(text):,} characters"
            if quote and start <= end <= len(text):
                fault = f"should be {quote[:40]!r}, but the text has {text[start:end][:40]!r}"
            raise InputError(f"{self._at(line)}: the span from {start} to {end} {fault}")
        if all(own == placings[COUNTINGS[0]] for own in placings.values()):
            return fits[COUNTINGS[0]]
        ranks = {way: (self._misfits[way], _misfit(own)) for way, own in fits.items()}
        best = min(ranks, key=ranks.__getitem__)
        for way, rank in ranks.items():
            is_rival = rank[1] < ranks[best][1] or (rank == ranks[best] and way == COUNTINGS[1])
            if is_rival and [x.words for x in fits[way]] != [x.words for x in fits[best]]:
                return None
        self._counts[best] += 1
        return fits[best]

    @cached_property
    def _misfits(self) -> Counter[str]:
        """Add up how badly each counting fits the file."""
        totals: Counter[str] = Counter()
        for line, record in self._records():
            for spans in filter(None, self._annotations(line, record, defaultdict(list))):
                if len(placings := place_spans(self._text_of(line, record), spans)) > 1:
                    totals.update({way: _misfit(own) for way, own in placings.items()})
        return totals

    def _tags_of(self, line: int, count: int, spans: list[Span], placed: list[Placed]) -> list[str]:
        """Of spans that overlap, keep the longest, and then the first."""
        tags = ["O"] * count
        self._counts["empty"] += bool(count and not spans)
        self._widened += [line for x in placed if x.is_widened]
        labelled = dict.fromkeys(
            (x.words, span.label) for x, span in zip(placed, spans, strict=True) if x.words
        )
        self._left_out["spans without a word"] += [line for x in placed if not x.words]
        for words, label in sorted(labelled, key=lambda x: -len(x[0])):
            if any(tags[word] != "O" for word in words):
                self._left_out["spans that overlap a longer or earlier one"].append(line)
            else:
                tags[words.start : words.stop] = [f"B-{label}"] + [f"I-{label}"] * (len(words) - 1)
        return tags

    def _at(self, line: int) -> str:
        return f"{self.name}, line {line}"


def _spans_in(item: Any, where: str) -> list[Span]:
    """Read a triple or an object, which gives a span for each of its labels."""
    fields = item if isinstance(item, dict) else {}
    if isinstance(item, list):
        fields = dict(zip(("start", "end", "label"), item, strict=False))
    start, end = (
        _OFFSET.fullmatch(str(fields.get(x, fields.get(f"{x}_offset")))) for x in ("start", "end")
    )
    given = fields.get("labels", fields.get("label", fields.get("type")))
    names = given if isinstance(given, list) else [given]
    labels = [
        single_spaced(as_text(x, where, "label")) if isinstance(x, str) else "" for x in names
    ]
    if not (start and end and labels and all(labels)):
        raise InputError(
            f"{where}: a span needs two offsets and the name of a label, but one is "
            f"{reprlib.repr(item)}"
        )
    quote = str(fields.get("text") or "")
    return [Span(int(start[1]), int(end[1]), label, quote) for label in labels]


def _misfit(placed: Sequence[Placed | None]) -> int:
    return sum(x.is_odd if x else _IMPOSSIBLE for x in placed)


def _lists(value: Any, kind: Any) -> bool:
    """Tell a list that has something of that kind."""
    return isinstance(value, list) and any(isinstance(item, kind) for item in value)


def _all_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
