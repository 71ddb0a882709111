"""What is found in the data before training, and files that a model of text should not misread."""

import json

import pytest
from corpora import sentences, tiny, write_lines

from seqloom import InputError
from seqloom.api import training
from seqloom.data.findings import find_not_prose

TEXT_TASKS = ["word-lm", "char-lm", "text-lm", "bert"]
LINES = sentences(40, 5)
WORDS = " ".join(LINES).split()
TABLES = {
    "tabs.conll": [f"{word}\tO" for word in WORDS],
    "spaces.txt": [f"{word} NN B-NP {'B-loc' if word == 'hill' else 'O'}" for word in WORDS],
    "labels.txt": [f"{line}\tlabel {len(line) % 3}" for line in LINES],
    "commas.txt": ["text,label", *(f'"{line}, too",{len(line) % 3}' for line in LINES)],
    "paragraphs.csv": ["text,label", *(f'"{line}\n{line}\n{line}",1' for line in LINES)],
}
PROSE = {
    "clauses": [f"{line}, {line}" for line in LINES],
    "verse": [f"{line}," for line in LINES],
    "indented": [f"\t{line}" for line in LINES] + [" " * 20_000 + "far"],
    "commands": ["TURN LEFT", "GO ON", "STOP NOW", "TURN RIGHT"],
}


def check(task, data, changes):
    return training.check(task, tiny(task, data, changes))


def of_kind(kind, findings):
    return [finding["message"] for finding in findings if finding["kind"] == kind]


@pytest.mark.parametrize("task", TEXT_TASKS)
def test_the_text_of_json_lines_is_read(task, data, tmp_path):
    def records(name, make):
        path = write_lines(tmp_path / name, (json.dumps(make(line)) for line in LINES))
        return {"data.train": path, "data.valid": path}

    plain = write_lines(tmp_path / "plain.txt", LINES)
    wanted = check(task, data, {"data.train": plain, "data.valid": plain})
    nested = records("nested.txt", lambda line: {"id": 1, "page": {"body": line}})
    for changes in (
        records("docs.jsonl", lambda line: {"id": 1, "text": line}),
        nested | {"data.field": "page.body"},
    ):
        found = check(task, data, changes)
        assert found["train"]["tokens"] == wanted["train"]["tokens"]
        assert found["model"] == wanted["model"]
        assert not of_kind("not-prose", found["findings"])
    with pytest.raises(InputError, match="line 1.*data.field"):
        check(task, data, nested if task == "bert" else nested | {"data.field": "bodies"})


def test_records_without_text_are_learned_as_they_stand_with_a_finding(data, tmp_path):
    path = write_lines(tmp_path / "log.txt", (json.dumps({"message": line}) for line in LINES))
    found, asked = (
        check("word-lm", data, {"data.train": path} | field) for field in ({}, {"data.field": ""})
    )
    assert found["train"] == asked["train"]
    (message,) = of_kind("not-prose", found["findings"])
    assert "data.field" in message
    assert not of_kind("not-prose", asked["findings"])


def test_an_accent_after_an_escape_does_not_spoil_a_record(data, tmp_path):
    path = write_lines(tmp_path / "docs.jsonl", ['{"text": "fox\\n\u0303 dog"}'] * 20)
    plain = write_lines(tmp_path / "docs.txt", ["fox", "\u0303 dog"] * 20)
    found, wanted = (check("word-lm", data, {"data.train": x})["train"] for x in (path, plain))
    assert found == wanted


@pytest.mark.parametrize("task", TEXT_TASKS)
def test_a_nul_is_named_with_its_line(task, data, tmp_path):
    path = write_lines(tmp_path / "nul.txt", [*LINES[:6], "red\0fox", *LINES[6:]])
    with pytest.raises(InputError, match="nul.txt, line 7: it has a NUL"):
        check(task, data, {"data.train": path})


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("task", ["word-lm", "bert"])
def test_a_table_given_as_text_is_not_prose(task, name, data, tmp_path):
    path = write_lines(tmp_path / name, TABLES[name])
    (message,) = of_kind("not-prose", check(task, data, {"data.train": path})["findings"])
    assert name in message
    assert f"line 1: {TABLES[name][0]!r}" in message


