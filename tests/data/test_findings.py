"""What is found in the data before training, and files that a model of text should not misread."""

import json
import random
import re

import numpy as np
import pytest
from corpora import sentences, tiny, write_lines

import seqloom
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


@pytest.mark.parametrize("task", TEXT_TASKS[:3])
def test_records_without_text_are_refused_unless_the_json_is_asked_for(task, data, tmp_path):
    path = write_lines(tmp_path / "log.txt", (json.dumps({"message": line}) for line in LINES))
    with pytest.raises(InputError, match="line 1.*keys are 'message'.*data.field"):
        check(task, data, {"data.train": path})
    asked = check(task, data, {"data.train": path, "data.field": ""})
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


@pytest.mark.parametrize("task", TEXT_TASKS)
def test_evaluating_a_table_as_text_warns(task, trained, tmp_path, caplog):
    model = seqloom.load(trained(task))
    caplog.clear()
    model.evaluate(write_lines(tmp_path / "prose.txt", LINES))
    assert "not-prose" not in caplog.text
    model.evaluate(path := write_lines(tmp_path / "labels.txt", TABLES["labels.txt"]))
    assert f"not-prose: {path} seems to be a table" in caplog.text


def test_evaluating_records_with_another_key_is_refused_until_it_is_named(trained, tmp_path):
    path = write_lines(tmp_path / "log.jsonl", (json.dumps({"message": line}) for line in LINES))
    run = trained("text-lm")
    seqloom.load(run, overrides={"data.field": "message"}).evaluate(path)
    with pytest.raises(InputError, match="name the key with data.field"):
        seqloom.load(run).evaluate(path)


@pytest.mark.parametrize("name", PROSE)
def test_regular_prose_is_no_table(name, tmp_path):
    path = write_lines(tmp_path / name, PROSE[name])
    assert list(find_not_prose(str(path), "utf-8")) == []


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
    assert run.findings == json.loads((run.path / "findings.json").read_bytes())
    assert run.findings[: len(findings)] == findings
    page = (run.path / "report.html").read_text(encoding="utf-8")
    assert "R&amp;D&#39;s.tsv, line 5" in page
    assert "R&D" not in page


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
    assert "line 1: &#39;&lt;script&gt;" in (run.path / "examples.html").read_text(encoding="utf-8")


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


def test_tanakas_splits_share_sources_with_other_translations(real):
    changes = {"data.source": "en", "data.target": "ja", "vocab.kind": "words"}
    for split, name in ("train", "train"), ("valid", "dev"), ("test", "test"):
        changes[f"data.{split}"] = real / "tanaka" / name
    first, second = training.check("transformer", changes)["findings"]
    assert first["message"].startswith("77 of the 500 validation examples")
    assert "of the 500 test examples" in second["message"]


def pairs_of(folder, sources, targets):
    write_lines(folder / "c.en", sources)
    write_lines(folder / "c.xx", targets)
    return {"data.train": folder / "c"}


def test_repeated_examples_are_found_above_a_twentieth(data, tmp_path):
    lines = [f"line {n}" for n in range(95)]
    for copies, fires in (5, False), (6, True):
        path = write_lines(tmp_path / f"{copies}.txt", [*lines, "", "", *["line  7"] * copies])
        found = of_kind("duplicates", check("char-lm", data, {"data.train": path})["findings"])
        assert bool(found) == fires
    assert "6 of the 101 training examples" in found[0]
    assert "6.txt, line 8, 7 times" in found[0]


@pytest.mark.parametrize(("start", "end", "slip"), [(0, 600, 1), (200, 330, -1), (450, 600, 2)])
def test_a_slip_is_found_with_about_where(start, end, slip, data, tmp_path):
    sources = sentences(600, 1, longest=25)
    targets = [line.upper() for line in sources]
    targets[start:end] = np.roll(targets[start:end], slip)
    findings = check("gnmt", data, pairs_of(tmp_path, sources, targets))["findings"]
    (message,) = of_kind("misaligned", findings)
    assert abs(int(re.search(r"c.en, line (\d+)", message)[1]) - start) < 15
    assert {1: "1 line later", -1: "1 line earlier", 2: "2 lines later"}[slip] in message


def test_a_corpus_that_is_sorted_by_length_has_not_slipped(data, tmp_path):
    chance = random.Random(0)
    sizes = [(size := chance.randint(4, 20), size + chance.randint(-3, 3)) for _ in range(3000)]
    sources, targets = zip(*(("a " * x, "A " * y) for x, y in sorted(sizes, key=sum)), strict=True)
    findings = check("gnmt", data, pairs_of(tmp_path, sources, targets))["findings"]
    assert not of_kind("misaligned", findings)


def test_targets_that_copy_their_sources_are_found(data, tmp_path):
    targets = [line.upper() if number % 4 else line for number, line in enumerate(LINES, 1)]
    findings = check("transformer", data, pairs_of(tmp_path, LINES, targets))["findings"]
    (message,) = of_kind("untranslated", findings)
    assert "25%" in message
    assert "c.en, line 4" in message


@pytest.mark.parametrize("name", ["word-lm", "char-lm", "bert", "classify"])
def test_text_that_the_vocabulary_cannot_write_is_found(name, data, tmp_path):
    label = "\tlong" if name == "classify" else ""
    path = write_lines(tmp_path / "other.txt", [f"fox рыжая лиса{label}", f"a собака{label}"])
    (message,) = of_kind("unknown-symbols", check(name, data, {"data.test": path})["findings"])
    assert "of the test data" in message
    assert not of_kind("unknown-symbols", check(name, data, {})["findings"])


def test_too_little_data_is_found_only_for_a_start_from_nothing(task, data, trained):
    assert of_kind("too-little-data", check(task, data, {})["findings"]) or task == "whisper"
    tuning = {"train.init_from": trained(task).path}
    assert not of_kind("too-little-data", check(task, data, tuning)["findings"])


@pytest.mark.parametrize(
    ("name", "files", "languages"),
    [
        ("gnmt", "multi30k/train multi30k/val multi30k/test_2016_flickr", "en de"),
        ("word-lm", "ptb/ptb.train.txt ptb/ptb.valid.txt ptb/ptb.test.txt", ""),
        ("text-lm", "sotu/train.txt.gz sotu/valid.txt sotu/test.txt", ""),
        ("ctc", "an4/train.tsv an4/test.tsv", ""),
    ],
)
@pytest.mark.slow
def test_sound_corpora_have_no_findings(name, files, languages, real):
    paths = (real / file for file in files.split())
    given = dict(zip(("data.train", "data.valid", "data.test"), paths, strict=False))
    given |= zip(("data.source", "data.target"), languages.split(), strict=False)
    assert training.check(name, given)["findings"] == []
