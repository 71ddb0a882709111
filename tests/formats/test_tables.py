"""The one reader of tables, and how bytes become text."""

import bz2
import csv
import gzip
import io
import json
import logging
import lzma
import re
import shutil
from datetime import datetime

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from corpora import sentences, tiny
from hypothesis import assume, given
from hypothesis import strategies as st
from support import events

import seqloom
from seqloom import InputError
from seqloom.api.training import check
from seqloom.formats import text
from seqloom.formats.tables import delimited, read_table, records
from seqloom.formats.tables.pairs import PairColumns
from seqloom.formats.text import LINE_LIMIT, read_lines

pytestmark = pytest.mark.quick

EN_DE = ("en", "de")
UNNAMED = (None, None)
PAIRS = [
    ("Open the café, please.", "Öffne bitte das Café."),
    ('He said "no".', "Er sagte „nein“."),
    ("One; two | three", "Eins; zwei | drei"),
    ('"Go," she said.', '"Geh", sagte sie.'),
    *((line, line.upper()) for line in sentences(8, 0)),
]


@pytest.fixture
def file(tmp_path):
    def write(content, name="table.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return write


def pairs(path, languages=EN_DE, chosen=None, encoding="utf-8"):
    rows = read_table(str(path), encoding, PairColumns(*languages), chosen)
    return [tuple(row.cells) for row in rows]


def as_csv(rows, delimiter=",", end="\n", quoting=csv.QUOTE_MINIMAL):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator=end, quoting=quoting).writerows(rows)
    return out.getvalue()


def as_tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def as_records(rows):
    names, *rest = rows
    return [
        {"id": number, "translation": dict(zip(names[::-1], row[::-1], strict=True))}
        for number, row in enumerate(rest)
    ]


def as_json_lines(records, ensure_ascii=True):
    return "".join(json.dumps(record, ensure_ascii=ensure_ascii) + "\n" for record in records)


def as_workbook(*sheets):
    workbook = openpyxl.Workbook()
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    workbook.save(content := io.BytesIO())
    return content.getvalue()


def as_parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(as_records(rows)), out := io.BytesIO())
    return out.getvalue()


def with_title(rows):
    return [["Our corpus, second edition", ""], ["Exported", "today"], ["", ""], *rows]


def in_capitals(rows):
    return [[name.upper() for name in rows[0]], *rows[1:]]


# Each takes the rows, a header first. The key is the file's name.
FORMS = {
    "commas.csv": as_csv,
    "semicolons.csv": lambda rows: as_csv(rows, ";"),
    "declared.csv": lambda rows: "sep=;\n" + as_csv(rows, ";"),
    "bars.txt": lambda rows: as_csv(rows, "|"),
    "quoted.tsv": lambda rows: as_csv(rows, "\t"),
    "all-quoted.tsv": lambda rows: as_csv(rows, "\t", quoting=csv.QUOTE_ALL),
    "nested.jsonl": lambda rows: as_json_lines(as_records(rows)),
    "array.json": lambda rows: json.dumps(as_records(rows), indent=1),
    "book.xlsx": as_workbook,
    "nested.parquet": as_parquet,
    "packed.csv.gz": lambda rows: gzip.compress(as_csv(rows).encode()),
    "packed.tsv.bz2": lambda rows: bz2.compress(as_tsv(rows).encode()),
    "packed.jsonl.xz": lambda rows: lzma.compress(as_json_lines(as_records(rows)).encode()),
    "title.csv": lambda rows: as_csv(with_title(rows)),
    "title.xlsx": lambda rows: as_workbook(with_title(rows)),
    "empty-rows.csv": lambda rows: as_csv(x for row in rows for x in ([], row, ["", ""])),
    "mark.csv": lambda rows: as_csv(rows).encode("utf-8-sig"),
    "unicode-text.txt": lambda rows: as_csv(rows, "\t", "\r\n").encode("utf-16"),
    "crlf.csv": lambda rows: as_csv(rows, end="\r\n"),
    "cr.csv": lambda rows: as_csv(rows, end="\r"),
    "CAPITALS.CSV.GZ": lambda rows: gzip.compress(as_csv(in_capitals(rows)).encode()),
    "CAPITALS.XLSX": lambda rows: as_workbook(in_capitals(rows)),
    "CAPITALS.JSONL": lambda rows: as_json_lines(as_records(in_capitals(rows))),
}