@pytest.mark.parametrize("name", PROSE)
def test_regular_prose_is_no_table(name, tmp_path):
    assert list(find_not_prose(str(write_lines(tmp_path / name, PROSE[name])), "utf-8")) == []


@pytest.fixture
def overlapping(tmp_path):
    """Three of the four test pairs are in training, and no validation pair is."""

    def table(name, numbers):
        return write_lines(tmp_path / name, (f"{LINES[i]} {i}\t{i} X" for i in numbers))

    return {
        "data.train": table("R&D's.tsv", range(20)),
        "data.valid": table("valid.tsv", range(20, 24)),
        "data.test": table("test.tsv", [30, 4, 5, 6]),
        "vocab.kind": "words",
        "train.steps": 1,
    }


def test_test_pairs_in_training_are_found_by_check_and_kept_by_the_run(
    overlapping, data, train, cli
):
    findings = check("transformer", data, overlapping)["findings"]
    (message,) = of_kind("overlap", findings)
    assert "3 of the 4 test examples (75%)" in message
    assert "test.tsv, line 2" in message
    assert "R&D's.tsv, line 5" in message

    words = [f"{key}={value}" for key, value in tiny("transformer", data, overlapping).items()]
    printed = json.loads(cli("check", "transformer", "--json", *words).out)
    assert printed["findings"] == findings
    assert (printed["train"]["examples"], printed["valid"]["examples"]) == (20, 4)
    assert min(printed["train"]["tokens"], printed["model"]["parameters"]) > 0

    run = train("transformer", overlapping | {"train.report": True})
    assert run.findings == json.loads((run.path / "findings.json").read_bytes()) == findings
    page = (run.path / "report.html").read_text(encoding="utf-8")
    assert "R&amp;D&#39;s.tsv, line 5" in page
    assert "R&D" not in page


def test_the_same_source_with_another_target_is_no_overlap(overlapping, data, tmp_path):
    other = write_lines(tmp_path / "other.tsv", (f"{LINES[i]} {i}\tY" for i in range(4)))
    found = check("transformer", data, overlapping | {"data.test": other})
    assert of_kind("overlap", found["findings"]) == []


def test_a_heading_that_recurs_is_no_overlap(data, tmp_path):
    def text(split):
        lines = (f"{line} {split} {i}\nHistory" for i, line in enumerate(LINES))
        return write_lines(tmp_path / split, lines)

    found = check("word-lm", data, {"data.train": text("train"), "data.valid": text("valid")})
    assert of_kind("overlap", found["findings"]) == []


def test_the_report_escapes_a_line_that_a_finding_quotes(train, tmp_path):
    path = write_lines(tmp_path / "tags.txt", ["<script>\tO", *TABLES["tabs.conll"]])
    run = train("word-lm", {"data.train": path, "train.steps": 1, "train.report": True})
    assert "<script>" in of_kind("not-prose", run.findings)[0]
    assert "line 1: &#39;&lt;script&gt;" in (run.path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "is_prose"),
    [
        ("multi30k/train.en", True),
        ("multi30k/train.de", True),
        ("tanaka/train.en", True),
        ("tanaka/train.ja", True),
        ("ptb/ptb.train.txt", True),
        ("sotu/train.txt.gz", True),
        ("shakespeare/input.txt", True),
        ("wikitext2/valid.txt", True),
        ("an4/train.tsv", False),
        ("banking77/train.tsv", False),
        ("wnut17/train.conll", False),
        ("wolof/train.conllu.gz", False),
    ],
)
def test_real_prose_is_told_from_real_tables(name, is_prose, real):
    assert len(list(find_not_prose(str(real / name), "utf-8"))) == (0 if is_prose else 1)


def test_real_splits_do_not_overlap(real):
    changes = {"data.source": "en", "data.target": "ja", "vocab.kind": "words"}
    for split, name in ("train", "train"), ("valid", "dev"), ("test", "test"):
        changes[f"data.{split}"] = real / "tanaka" / name
    assert of_kind("overlap", training.check("transformer", changes)["findings"]) == []
