"""Malformed files that once crashed, hung or misled a parser. `fuzz.py` looks for more."""

import subprocess
import sys

import pytest
from corpora import write_lines
from support import fill

from seqloom import InputError
from seqloom.api.configuring import read_recipe
from seqloom.formats import text
from seqloom.formats.json_records import read_texts
from seqloom.formats.kaldi import records
from seqloom.formats.kaldi.archives import index_table
from seqloom.formats.kaldi.locations import Locator
from seqloom.formats.tables import Columns, read_table
from seqloom.tasks.speech.acoustic.cfg import read_cfg

pytestmark = pytest.mark.quick


def read_kaldi(specifier, reader=records.read_labels):
    with Locator(allow_commands=False, encoding="utf-8") as locator:
        entries = index_table(str(specifier), reader, locator)
        return {key: entry.read().tolist() for key, entry in entries.items()}


def test_a_path_too_long_for_the_system_is_left_for_the_data_reader_to_refuse(tmp_path):
    path = write_lines(tmp_path / "a.cfg", ["[data]", f"train = {'a' * 300}"])
    assert read_cfg(path)["data.train"] == "a" * 300


@pytest.mark.parametrize("lines", [["a" + " " * 10_000 + "b"], ["a"] * 100], ids=["long", "many"])
def test_a_cfg_file_too_large_to_parse_quickly_is_refused(lines, tmp_path):
    with pytest.raises(InputError, match=r"a.cfg, line \d+: a .cfg file may have"):
        read_cfg(write_lines(tmp_path / "a.cfg", ["[data]", *lines]))


def test_comments_do_not_count_towards_the_size_of_a_cfg_file(tmp_path):
    lines = ["[data]", *["# " + "a" * 80, "", "; b"] * 200, "xdim = 7"]
    assert read_cfg(write_lines(tmp_path / "a.cfg", lines))["features.width"] == "7"


@pytest.mark.parametrize("blanks", [4094, 10_000])
def test_blank_lines_neither_end_an_archive_nor_cut_a_key(blanks, tmp_path):
    path = write_lines(tmp_path / "a.ark", ["u1 5", *[""] * blanks, "u234 6"])
    assert read_kaldi(path) == {"u1": [5], "u234": [6]}


def test_the_end_of_a_very_long_key_is_not_taken_for_a_label(tmp_path):
    with pytest.raises(InputError, match="a.ark: .*not a Kaldi record"):
        read_kaldi(write_lines(tmp_path / "a.ark", ["u" * 4096 + "7 5"]))


@pytest.mark.parametrize(
    ("line", "reader"),
    [("u 1 2 3 4 5 6", records.read_labels), ("u [ 1 2 3 4 5 6 ]", records.read_matrix)],
)
def test_a_very_long_line_is_not_taken_for_two(line, reader, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_LINE_BYTES", 8)
    with pytest.raises(InputError, match="a.ark, utterance u: .*more than 8 bytes"):
        read_kaldi(write_lines(tmp_path / "a.ark", [line]), reader)


def test_a_line_feed_within_a_line_of_an_index_is_refused(tmp_path, monkeypatch):
    """In a large file whose lines end in carriage returns, a late line feed ends none."""
    monkeypatch.setattr(text, "LINE_LIMIT", 20)
    (tmp_path / "a.scp").write_bytes(b"\r" * 30 + b"u a\nb\r")
    with pytest.raises(InputError, match="a.scp, line 31, utterance u: cannot find"):
        read_kaldi(tmp_path / "a.scp")


@pytest.mark.parametrize(
    ("line", "reader"),
    [
        ("u {}", records.read_labels),
        ("u [ 1 {} ]", records.read_labels),
        ("u [ 1 {} ]", records.read_matrix),
    ],
)
def test_a_very_long_token_is_not_quoted_in_full(line, reader, tmp_path):
    with pytest.raises(InputError, match=r"a.ark, utterance u: [^x]*x{9,100}\)?$"):
        read_kaldi(write_lines(tmp_path / "a.ark", [line.format("x" * 5000)]), reader)


@pytest.mark.parametrize("name", ["a.toml", "a.cfg"])
def test_a_recipe_of_endless_comments_is_refused(name, tmp_path):
    with pytest.raises(InputError, match=f"{name} is larger than 1 MiB"):
        read_recipe(write_lines(tmp_path / name, ["# " + "a" * 1000] * 1100))


def test_odd_escapes_in_a_record_are_read_as_stored_runs_read_them(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [r'{"text": "a\u0000b\ud800"}'])
    assert list(read_texts(str(path), "utf-8", "text")) == [(1, "a\0b?")]


@pytest.mark.parametrize("block", [3, 1000])
def test_the_lines_before_a_fault_are_given_and_counted(block, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", block)
    (tmp_path / "a.txt").write_bytes(b"one\r\ntwo\nth\0ree\n\xff\n")
    lines = text.read_lines(tmp_path / "a.txt")
    assert [next(lines), next(lines)] == ["one", "two"]
    with pytest.raises(InputError, match="line 3: it has a NUL"):
        next(lines)


def test_a_specifier_with_endless_options_is_refused():
    with pytest.raises(InputError, match="cannot find .ark,ark,"):
        read_kaldi("ark," * 1000 + "ark:a.ark")


def test_a_field_without_a_name_is_not_taken_for_an_absent_one(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", ['{"": 3, "text": "hi"}'])
    (row,) = read_table(str(path), "utf-8", Columns({"text": ["text"]}, [["offset"]]))
    assert row.cells == ["hi", ""]


def test_an_open_quote_before_much_text_is_text():
    script = (
        "from seqloom.formats.kinds import *; print(kind_of_lines(['\"'] + ['a ' * 500] * 199))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "plain text", done.stderr


def test_a_file_inside_a_file_of_xliff_is_merged_once(tmp_path):
    unit = '<trans-unit id="1"><source>a dog</source><target>ein Hund</target></trans-unit>'
    text = f'<xliff version="1.2"><file><file><body>{unit}</body></file></file></xliff>'
    paths = [write_lines(tmp_path / name, [text]) for name in ("new.xlf", "old.xlf")]
    assert fill(*paths) == 0
    assert paths[1].read_text().count("ein Hund") == 1
