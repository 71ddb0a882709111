"""The classes and the texts that a person would see in a table for `classify`."""

import json
import logging
import re
import shutil
import tracemalloc
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
from corpora import tiny, write_lines
from support import opened

import seqloom
from seqloom import InputError
from seqloom.api.configuring import make_builder
from seqloom.api.training import check
from seqloom.formats.tables.texts import read_labelled

pytestmark = pytest.mark.quick


def sheet(path, labels):
    return write_lines(path, ["text,label", *(f"fox {n},{x}" for n, x in enumerate(labels))])


def classes(path, data, changes=None):
    given = {"task": "classify", "data.train": path, "data.valid": path} | (changes or {})
    builder = make_builder(tiny("classify", data, given))
    assets = builder.learn_assets()
    counts = Counter(x for (x,) in builder.read(assets, [str(path)]).true_labels())
    assert sorted(counts) == assets.labels
    return counts


def parquet(path, labels, names=None):
    table = pyarrow.table({"text": [f"fox {n}" for n in range(len(labels))], "label": labels})
    features = {"label": {"_type": "ClassLabel", "names": names}} if names else {}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(table.replace_schema_metadata(metadata), path)
    return path


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("0.0 1.0 1.0  nan NaN", {"0": 1, "1": 2}),
        ("0 1 1.0 +1 NA None ?", {"0": 1, "1": 3}),
        ("01 1", {"01": 1, "1": 1}),
        ("Positive positive positive NEG", {"positive": 3, "NEG": 1}),
        ("hate none <NA> NULL #N/A", {"hate": 1, "none": 1}),
        ("-1 1", {"-1": 1, "1": 1}),
        ("-1.0 0.0 1.0", {"-1": 1, "0": 1, "1": 1}),
        ("-2 -1 0 1", {"-2": 1, "-1": 1, "0": 1, "1": 1}),
    ],
)
def test_the_classes_are_those_that_a_person_would_see(labels, expected, data, tmp_path, caplog):
    labels = labels.split(" ")
    assert classes(sheet(tmp_path / "t.csv", labels), data) == expected
    counted = re.search(r"rows without a label: (\d+)", caplog.text)
    assert (int(counted[1]) if counted else 0) == len(labels) - sum(expected.values())


@pytest.mark.parametrize("labels", ["-1 0 1 2", "-1 yes no", "NA EU US", "N/A yes no"])
def test_data_unlabelled_decides_what_may_mean_no_label(labels, data, tmp_path):
    doubtful, *others = labels.split()
    path = sheet(tmp_path / "t.csv", labels.split())
    with pytest.raises(InputError, match=f"line 2: .* set data.unlabelled={doubtful};"):
        classes(path, data)
    assert (
        list(classes(path, data, {"data.unlabelled": -1 if doubtful == "-1" else doubtful}))
        == others
    )
    assert list(classes(path, data, {"data.unlabelled": ""})) == labels.split()


def test_other_splits_are_read_by_the_classes_of_training(train, tmp_path):
    path = sheet(tmp_path / "t.csv", ["-1", "0", "1"])
    run = train("classify", {"data.train": path, "data.valid": path, "train.steps": 1})
    bundle = opened(run)[1]
    other = str(sheet(tmp_path / "v.csv", ["-1.0", "0.0"]))
    assert bundle.builder.read(bundle.assets, [other]).true_labels() == [["-1"], ["0"]]


def test_a_stored_model_keeps_labels_that_are_now_one(trained, tmp_path):
    model = shutil.copytree(trained("classify").path / "model", tmp_path / "model")
    (model / "checksums.json").unlink()
    stored = {"labels": ["Yes", "yes"], "majority": "yes", "has_pairs": False}
    (model / "labels.json").write_text(json.dumps(stored))
    metrics = seqloom.load(model).evaluate(sheet(tmp_path / "t.csv", ["Yes", "yes", "yes", "Yes"]))
    assert metrics["majority_accuracy"] == 0.5


