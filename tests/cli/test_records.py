"""Commands answer each record of a table or of JSON, as they would its text on a line."""

import json

import numpy as np
import pytest
from corpora import write_lines

import seqloom

pytestmark = pytest.mark.quick

TEXTS = ["the red fox", "a dog,\nsleeps; here", "", "old tree"]
FILES = {
    "a.csv": 'id,who,text\n1,A,the red fox\n2,B,"a dog,\nsleeps; here"\n3,C,\n4,D,old tree\n',
    "a.txt": 'Message\tn\nthe red fox\t1\n"a dog,\nsleeps; here"\t2\n\t3\nold tree\t4\n',
    "a.jsonl": "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("command", ["classify", "tag"])
def test_each_record_gets_its_answer(command, name, trained, tmp_path, cli):
    run = command, trained(command).path, "--json"
    (path := tmp_path / name).write_text(FILES[name])
    expected = cli(*run, stdin="".join(text.replace("\n", " ") + "\n" for text in TEXTS)).lines
    assert cli(*run, "--input", path).lines == cli(*run, stdin=FILES[name]).lines == expected


def test_each_record_gets_its_vector(trained, tmp_path, cli):
    (path := tmp_path / "a.csv").write_text(FILES["a.csv"].replace("text", "Brief"))
    command = "embed", trained("bert").path, "--input", path, "--output", tmp_path / "a.npy"
    assert "data.columns" in cli(*command, status=2).err
    cli(*command, "data.columns=Brief")
    expected = seqloom.load(trained("bert")).embed(TEXTS)
    assert np.load(tmp_path / "a.npy") == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("a.csv", ["text", '"the fox, a dog"', "old; tree"]),
        ("a.csv", ["the fox, a dog", "old; tree"]),
        ("a.tsv", ["the fox, a dog", "old; tree"]),
    ],
)
def test_a_table_may_have_one_column(name, lines, trained, tmp_path, cli):
    run = "classify", trained("classify").path, "--json"
    expected = cli(*run, stdin="the fox, a dog\nold; tree\n").lines
    assert cli(*run, "--input", write_lines(tmp_path / name, lines)).lines == expected


@pytest.mark.parametrize("task", ["word-lm", "char-lm", "text-lm"])
def test_score_takes_the_text_of_each_record(task, trained, tmp_path, cli):
    run = "score", trained(task).path, "--json"
    records = [{"body": "the fox"}, {"body": "the fox\na dog"}]
    piped = "".join(json.dumps(record) + "\n" for record in records)
    assert "standard input, line 1: the record has no text" in cli(*run, stdin=piped, status=2).err
    (path := tmp_path / "a.json").write_text(json.dumps(records, indent=1))
    lines = cli(*run, "data.field=body", "--input", path).lines
    assert lines == cli(*run, "data.field=body", stdin=piped).lines
    one, both = map(json.loads, lines)
    first, second = map(json.loads, cli(*run, stdin="the fox\na dog\n").lines)
    assert one == pytest.approx(first, abs=1e-4)
    assert both["tokens"] == first["tokens"] + second["tokens"]
    assert cli(*run, "data.field=", stdin=piped).lines[0] != lines[0]
