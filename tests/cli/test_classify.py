"""What `classify` prints and writes, for each kind of label."""

import csv
import gzip
import json
from pathlib import Path
from types import SimpleNamespace

import openpyxl
import pyarrow.parquet as pq
import pytest

import seqloom

pytestmark = pytest.mark.quick

TABLE = 'id;text\r\n007;" the red\nfox "\r\n008;\r\n'
CLASS = {"label": "b", "probabilities": {"b": 0.75, "a": 0.25}}
SEVERAL = {"labels": ["a", "b"], "probabilities": {"a": 0.9, "b": 0.8, "c": 0.3}}
NUMBER = {"value": -1.23456789}


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_bytes(TABLE.encode())


@pytest.fixture
def fake(monkeypatch):
    """Stand in for a model that always gives one answer. The list gains the texts that it gets."""

    def install(answer, has_pairs=False):
        seen = []

        def load(model, method, *_, **__):
            def run(texts, first_line):
                seen.extend(texts)
                return [next(iter(answer.values())) if method == "classify" else answer] * len(
                    texts
                )

            assets = SimpleNamespace(labels=[*answer.get("probabilities", ())], has_pairs=has_pairs)
            settings = SimpleNamespace(data=SimpleNamespace(columns=None))
            return run, SimpleNamespace(assets=assets, settings=settings)

        monkeypatch.setattr("seqloom.cli.classify.verb_and_bundle", load)
        return seen

    return install


def test_a_table_gains_the_models_answers(trained, cli):
    run = trained("classify")
    cli("classify", run.path, "--input", "a.csv", "--output", "b.csv")
    (answer,) = seqloom.load(run).classify_with_probabilities(["the red fox"])
    with Path("b.csv").open(newline="") as file:
        header, first, second = csv.reader(file, delimiter=";")
    assert header == ["id", "text", "prediction", "confidence"]
    assert (first[:3], second) == (["007", " the red\nfox ", answer["label"]], ["008", "", "", ""])
    confidence = float(first[3].replace(",", "."))
    assert confidence == pytest.approx(answer["probabilities"][answer["label"]], abs=1e-5)


@pytest.mark.parametrize(
    ("answer", "printed", "names", "cells", "empty"),
    [
        (CLASS, "b", "prediction;confidence", "b;0,75", ";"),
        (SEVERAL, "a,b", "prediction;confidence", "a,b;0,7", ";"),
        (SEVERAL | {"labels": []}, "", "prediction;confidence", ";0,1", ";"),
        (NUMBER, "-1.23457", "prediction", "-1,23457", ""),
    ],
)
def test_each_kind_of_label(answer, printed, names, cells, empty, fake, cli):
    fake(answer)
    assert cli("classify", "m", stdin="fox\n").lines == [printed]
    assert cli("classify", "m", "--output", "-", stdin="fox\n").lines == [printed]
    assert json.loads(cli("classify", "m", "--json", stdin="fox\n").out) == answer
    expected = f'id;text;{names}\r\n007;" the red\nfox ";{cells}\r\n008;;{empty}\r\n'
    assert cli("classify", "m", "--input", "a.csv", "--output", "-").out == expected
    cli("classify", "m", "--output", "piped.csv", stdin=TABLE)
    assert Path("piped.csv").read_bytes() == expected.encode()


def test_filling_in_place_again_keeps_the_earlier_answers(fake, cli):
    fake(CLASS)
    cli("classify", "m", "--input", "a.csv", "--output", "a.csv")
    fake(NUMBER)
    assert "in prediction_2" in cli("classify", "m", "--input", "a.csv", "--output", "a.csv").err
    assert Path("a.csv").read_text().startswith("id;text;prediction;confidence;prediction_2\n")
    assert ";b;0,75;-1,23457\n" in Path("a.csv").read_text()
    assert list(Path().iterdir()) == [Path("a.csv")]


def test_a_key_of_any_record_is_taken(fake, cli):
    fake(SEVERAL)
    Path("a.jsonl").write_text('{"text": "a"}\n' * 1500 + '{"text": "a", "Confidence": {"x": 1}}\n')
    cli("classify", "m", "--input", "a.jsonl", "--output", "b.ndjson")
    assert json.loads(Path("b.ndjson").read_text().splitlines()[-1]) == {
        "text": "a",
        "Confidence": {"x": 1},
        "prediction_2": ["a", "b"],
        "confidence_2": 0.7,
    }


def test_the_outputs_name_decides_its_compression(fake, cli):
    fake(CLASS)
    for name in "b.csv", "b.csv.gz", "b.csv.gz":
        cli("classify", "m", "--input", "a.csv", "--output", name)
    assert gzip.decompress(Path("b.csv.gz").read_bytes()) == Path("b.csv").read_bytes()
    assert not list(Path().glob("*.bak"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--input a.csv --output b.xlsx", "end the output's name in .csv"),
        ("--input a.csv --output b.tsv", "end the output's name in .csv"),
        ("--input a.csv --output b.csv --json", "end b.csv in .jsonl"),
        ("--input a.txt --output a.txt", "also an input"),
        ("--input a.txt --output b.ods", "end its name in .xlsx"),
        ("--input a.txt --output b.xlsx.gz", "leave out .gz"),
        ("--input bad.csv --output a.csv", "line 3: expected 2 columns"),
        ("--input absent.csv --output a.csv", "cannot read absent.csv"),
    ],
)
def test_a_refusal_comes_before_the_work(words, message, fake, cli):
    seen = fake(CLASS)
    Path("a.txt").write_text("fox\n")
    Path("bad.csv").write_text("id,text\n1,a\n2,b,c\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in cli("classify", "m", *words.split(), status=2).err
    assert not any(seen)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_lines_become_the_table_that_the_output_names(fake, cli):
    fake(CLASS)
    for suffix in "csv", "json", "jsonl", "parquet", "xlsx", "txt":
        cli("classify", "m", "--output", f"b.{suffix}", stdin="=a, b\n\n")
    names = ("text", "prediction", "confidence")
    rows = [("=a, b", "b", 0.75), (None, None, None)]
    records = [dict(zip(names, row, strict=True)) for row in rows]
    assert Path("b.txt").read_text() == "b\nb\n"
    assert Path("b.csv").read_text() == 'text,prediction,confidence\n"\'=a, b",b,0.75\n,,\n'
    assert json.loads(Path("b.json").read_text()) == records
    assert list(map(json.loads, Path("b.jsonl").read_text().splitlines())) == records
    assert pq.read_table("b.parquet").to_pylist() == records
    assert list(openpyxl.load_workbook("b.xlsx").active.values)[:2] == [names, rows[0]]


@pytest.mark.parametrize(
    ("given", "columns", "texts"),
    [
        ("id,text\n1,a\n", [], ["a"]),
        ("premise,hypothesis\na,b\nc,\n", [], [["a", "b"], "c"]),
        ('{"text": "a", "text_pair": "b"}\n', [], [["a", "b"]]),
        ("query,passage\na,b\n", ["data.columns=query,passage"], [["a", "b"]]),
        ("premise,hypothesis\na,b\n", ["data.columns=premise"], ["a"]),
        ("a\tb\nc\n", [], ["a\tb", "c"]),
    ],
)
def test_a_model_of_texts_and_pairs_gets_what_the_input_has(given, columns, texts, fake, cli):
    seen = fake(CLASS, has_pairs=None)
    cli("classify", "m", *columns, stdin=given)
    assert seen == texts