def first_loss(task, path, data, changes=None):
    changes = {"data.train": path, "data.valid": path, "train.steps": 1} | (changes or {})
    run = seqloom.train(task, f"{path}.run", tiny(task, data, changes | {"model.layers": 1}))
    return events(run.path, "train")[0]["loss"]


def translation_loss(path, data):
    changes = {"data.target": "de", "vocab.kind": "words", "batch.size": len(PAIRS)}
    return first_loss("transformer", str(path), data, changes)


@pytest.fixture(scope="module")
def clean_loss(data, tmp_path_factory):
    path = tmp_path_factory.mktemp("clean") / "clean.tsv"
    path.write_bytes(as_tsv(PAIRS).encode())
    return translation_loss(path, data)


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_corpus_gives_the_same_first_loss(name, clean_loss, data, file):
    path = file(FORMS[name]([EN_DE, *PAIRS]), name)
    assert pairs(path) == PAIRS
    assert translation_loss(path, data) == clean_loss


@pytest.mark.parametrize(("end", "inside"), [("\r", "\n"), ("\n", "\r")])
def test_breaks_inside_cells_may_outnumber_the_rows(end, inside, file):
    wanted = [(inside.join(source.split()), target) for source, target in PAIRS]
    content = as_csv([EN_DE, *wanted], end=end, quoting=csv.QUOTE_ALL)
    assert pairs(file(content, "table.csv")) == wanted


def test_another_corpus_gives_another_first_loss(clean_loss, data, file):
    assert translation_loss(file(as_tsv([EN_DE[::-1], *PAIRS])), data) != clean_loss


def test_forms_of_a_table_of_recordings_give_the_same_first_loss(data, file, tmp_path):
    rows = [line.split("\t") for line in read_lines(data / "valid.tsv")]
    for recording, _ in rows:
        shutil.copy(data / recording, tmp_path)
    wanted = first_loss("ctc", file(as_tsv(rows), "clean.tsv"), data)
    for name in "semicolons.csv", "nested.jsonl", "title.xlsx", "unicode-text.txt":
        path = file(FORMS[name]([("path", "text"), *rows]), name)
        assert first_loss("ctc", path, data) == wanted, name


@pytest.mark.parametrize(
    "content",
    [
        "German\tEnglish\nHund\tdog\n",
        "English\tFrench\tGerman\ndog\tchien\tHund\n",
        "Exported today\nDeutsch\tEnglish (US)\nHund\tdog\n",
        "id,text_de,text_en\n1,Hund,dog\n",
        "source,de-DE,en-GB\nwiki,Hund,dog\n",
        "Target Text;source_text\nHund;dog\n",
        "en,de\nen,de\ndog,Hund\nen,de\n",
        "German words/sentences,English words/sentences\nHund,dog\n",
        "Source (DE),Target (EN)\nHund,dog\n",
        "n;Deutsche Fassung (Deutsch);Englisch\n1;Hund;dog\n",
        "allemand,anglais\nHund,dog\n",
        "de_phrase,en_phrase\nHund,dog\n",
        "germanText,englishText\nHund,dog\n",
        '{"German words": "Hund", "English words": "dog"}\n',
    ],
)
def test_the_named_languages_columns_are_read(content, file):
    assert pairs(file(content)) == [("dog", "Hund")]


