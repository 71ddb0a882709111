"""Reading spans and tagged tokens, as annotation programs and data sets write them."""

import json
import logging
import random
import unicodedata

import pyarrow as pa
import pytest
import regex
from corpora import write_lines
from pyarrow import parquet

from seqloom import InputError
from seqloom.formats.conll import entities
from seqloom.formats.spans import cut_words
from seqloom.tasks.encoder.labels.settings import WordDataSettings
from seqloom.tasks.encoder.labels.tagged_files import find_tagged_files

pytestmark = pytest.mark.quick

NAMES = ["Oslo", "Mira Holt", "Jean-Paul", "Zoe\u0308 O'Brien", "AT&T", "東京", "दिल्ली", "U.S."]
FILLERS = [
    "flew to",
    "😀",
    "👩🏽‍🚒 and",
    "cafe\u0301",
    "\r\n",
    "a\r\n\r\nb",
    "\t",
    "に行く",
    "1,500",
]
AROUND = [("", ""), ("(", "),"), ("", "'s"), ("«", "»"), ("/", "!"), ("😀", "")]
COUNTS = {
    "characters": len,
    "UTF-16": lambda text: len(text.encode("utf-16-le")) // 2,
    "one for CR LF": lambda text: len(text.replace("\r\n", "\n")),
    "UTF-16, one for CR LF": lambda text: len(text.replace("\r\n", "\n").encode("utf-16-le")) // 2,
    "graphemes": lambda text: len(regex.findall(r"\X", text)),
}
OSLO = (["To", "Oslo", "."], ["O", "B-LOC", "O"])


def values(spans):
    return [{"start": a, "end": b, "text": quote, "labels": [x]} for a, b, x, quote in spans]


def annotation(*spans, **others):
    results = [{"from_name": "ner", "type": "labels", "value": x} for x in values(spans)]
    return {"result": results, "was_cancelled": False} | others


def objects(spans, start="start", end="end"):
    return [{start: a, end: b, "label": label} for a, b, label, _ in spans]


WRITERS = {
    "doccano.jsonl": lambda text, spans: {"id": 1, "text": text, "label": [x[:3] for x in spans]},
    "older-doccano.txt": lambda text, spans: {"data": text, "labels": [x[:3] for x in spans]},
    "relations.jsonl": lambda text, spans: {
        "text": text,
        "entities": objects(spans, "start_offset", "end_offset"),
        "relations": [{"id": 0, "from_id": 0, "to_id": 1, "type": "in"}],
    },
    "label-studio.json": lambda text, spans: {
        "data": {"body": text, "source": "mail"},
        "annotations": [annotation(*spans)],
        "predictions": [annotation((0, 1, "WRONG", ""))],
        "file_upload": "a.csv",
    },
    "json-min.json": lambda text, spans: (
        {"note": text, "annotation_id": 7, "created_at": "2024-01-02"}
        | ({"names": values(spans)} if spans else {})
    ),
    "prodigy.jsonl": lambda text, spans: (
        {"text": text, "tokens": [{"text": "a", "start": 0, "end": 1}], "answer": "accept"}
        | ({"spans": objects(spans)} if spans else {})
    ),
    "spacy.json": lambda text, spans: [text, {"entities": [x[:3] for x in spans]}],
    "spans.parquet": lambda text, spans: {"text": text, "ents": objects(spans)},
}


def save(path, records):
    if path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(records), path)
        return path
    rows = [records] if path.suffix == ".json" else records
    return write_lines(path, [json.dumps(x, ensure_ascii=False) for x in rows])


def read(path, **settings):
    files = find_tagged_files(str(path), WordDataSettings(**settings))
    return [tuple(example) for file in files for _, example in file.read()]


def document(chance, count):
    """Return a text, its spans, some with white space at an end, and its entities."""
    text, spans, known = "So", [], []
    for _ in range(chance.randrange(5)):
        name, label = chance.choice(NAMES), chance.choice(["PER", "work of art"])
        before, after = chance.choice(AROUND)
        text += f" {chance.choice(FILLERS)} {before}"
        start = count(text) - (not before and chance.random() < 0.2)
        spans.append((start, count(text + name), label, name))
        known.append((unicodedata.normalize("NFC", name).replace(" ", ""), label))
        text += name + after
    chance.shuffle(spans)
    return text, spans, known


