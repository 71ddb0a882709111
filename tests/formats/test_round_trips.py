"""Known examples, written as real programs write them, all come back or are refused."""

import csv
import io
import json
import re
from datetime import datetime

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqloom import InputError
from seqloom.formats.conll import ConllFile
from seqloom.formats.tables.texts import read_labelled

pytestmark = pytest.mark.quick

TEXTS = st.text('aö漢😀1 "\t,;|\n\\{\u2028', min_size=1, max_size=8).map(str.strip).filter(bool)
LABELS = st.sampled_from(["pos", "neg, or so", 'a "b"', "ünklar", ""])
HEADERS = [("text", "label"), ("Sentence", "Category"), ("review_text", "rating")]


@st.composite
def tables(draw):
    """Draw rows under a header, in any order of columns, and the examples that they hold."""
    examples = [("first", "pos"), *draw(st.lists(st.tuples(TEXTS, LABELS), max_size=6))]
    rows = [draw(st.sampled_from(HEADERS)), *examples]
    rows = [row[::-1] for row in rows] if draw(st.booleans()) else rows
    if (index := draw(st.sampled_from([None, "id", "Unnamed: 0"]))) is not None:
        rows = [(number or index, *row) for number, row in enumerate(rows)]
    return rows, [[text, label] for text, label in examples if label]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("round-trips")


def read(path):
    return [row.cells for row in read_labelled(str(path), "utf-8", None, "auto")]


@pytest.mark.parametrize("delimiter", "\t,;|")
@given(
    table=tables(),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_delimited_text(folder, delimiter, table, quoting, end, encoding):
    rows, examples = table
    with (folder / "a.txt").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter, lineterminator=end, quoting=quoting).writerows(rows)
    try:
        assert read(folder / "a.txt") == examples
    except InputError as error:
        assert "this is one row" in str(error)
        assert delimiter in "\t|"
        assert any(delimiter in str(x) and "\n" in str(x) for row in rows for x in row)


@given(tables(), st.integers(0, 2), st.booleans())
def test_excel(folder, table, margin, escapes):
    def cell(value):
        if not (escapes and isinstance(value, str)):
            return value or None
        return value.replace("😀", "_xD83D__xDE00_").replace("\n", "_x000D_\n") or None

    rows, examples = table
    workbook = openpyxl.Workbook()
    for row in [["Our labels"], []][:margin] + rows:
        workbook.active.append([None] * margin + list(map(cell, row)))
    workbook.save(content := io.BytesIO())
    (folder / "a.xlsx").write_bytes(content.getvalue())
    assert read(folder / "a.xlsx") == examples


@given(
    tables(), st.sampled_from(["string", "large_string", "category", "classes"]), st.integers(1, 9)
)
def test_parquet(folder, table, form, group):
    (names, *rows), examples = table
    columns = {x: pyarrow.array(own) for x, own in zip(names, zip(*rows, strict=True), strict=True)}
    label = next(name for name in names if name in dict(HEADERS).values())
    labels = [x or None for x in columns[label].to_pylist()]
    features = {}
    if form == "classes":
        classes = sorted(set(filter(None, labels)))
        features[label] = {"_type": "ClassLabel", "names": classes}
        columns[label] = pyarrow.array([classes.index(x) if x else -1 for x in labels])
    elif form == "category":
        columns[label] = pyarrow.array(labels).dictionary_encode()
    else:
        columns[label] = pyarrow.array(labels, form)
    if "text" in names:
        times = pyarrow.array([1_700_000_000_123_456_789] * len(rows), "timestamp[ns]")
        columns |= {"at": times, "meta": pyarrow.StructArray.from_arrays([times], ["at"])}
        columns["day"] = pyarrow.array([datetime(2020, 1, 1)] * len(rows))
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    written = pyarrow.table(columns, metadata=metadata)
    pyarrow.parquet.write_table(written, folder / "a.parquet", row_group_size=group)
    assert read(folder / "a.parquet") == examples


@pytest.mark.parametrize(
    "form", ["lines", "jq", "records", "wrapped", "split", "index", "columns", "lists"]
)
@given(tables(), st.booleans(), st.sampled_from([None, 2]), st.sampled_from([None, float("nan")]))
def test_json(folder, form, table, ensure_ascii, indent, null):
    (names, *rows), examples = table
    rows = [[cell or null for cell in row] for row in rows]
    records = [dict(zip(names, row, strict=True)) for row in rows]
    documents = {
        "records": records,
        "wrapped": {"version": "1.0", "data": records},
        "split": {"columns": names, "index": list(range(len(rows))), "data": rows},
        "index": dict(enumerate(records)),
        "columns": {name: {n: x[name] for n, x in enumerate(records)} for name in names},
        "lists": {name: [x[name] for x in records] for name in names},
    }
    values = [documents[form]] if form in documents else records
    indent = {"lines": None, "jq": 2}.get(form, indent)
    text = "\n".join(json.dumps(x, ensure_ascii=ensure_ascii, indent=indent) for x in values)
    for name in (
        ["a.json"] if form in documents else ["a.json", "a.jsonl", "a.txt"][: 3 - bool(indent)]
    ):
        (folder / name).write_text(text, encoding="utf-8")
        assert read(folder / name) == examples


WORDS = st.sampled_from(
    ["Anna", "東京", "1999", "#", "#tag", ",", ";", '"', "'s", "1-2", "text", "_"]
)
TAGS = st.sampled_from(["O", "O", "B-PER", "I-PER", "S-LOC"])
ROWS = {
    "two columns": ("", "{word}\t{tag}", True),
    "CoNLL-2003": ("-DOCSTART- -X- -X- O\n", "{word} NN B-NP {tag}", True),
    "GermEval": ("#\thttp://a.org\t[2020]", "{n}\t{word}\t{tag}\tO", True),
    "CoNLL-U": ("# newdoc", "{n}\t{word}\t_\t{tag}\t_\t_\t0\troot\t_\t_", True),
    "CoNLL-U Plus": ("# global.columns = ID FORM UPOS NE", "{n}\t{word}\tX\t{tag}", True),
    "simpletransformers": ("sentence_id,words,labels", "{sentence},{cell},{tag}", False),
    "pandas' tabs": ("\tsent\ttoken\ttag", "{n}\t{sentence}\t{cell}\t{tag}", False),
    "Kaggle": ("Sentence #,Word,POS,Tag", "{once},{cell},NN,{tag}", False),
}


@pytest.mark.parametrize("form", ROWS)
@given(st.lists(st.lists(st.tuples(WORDS, TAGS), min_size=1, max_size=4), max_size=4))
def test_conll(folder, form, sentences):
    sentences = [[("Tom", "B-PER"), ("sings", "O")], *sentences]
    head, row, has_gaps = ROWS[form]
    lines = [head]
    for number, sentence in enumerate(sentences):
        for n, (word, tag) in enumerate(sentence, 1):
            needs_quotes = re.search('["\t]' if "\t" in row else '[",]', word)
            cell = '"' + word.replace('"', '""') + '"' if needs_quotes else word
            once = f"Sentence: {number}" if n == 1 else ""
            lines.append(row.format(word=word, cell=cell, tag=tag, n=n, sentence=number, once=once))
        lines += [""] * has_gaps
    (folder / "a.txt").write_text("\n".join(lines), encoding="utf-8")
    found = ConllFile(str(folder / "a.txt"), "utf-8").read()
    assert [list(zip(*sentence, strict=True)) for _, sentence in found] == sentences