@pytest.mark.parametrize(
    ("content", "languages"),
    [
        ("English\tFrench\ndog\tchien\n", EN_DE),
        ("Exported\ttoday\nEnglish\tFrench\ndog\tchien\n", EN_DE),
        ("English\tFrench\tGerman\ndog\tchien\tHund\n", UNNAMED),
        ("en,de,de\ndog,Hund,Köter\n", EN_DE),
        ("id,target\n1,Hund\n", EN_DE),
        ('{"en": "dog", "fr": "chien"}\n', EN_DE),
        ("en\tde\tdog\tHund\nen\tde\tcat\tKatze\n", EN_DE),
        ("1\tdog\tHund\n2\tcat\tKatze\n3\tfox\tFuchs\n", EN_DE),
        ("a,b;c\nd,e;f\n", EN_DE),
    ],
)
def test_what_is_ambiguous_is_refused_once(content, languages, file):
    with pytest.raises(InputError, match="data.columns") as refusal:
        pairs(file(content), languages)
    assert "\n" not in str(refusal.value)


def test_three_columns_without_a_header_need_data_columns(data, file):
    path = file(as_tsv((str(number), *pair) for number, pair in enumerate(PAIRS)), "three.tsv")
    changes = {"data.train": path, "vocab.kind": "words"}
    with pytest.raises(InputError) as refusal:
        check("transformer", tiny("transformer", data, changes))
    assert str(refusal.value).count("with data.columns") == 1
    changes |= {"data.columns": "2,3"}
    found = check("transformer", tiny("transformer", data, changes))
    assert found["train"]["examples"] == len(PAIRS)


@pytest.mark.parametrize(
    ("content", "chosen"),
    [
        ("Hund\t1\tdog\nKatze\t2\tcat\n", [3, 1]),
        ("en\tde\tdog\tHund\nen\tde\tcat\tKatze\n", [3, 4]),
        ("n,Question,Answer\n1,dog,Hund\n2,cat,Katze\n", ["question", 3]),
        ("English,French,German\ndog,chien,Hund\ncat,chat,Katze\n", [1, 3]),
        ('{"q": {"a": "dog"}, "b": "Hund"}\n{"b": "Katze", "q": {"a": "cat"}}\n', ["q.a", "b"]),
    ],
)
def test_columns_are_chosen_by_name_or_number(content, chosen, file):
    assert pairs(file(content), UNNAMED, chosen) == [("dog", "Hund"), ("cat", "Katze")]


@pytest.mark.parametrize("languages", [EN_DE, UNNAMED])
def test_words_that_look_like_language_codes_are_data(languages, file):
    words = [("I", "ich"), ("you", "du"), ("it", "es"), ("we", "wir"), ("German", "Deutsch")]
    assert pairs(file(as_tsv(words)), languages) == words


@pytest.mark.parametrize(
    "header",
    [
        "English,Deutsch",
        "eng_Latn,deu_Latn",
        "Français,日本語",
        "English,Cebuano",
        "question,answer",
        "Prompt,Completion",
        "input,response",
        "text,translation",
        "sentence1,sentence2",
        "article_text,summary_text",
        "Column1,Column2",
        "0,1",
    ],
)
def test_usual_names_are_a_header_without_any_setting(header, file):
    path = file(f"{header}\ndog,Hund\n")
    assert pairs(path, UNNAMED) == pairs(path, UNNAMED, [1, 2]) == [("dog", "Hund")]


@pytest.mark.parametrize(
    "content",
    [
        "id,question,answer\n7,why,so\n",
        ",summary,text\n0,so,why\n",
        '{"answer":"so","query":"why"}',
    ],
)
def test_usual_names_say_which_way_to_read(content, file):
    assert pairs(file(content), UNNAMED) == [("why", "so")]


@pytest.mark.parametrize(
    "first",
    [
        ("question", "Frage"),
        ("question", "question"),
        ("I speak English", "Ich spreche Englisch"),
        ("French fries", "Pommes"),
        ("cat", "kat"),
        ("No answer.", "Text."),
    ],
)
def test_any_other_first_row_is_data(first, file):
    assert pairs(file(as_csv([first, ("a", "b")])), UNNAMED) == [first, ("a", "b")]


