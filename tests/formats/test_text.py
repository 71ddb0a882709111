"""Reading text, tables and documents as people really save them."""

import bz2
import gzip
import io
import json
import lzma
import unicodedata

import pytest
from corpora import tiny
from hypothesis import given
from hypothesis import strategies as st

from seqloom import InputError
from seqloom.api.training import check
from seqloom.data import tokenizers
from seqloom.data.cache import cached
from seqloom.data.tokenizers import Characters, Subwords, Words
from seqloom.formats import text
from seqloom.formats.documents import detect_layout, read_sentences, split_sentences
from seqloom.formats.tables import read_table
from seqloom.formats.tables.pairs import PairColumns
from seqloom.formats.text import decode_lines, read_lines
from seqloom.tasks.translation.corpus.parallel_text import ParallelText
from seqloom.tasks.translation.settings import PairDataSettings

pytestmark = pytest.mark.quick

FORMS = {
    "crlf": ("", lambda s: s.replace("\n", "\r\n").encode()),
    "cr": ("", lambda s: s.replace("\n", "\r").encode()),
    "marks": ("", lambda s: ("\ufeff" + s.replace("\n", "\n\ufeff")).encode()),
    "utf-16": ("", lambda s: s.encode("utf-16")),
    "utf-16-be": ("", lambda s: ("\ufeff" + s).encode("utf-16-be")),
    "unended": ("", lambda s: s.removesuffix("\n").encode()),
    "decomposed": ("", lambda s: unicodedata.normalize("NFD", s).encode()),
    "gz": (".gz", lambda s: gzip.compress(s.encode())),
    "bz2": (".BZ2", lambda s: bz2.compress(s.encode())),
    "xz": (".xz", lambda s: lzma.compress(s.encode())),
}