@pytest.mark.parametrize("counting", COUNTS)
@pytest.mark.parametrize("name", WRITERS)
def test_known_entities_come_back(name, counting, tmp_path, caplog):
    chance = random.Random(name + counting)
    documents = [document(chance, COUNTS[counting]) for _ in range(40)]
    path = save(tmp_path / name, [WRITERS[name](text, spans) for text, spans, _ in documents])
    found = [
        [("".join(words[first : last + 1]), label) for first, last, label in entities(tags)]
        for words, tags in read(path)
    ]
    assert found == [known for *_, known in documents]
    assert not [x for x in caplog.records if x.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    "cut",
    [
        "Oslo|. (|London|)|, Acme|'s ACME|’S Acme 's Paris|/|Berlin Oslo|.|Then _|Oslo|_",
        "Jean-Paul O'Brien AT&T U.S.|'s acme.com 1,500.5 10:30 well-known COVID-19 @acme #oslo",
        "Oslo|-|based anti|-|Trump l|'|Italie d|'|UE J. K. Holt see https://a.org/b?c=1|)|.",
        "東|京|に|iPhone|を|。 ที่|นี่ दिल्ली cafe\u0301|👩🏽‍🚒|🇳🇴|Oslo",
    ],
)
def test_raw_text_is_cut_as_corpora_of_tokens_are(cut):
    assert list(cut_words(cut.replace("|", ""))) == cut.replace("|", " ").split()


def test_a_long_row_of_flags_is_cut_quickly():
    assert list(cut_words("🇳🇴" * 100_000)) == ["🇳🇴"] * 100_000


def test_only_what_an_annotator_finished_is_an_example(tmp_path, caplog):
    oslo, other = (3, 7, "LOC", "Oslo"), (3, 7, "ORG", "Oslo")
    choice = {"result": [{"type": "choices", "value": {"choices": ["fine"]}}]}
    tasks = [
        [],
        [annotation(was_cancelled=True)],
        [annotation(other), annotation(oslo, ground_truth=True)],
        [annotation(oslo), choice],
    ]
    records = [
        {"data": {"text": "To Oslo."}, "annotations": x, "predictions": [annotation(other)]}
        for x in tasks
    ]
    caplog.set_level(logging.INFO, "seqloom")
    assert read(save(tmp_path / "a.json", records)) == [OSLO, OSLO, (OSLO[0], ["O"] * 3)]
    for said in [
        "texts that nobody annotated: 2 (line 1, 2)",
        "cancelled annotations: 1 (line 2)",
        "beside a ground truth: 1 (line 3)",
        "other than labelled spans: 1 (line 4)",
        "repeated texts, each an example of its own: 2",
        "read as having no entity: 1",
    ]:
        assert said in caplog.text


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({}, "nobody annotated"),
        ({"label": None}, "nobody annotated"),
        ({"annotation_id": None}, "nobody annotated"),
        ({"spans": [], "answer": "ignore"}, "rejected, ignored"),
        ({"spans": [[0, 2, "X"]], "answer": "accept", "_view_id": "ner"}, "about one span"),
        ({"text": " ", "label": []}, "without a word"),
        ({"text": None, "comment": "empty", "label": []}, "without a word"),
        ({"text": "😀東京大阪", "label": [[2, 4, "LOC"]]}, "counted in two ways"),
    ],
)
def test_a_record_that_is_left_out_is_counted(fields, said, tmp_path, caplog):
    records = [{"text": "To Oslo.", "label": [[3, 7, "LOC"]]}, {"text": "To Rome."} | fields]
    assert read(save(tmp_path / "a.jsonl", records)) == [OSLO]
    assert regex.search(rf"{said}.*: 1 \(line 2\)", caplog.text)


def test_a_byte_order_mark_inside_a_text_is_counted(tmp_path):
    record = {"text": "\ufeff東京へ", "label": [[1, 3, "LOC"]]}
    assert read(save(tmp_path / "a.jsonl", [record]))[0][1] == ["B-LOC", "I-LOC", "O"]


def test_other_texts_settle_how_one_without_spaces_is_counted(tmp_path):
    records = [
        {"text": "😀東京大阪", "label": [[2, 4, "LOC"]]},
        {"text": "😀 Oslo is far", "label": [[3, 7, "LOC"]]},
    ]
    assert read(save(tmp_path / "a.jsonl", records))[0][1] == ["O", "B-LOC", "I-LOC", "O", "O"]


def test_a_text_that_is_counted_unlike_its_file_is_not_misread(tmp_path, caplog):
    records = [{"text": "😀😀😀 to Oslo now", "label": [[x, x + 4, "LOC"]]} for x in (10, 10, 7)]
    assert [tags[4:] for _, tags in read(save(tmp_path / "a.jsonl", records))] == [
        ["B-LOC", "O"]
    ] * 2
    assert "counted in two ways: 1 (line 3)" in caplog.text