def test_parquets_nulls_and_class_names(data, train, tmp_path):
    floats = parquet(tmp_path / "f.parquet", [0.0, float("nan"), 1.0, None])
    assert classes(floats, data) == {"0": 1, "1": 1}
    named = parquet(tmp_path / "n.parquet", [1, 1, -1, 0], ["neg", "pos"])
    assert classes(named, data) == {"neg": 1, "pos": 2}
    by_number = train("classify", {"data.train": floats, "data.valid": named, "train.steps": 1})
    assert by_number.valid["majority_accuracy"] == pytest.approx(1 / 3)


def test_a_record_may_lack_its_label(data, tmp_path):
    records = [{"text": "a"}, {"text": "b", "label": True}, {"text": "c", "label": False}]
    path = write_lines(tmp_path / "t.jsonl", map(json.dumps, records))
    assert classes(path, data) == {"True": 1, "False": 1}


def rows_of(path, chosen=None):
    return [row.cells for row in read_labelled(str(path), "utf-8", chosen, "auto")]


@pytest.mark.parametrize(
    "lines",
    [
        ["headline,topic", "a fox,x"],
        ["airline_sentiment,tweet_text", "x,a fox"],
        ["label,Beitrag", "x,a fox"],
        [",text,Urteil", "0,a fox,x"],
        ["text,label,label_text", "a fox,x,it is about some animal"],
        ["text,label,notes", "a fox,x,I was not sure of this one"],
        ["review,label,author,url", "a fox,x,Ann Lee,https://example.org/foxes"],
    ],
)
def test_the_text_and_the_label_are_found(lines, tmp_path):
    assert rows_of(write_lines(tmp_path / "t.csv", lines)) == [["a fox", "x"]]


@pytest.mark.parametrize("header", ["question,answer", "title,text", "question,Antwort"])
def test_another_column_of_texts_is_not_dropped(header, tmp_path):
    cells = ["what does the fox say", "nobody has any idea", "x"]
    path = write_lines(tmp_path / "t.csv", [f"{header},label", ",".join(cells)])
    with pytest.raises(InputError, match=f"for pairs, set data.columns={header},label"):
        rows_of(path)
    assert rows_of(path, [*header.split(","), "label"]) == [cells]


@pytest.mark.parametrize("header", ["id,text", ",text", "sentence1,sentence2"])
def test_a_table_without_labels_is_refused(header, tmp_path):
    with pytest.raises(InputError, match="does not name the text and the label"):
        rows_of(write_lines(tmp_path / "t.csv", [header, "1,a"]))


def test_notes_do_not_depend_on_the_cache(data, tmp_path, caplog):
    path = sheet(tmp_path / "t.csv", ["warm", "", "cold"])

    def notes(path):
        caplog.clear()
        check("classify", tiny("classify", data, {"data.train": path}))
        return [message for message in caplog.messages if ".csv" in message]

    with caplog.at_level(logging.WARNING, "seqloom"):
        (left_out,) = notes(path)
    assert notes(path) == [
        f"{path}, line 1: reading 'text' as the text and 'label' as the label",
        left_out,
    ]
    copy = shutil.copy(path, tmp_path / "copy.csv")
    assert notes(copy) == notes(copy) == [x.replace("t.csv", "copy.csv") for x in notes(path)]


def test_probabilities_are_held_only_for_a_few_lines(train, tmp_path, monkeypatch):
    from seqloom.cli import classify as command

    path = sheet(tmp_path / "t.csv", (f"l{n}" for n in range(200)))
    run = train("classify", {"data.train": path, "data.valid": path, "train.steps": 1})
    monkeypatch.setattr(command, "_PROBABILITIES_AT_ONCE", 4000)
    lines = write_lines(tmp_path / "new.txt", ["fox"] * 1000)
    with (tmp_path / "out").open("w") as out:
        monkeypatch.setattr("sys.stdout", out)
        tracemalloc.start()
        command.classify(str(run.path), path=lines, json=True)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < (tmp_path / "out").stat().st_size / 2


def test_fractions_are_classes_if_the_user_says_so(data, tmp_path):
    table = sheet(tmp_path / "t.csv", ["1.0", "1.5", "1.0"])
    assert classes(table, data, {"data.label_kind": "class"}) == {"1.0": 2, "1.5": 1}