@pytest.mark.parametrize("gap", ["", "\n"])
def test_data_columns_decides_what_full_rows_above_a_header_are(gap, file, caplog):
    path = file(f"dog,Hund\ncat,Katze\n{gap}source,target\nhouse,Haus\n")
    with pytest.raises(InputError, match="line 1 .'dog'.*columns=source,target; .*columns=1,2"):
        pairs(path)
    assert pairs(path, chosen=[1, 2]) == [("dog", "Hund"), ("cat", "Katze"), ("house", "Haus")]
    assert pairs(path, chosen=["source", "target"]) == [("house", "Haus")]
    assert "rows skipped as a title: 2" in caplog.text


def test_rows_with_nothing_in_the_wanted_columns_are_counted(file, caplog):
    assert pairs(file("id,en,de\n1,,\n2,dog,Hund\n3,,\n")) == [("dog", "Hund")]
    assert "are empty: 2 (line 2, 4)" in caplog.text


@pytest.mark.parametrize(
    "row", [("first", "eins\nzwei\tdrei"), ("Steps:\tone\nthen two", "neg")], ids=range(2)
)
def test_a_quoted_cell_that_could_be_two_rows_needs_other_evidence(row, file):
    rows = [EN_DE, ("a", "b"), row]
    with pytest.raises(InputError, match="line 3: this is one row.*sep="):
        pairs(file(as_csv(rows, "\t")))
    assert pairs(file("sep=\t\n" + as_csv(rows, "\t"))) == rows[1:]
    rows.append(("two\nlines", "c"))
    assert pairs(file(as_csv(rows, "\t"))) == rows[1:]


def test_excels_escapes_and_dates_are_read_as_it_shows_them(file):
    path = file(as_workbook([EN_DE, ("nice _xD83D__xDE00_", datetime(2007, 1, 2))]), "book.xlsx")
    assert pairs(path) == [("nice 😀", "2007-01-02")]


def test_a_json_array_may_be_one_line_past_the_limit_of_lines(file, monkeypatch):
    monkeypatch.setattr(text, "LINE_LIMIT", 20)
    path = file(json.dumps({"data": as_records([EN_DE, *PAIRS])}), "a.json")
    assert pairs(path) == PAIRS


def test_a_damaged_json_array_is_refused_with_its_place(file):
    with pytest.raises(InputError, match="a.json as JSON: .*line 3"):
        pairs(file('[\n{"en": "a", "de": "b"},\n{"en": }]', "a.json"))


@pytest.mark.parametrize(
    ("content", "first"),
    [
        ('en,de\n"Open, please.","Öffne, bitte."\na,b\n', ("Open, please.", "Öffne, bitte.")),
        ("Yes, I;Ja ich\na;b\n", ("Yes, I", "Ja ich")),
        ('{"translation":{"en":"Go.","de":"Geh."}}\n{"translation":{"de":"b","en":"a"}}', None),
        ('source\ttarget\n"one \ntwo"\teins\na\tb\n', ("one \ntwo", "eins")),
        ('en,de\n "Go." , "Geh." \na,b\n', None),
        ('"id"\t"en"\t"de"\n1\t"Go."\t"Geh."\n2\t"a"\t"b"\n', None),
        ('en,de\r\n"x, y",z\rz\r\na,b\r\n', ("x, y", "z\rz")),
    ],
)
def test_separators_and_quoted_cells(content, first, file):
    assert pairs(file(content)) == [first or ("Go.", "Geh."), ("a", "b")]


def test_commas_that_are_all_followed_by_a_space_are_not_the_separator(file):
    assert pairs(file("Yes, I|Ja\nNo, you|Nein\n")) == [("Yes, I", "Ja"), ("No, you", "Nein")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('en,de\n"a","b"\n"say "x"","c"\n', "line 3: its quotation marks"),
        ('en,de\n"a\nb",c\n"open,d\ne,f\n', "line 4: its quotation marks"),
        ("en,de\na,b\nc\nd,e\nf,g,h\n", "(?s)line 3: expected 2.*line 5: expected 2"),
        ("just\nwords\n", "only one column.*give their prefix"),
        ('{"en": "a", "de": "b"}\n{"en": "c"}\n', "line 2: the record has no 'de'"),
        ('{"en": "a", "de": "b\\u0000"}\n', "line 1: 'de' has a NUL"),
        ("a\tb\nc\0\td\n", "line 2: it has a NUL"),
    ],
)
def test_faulty_rows_are_named(content, message, file):
    with pytest.raises(InputError, match=message):
        pairs(file(content))