def test_a_span_that_is_changed_or_left_out_is_counted(tmp_path, caplog):
    rejected = {"start": 13, "end": 15, "label": "X", "answer": "reject"}
    spans = [[8, 12, "LOC"], [0, 12, "ORG"], [0, 12, "ORG"], [12, 13, "X"], [16, 19, "LOC"]]
    path = save(
        tmp_path / "a.jsonl", [{"text": "Bank of Oslo in Rome", "spans": [*spans, rejected]}]
    )
    assert read(path)[0][1] == ["B-ORG", "I-ORG", "I-ORG", "O", "B-LOC"]
    for said in "earlier one", "spans without a word", "inside a word", "rejected spans":
        assert f"{said}: 1 (line 1)" in caplog.text


@pytest.mark.parametrize(
    ("record", "said"),
    [
        (
            {"text": "Oslo", "label": [[0, 5, "LOC"]]},
            "from 0 to 5 does not lie within the text's 4",
        ),
        ({"text": "Oslo", "label": [[3, 1, "LOC"]]}, "from 3 to 1 does not lie"),
        ({"text": "Oslo", "label": values([(0, 4, "LOC", "Rome")])}, "be 'Rome', but .* 'Oslo'"),
        ({"text": "Oslo", "label": [[0, 4, 17]]}, "the name of a label"),
        ({"text": "Oslo", "label": values([("/p[1]", 4, "LOC", "")])}, "two offsets"),
        ({"text": "Oslo\0", "label": []}, "a NUL"),
        ({"title": "a", "body": "b", "label": []}, "cannot tell the text among 'title', 'body'"),
        ({"text": "ab", "ents": [[0, 2, "A"]], "spans": [[0, 2, "B"]]}, "data.columns=ents; "),
        ({"source": "mail", "label": []}, "cannot tell the text among 'source', 'label'"),
        ({"data": {"text": "a"}, "annotations": [{}]}, "no list under 'result'"),
        ({"tokens": ["a", "b"], "ner_tags": ["O"]}, "2 tokens, but 1 tags"),
        ({"tokens": ["a"], "ner_tags": [3]}, "the number 3, and the file does not name it"),
        ("Oslo", "not a JSON object"),
    ],
)
def test_a_fault_is_refused_with_its_line(record, said, tmp_path):
    path = save(tmp_path / "a.jsonl", [{"text": "So", "label": []}, record])
    with pytest.raises(InputError, match=f"a.jsonl, line 2: .*{said}"):
        read(path)


@pytest.mark.parametrize("label", ["good", ["good"]])
def test_labels_of_whole_texts_are_refused(label, tmp_path):
    with pytest.raises(InputError, match="has no annotated text with spans.*'text', 'label'"):
        read(save(tmp_path / "a.jsonl", [{"text": "So", "label": label}]))


def test_data_columns_names_the_keys(tmp_path):
    spans = {"a": "To Oslo.", "b": "To Rome.", "Annotations": [[3, 7, "LOC"]]}
    assert read(save(tmp_path / "a.jsonl", [spans]), columns="a,Annotations") == [OSLO]
    tokens = {"tokens": OSLO[0], "ner_tags": OSLO[1], "xpos": ["P", "N", "?"]}
    path = save(tmp_path / "b.jsonl", [tokens, {"tokens": ["So"], "labels": []}])
    assert read(path) == [OSLO]
    assert read(path, columns="xpos", unlabelled="?") == [(OSLO[0], ["P", "N", ""])]


@pytest.mark.parametrize("wrap", [lambda x: {"feature": x, "_type": "Sequence"}, lambda x: [x]])
def test_parquet_names_its_tags(wrap, tmp_path, caplog):
    table = pa.table({"tokens": [OSLO[0], ["hidden"]], "ner_tags": [[0, 1, 0], [-1]]})
    features = {"tokens": wrap({"dtype": "string"}), "ner_tags": wrap({"names": ["O", "B-LOC"]})}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(table.replace_schema_metadata(metadata), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [OSLO]
    assert "words without a label: 1 (line 2)" in caplog.text


def test_a_folder_gives_its_records_and_says_what_else_it_has(tmp_path, caplog):
    caplog.set_level(logging.INFO, "seqloom")
    for name in "doccano.jsonl", "label-studio.json", "spans.parquet":
        save(tmp_path / name, [WRITERS[name]("To Oslo.", [(3, 7, "LOC", "Oslo")])])
    write_lines(tmp_path / "README.md", ["Our corpus"])
    assert read(tmp_path) == [OSLO] * 3
    assert regex.search("not read: 1 .*README.md", caplog.text)