@pytest.fixture
def file(tmp_path):
    def write(content, name="text"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return write


def decoded(content, **options):
    return list(decode_lines(io.BufferedReader(io.BytesIO(content)), "it", **options))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_lines(form, file):
    suffix, encode = FORMS[form]
    assert list(read_lines(file(encode("café au lait\n\n  naïve\n"), f"text{suffix}"))) == [
        "café au lait",
        "",
        "  naïve",
    ]


@pytest.mark.parametrize("form", ["marks", "utf-16", "crlf"])
def test_every_task_reads_its_tables_and_text_in_any_form(task, form, data, tmp_path):
    for path in data.rglob("*.*"):
        (copy := tmp_path / path.relative_to(data)).parent.mkdir(exist_ok=True)
        copy.write_bytes(
            path.read_bytes()
            if path.suffix in (".wav", ".ark") or path.parent.name == "whisper"
            else FORMS[form][1](path.read_text().removesuffix("\n") + "\n")
        )
    found = json.dumps(check(task, tiny(task, tmp_path))).replace(str(tmp_path), str(data))
    assert found == json.dumps(check(task, tiny(task, data)))


@pytest.mark.parametrize("inner", ["\r", "\u2028", "\x85", "\f"])
def test_only_a_line_feed_ends_a_record(inner, file):
    file(f"a{inner}b\nc\n", "p.en")
    prefix = file("x\ny\n", "p.de").removesuffix(".de")
    pairs = ParallelText([prefix], PairDataSettings(source="en", target="de")).examples()
    assert list(pairs) == [(f"a{inner}b", "x"), ("c", "y")]


def test_other_encodings_are_refused_by_line_and_read_when_named(file):
    path = file("fine\ncafé\n".encode("cp1252"))
    with pytest.raises(InputError, match=f"{path}, line 2.*data.encoding"):
        list(read_lines(path))
    assert list(read_lines(path, "cp1252")) == ["fine", "café"]
    with pytest.raises(InputError, match="line 1.*utf-16-le"):
        decoded("no mark\n".encode("utf-16-le"))


@pytest.mark.parametrize(
    "content",
    [b"", b"\n\n", gzip.compress(b"some text\n" * 99)[:-9]],
    ids=["empty", "blank", "cut"],
)
def test_empty_and_cut_off_files_are_refused(task, content, data, file, tmp_path):
    suffix = ".gz" if content.startswith(b"\x1f") else ""
    path = file(content, f"bad.tsv{suffix}")
    with pytest.raises(InputError, match="bad.tsv"):
        check(task, tiny(task, data, {"data.train": path}))


def test_a_line_past_the_limit_is_refused_or_cut(monkeypatch, caplog):
    monkeypatch.setattr(text, "LINE_LIMIT", 10)
    content = b"short\n" + b"x" * 45 + b"\nlast\n"
    with pytest.raises(InputError, match="it, line 2: longer than 10"):
        decoded(content)
    assert [line[:10] for line in decoded(content, cut=True)] == ["short", "x" * 10, "last"]
    assert "line 2" in caplog.text
    assert decoded(b"one\rtwo\rthree\rfour\rfive\r") == ["one", "two", "three", "four", "five"]


@given(st.binary(max_size=60))
def test_any_bytes_give_lines_or_a_refusal(content):
    try:
        assert all("\n" not in line and line.encode() is not None for line in decoded(content))
    except InputError as error:
        assert "line" in str(error)


@pytest.mark.parametrize("kind", [Words, Subwords])
def test_any_white_space_separates_words(kind):
    learned = kind.learn(["a b c", "b c"], 20)
    assert learned.encode(["a\u00a0b\tc  "]) == learned.encode(["a b c"])


def test_characters_keep_white_space_and_odd_symbols_survive_saving(tmp_path):
    learned = Characters.learn([" a\u00a0\t漢"], 20)
    assert learned.decode(learned.encode([" a\u00a0\t漢"])[0]) == " a\u00a0\t漢"
    Words(symbols := ["<unk>", "<eos>", "a\r", " ", "\n", "\u2028"]).save(tmp_path)
    assert Words.load(tmp_path).symbols == symbols


def test_a_large_corpus_is_sampled_evenly(monkeypatch):
    monkeypatch.setattr(tokenizers.base, "_SAMPLE_CHARACTERS", 400)
    assert tokenizers.sample_lines(f"{n:04}" for n in range(1000)) == [
        f"{n:04}" for n in range(0, 1000, 16)
    ]


def test_prepared_data_is_reused_until_it_is_damaged(tmp_path):
    built = []

    def build(folder):
        built.append((folder / "ids").write_text("12345"))

    folder = cached(str(tmp_path), build)
    assert (cached(str(tmp_path), build), len(built)) == (folder, 1)
    (folder / "ids").write_text("12")
    assert (cached(str(tmp_path), build) / "ids").read_text() == "12345"


@pytest.mark.parametrize(
    "content",
    [
        'a, b\tsay "x"\nc\td\n',
        'Source\tTarget\r\n\r\n a, b \tsay "x"\t\r\n\t\r\nc\td',
        'My corpus\nExported\ttoday\nid\tde\ten\n1\tsay "x"\ta, b\n2\td\tc\n',
        'DE\tEN\nsay "x"\ta, b\nd\tc\n',
        '"a, b"\t"say ""x"""\nc\td\n',
        '"en"\t"de"\n"a, b"\t"say ""x"""\n"c"\t"d"\n',
    ],
)
def test_tables_from_programs_and_spreadsheets(content, file):
    rows = read_table(file(content), "utf-8", PairColumns("en", "de"))
    assert [row.cells for row in rows] == [["a, b", 'say "x"'], ["c", "d"]]


def test_a_tables_own_quotes_stay_and_its_faulty_rows_are_all_named(file):
    columns = PairColumns(None, None)
    first = next(read_table(file('"Go."\t"Geh."\nc\td\n'), "utf-8", columns))
    assert first.cells == ['"Go."', '"Geh."']
    with pytest.raises(InputError, match="(?s)line 1: expected 2.*found 1.*line 3.*found 3"):
        list(read_table(file("a;b\nc\td\ne\tf\tg\n"), "utf-8", columns))


@given(
    st.lists(
        st.tuples(*[st.text('ab ",;é', min_size=1).map(str.strip).filter(bool)] * 2),
        min_size=1,
        max_size=5,
    )
)
def test_fully_quoted_tables_come_back_as_written(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "quoted.tsv"
    path.write_text(
        "".join("\t".join('"' + c.replace('"', '""') + '"' for c in row) + "\n" for row in rows)
    )
    assert [tuple(row.cells) for row in read_table(path, "utf-8", PairColumns(None, None))] == rows


@pytest.mark.parametrize(
    ("layout", "content"),
    [
        ("blank-lines", "One here. Two!\nThree\n\n \nFour\n"),
        ("lines", "One here. Two! Three\nFour\n"),
        (
            "jsonl",
            json.dumps({"id": 1, "Text": "One here. Two!\nThree"}) + '\n\n{"text": "Four"}\n',
        ),
        (
            "wikitext",
            " \n = A = \n \n One here. "
            "Two! \n \n = = Part = = \n \n Three \n \n = B = \n \n Four \n",
        ),
    ],
)
def test_document_layouts(layout, content, file):
    assert detect_layout(path := file(content), "utf-8") == layout
    assert [sentence for _, sentence in read_sentences(path, "utf-8", layout, "text")] == [
        (True, "One here."),
        (False, "Two!"),
        (False, "Three"),
        (True, "Four"),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [('{"body": "x"}', "data.field"), ('{"text": ', "not one JSON"), ("[" * 10**5, "not one JSON")],
    ids=range(3),
)
def test_faulty_records_are_named(line, message, file):
    with pytest.raises(InputError, match=f"line 2.*{message}"):
        list(read_sentences(file('{"text": "x"}\n' + line), "utf-8", "jsonl", "text"))


@given(st.text('aB .!?"。', max_size=30))
def test_cutting_sentences_loses_nothing(paragraph):
    assert "".join(split_sentences(paragraph)).replace(" ", "") == paragraph.replace(" ", "")


def test_abbreviations_do_not_end_sentences():
    assert list(split_sentences("Dr. J. Smith left. He ran . So")) == [
        "Dr. J. Smith left.",
        "He ran .",
        "So",
    ]