def line_by_line(content):
    rows = (tuple(cell.strip() for cell in line.split("\t")[:2]) for line in content.splitlines())
    return list(rows)


@pytest.mark.parametrize(
    "content",
    [
        as_tsv(PAIRS),
        '"Go."\t"Geh."\nc\td\n',
        '"Go."\t"Geh."\n1\t1\n',
        '"Go."\t"Geh."\t\nsay "x"\tsag "x"\nc\td\n',
        '"It begins\t"Es beginnt\nand ends."\tund endet."\n',
        '"It begins\tEs beginnt\nand ends."\tund endet.\na 5" disk\tb\n',
        'It begins\t"Es beginnt\nand ends."\tund endet.\n',
        '"Here\tdort"\n',
        'a 5" disk\teine 5"-Diskette\n',
        "a\tb\n" * 10_000 + '"Yes, sir."\t"Ja, Herr."\n',
    ],
    ids=range(10),
)
def test_quotation_marks_between_tabs_are_read_line_by_line(content, file):
    path = file(content, "pairs.tsv")
    assert pairs(path) == line_by_line(content)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("random") / "table"


def tables(alphabet):
    cells = st.text(alphabet, min_size=1, max_size=8).map(str.strip).filter(bool)
    return st.lists(st.tuples(cells, cells), min_size=1, max_size=6)


@given(tables('ab ",;|1'))
def test_any_sentences_between_tabs_are_read_line_by_line(scratch, rows):
    quoted = [cell for row in rows for cell in row if '"' in cell]
    assume(not quoted or not all(re.fullmatch(r'"([^"]|"")*"', cell) for cell in quoted))
    scratch.write_bytes(as_tsv(rows).encode())
    assert pairs(scratch) == line_by_line(as_tsv(rows))


@pytest.mark.parametrize("limit", ["_SAMPLE_LINES", "_SAMPLE_CHARACTERS"])
def test_a_cell_may_run_past_the_lines_that_are_sampled(limit, file, monkeypatch):
    monkeypatch.setattr(delimited, limit, 25)
    rows = [("a\nb", "c"), ("d", "long\n" * 30 + "end")]
    assert pairs(file(as_csv([EN_DE, *rows], "\t"))) == rows


def test_a_workbooks_cover_is_passed_over_and_its_errors_are_named_once(file, caplog):
    table = [EN_DE, ("dog", "Hund"), (12, "#N/A"), ("cat", "#REF!")]
    path = file(as_workbook([["Notes"], ["Read me"]], table), "book.xlsx")
    assert pairs(path) == [("dog", "Hund"), ("12", ""), ("cat", "")]
    sheets, errors = (x.message for x in caplog.records if x.levelno == logging.WARNING)
    assert "only the sheet 'Sheet2' is read, and not 'Sheet1'" in sheets
    assert "B3 (#N/A), B4 (#REF!)" in errors


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.xls", "a.csv.gz"])
def test_a_file_that_is_not_what_its_name_says_is_refused(name, file):
    with pytest.raises(InputError, match=f"cannot read .*{name}"):
        pairs(file("en,de\na,b\n", name))


@pytest.mark.parametrize(
    ("encoding", "content", "line"),
    [
        ("latin-1", b"a\x80\xe9", "a\x80é"),
        ("cp1252", b"a\x80\xe9", "a€é"),
        ("iso8859_9", b"a\x80", "a\x80"),
        ("cp437", b"caf\x82", "café"),
        ("shift_jis", "東京".encode("shift_jis"), "東京"),
        ("utf-16-le", "東京".encode("utf-16-le"), "東京"),
        ("utf-32-le", "東京".encode("utf-32-le"), "東京"),
        ("cp1252", "café".encode("utf-8-sig"), "café"),
    ],
)
def test_encodings_have_pythons_meaning_and_a_mark_overrides_them(encoding, content, line, file):
    assert list(read_lines(file(content), encoding)) == [line]


def test_data_encoding_reaches_a_table(data, file):
    path = file("en;xx\ncafé;thé\n".encode("cp850"), "old.csv")
    changes = {"data.train": path, "data.valid": path, "vocab.kind": "words"}
    with pytest.raises(InputError, match="line 2: not UTF-8.*data.encoding"):
        check("transformer", tiny("transformer", data, changes))
    found = check("transformer", tiny("transformer", data, changes | {"data.encoding": "cp850"}))
    assert found["train"]["examples"] == 1


@pytest.mark.parametrize(
    ("encoding", "bad"), [("utf-8", b"\xe9"), ("ascii", b"\xe9"), ("cp1252", b"\x81")]
)
def test_a_bad_byte_is_refused_with_its_line(encoding, bad, file):
    with pytest.raises(InputError, match=f"line 20001: not {encoding.upper()}"):
        list(read_lines(file(b"fine\n" * 20_000 + bad + b"\nfine\n"), encoding))


@pytest.mark.parametrize("encoding", ["base64", "rot13", "no-such"])
def test_what_is_no_text_encoding_is_refused(encoding, file):
    with pytest.raises(InputError, match="data.encoding"):
        list(read_lines(file("text\n"), encoding))


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("a.tsv", lambda: "a\t" * 16_384 + "a", "line 1: more than 16,384 columns"),
        ("a.csv", lambda: "en,de\n" + '"a",' * 16_384 + "a", "line 2: more than 16,384 columns"),
        ("b.csv", lambda: "a," * 16_384 + "a", "line 1: more than 16,384 columns"),
        ("a.jsonl", lambda: '{"a":' * 22 + "1" + "}" * 22, "line 1: .* more than 20 deep"),
        ("b.jsonl", lambda: "[" * 100_000, "b.jsonl as JSON"),
        ("c.tsv", lambda: "a\tb\n" + "a" * (LINE_LIMIT + 1), "line 2: longer than 10,000,000"),
    ],
)
def test_what_is_past_a_limit_is_refused(name, make, message, file):
    with pytest.raises(InputError, match=message):
        pairs(file(make(), name))


@pytest.mark.parametrize("encoding", ["utf-32-le", "utf-32-be"])
def test_utf_32_is_read_when_it_is_named(encoding, file):
    assert list(read_lines(file("café\nb\n".encode(encoding)), encoding)) == ["café", "b"]


def test_a_code_on_the_other_languages_side_is_no_word(file):
    with pytest.raises(InputError, match="line 1: its header has de.*data.columns"):
        pairs(file("de\tsentence\nHund\tdog\n"))
    assert pairs(file("de\tof\nchien\tdog\n"), ("fr", "en")) == [("de", "of"), ("chien", "dog")]


def test_a_pattern_finds_tables_of_any_suffix(file, tmp_path):
    for name in "a.txt", "b.txt":
        file(as_csv([EN_DE, *PAIRS], "\t"), name)
    settings = {"data.train": tmp_path / "*.txt", "data.valid": tmp_path / "a.txt"}
    found = check("transformer", settings | {"data.source": "en", "data.target": "de"})
    assert found["train"]["examples"] == 2 * len(PAIRS)


def test_a_parquet_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_ROW_GROUP_BYTES", 10)
    pyarrow.parquet.write_table(pyarrow.table({"en": ["a"], "de": ["b"]}), tmp_path / "p.parquet")
    with pytest.raises(InputError, match="p.parquet has a row group of more than"):
        pairs(tmp_path / "p.parquet")
