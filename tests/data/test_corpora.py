"""Several corpora and their weights, held-out examples, and vocabularies that grow."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
from corpora import (
    RATE,
    TINY,
    sentences,
    tiny,
    tones,
    utterances,
    write_all,
    write_kaldi_folder,
    write_lines,
)
from support import arguments, assert_same_run, events, opened, stop_at, weights

import seqloom
from seqloom import InputError
from seqloom.api.training import check
from seqloom.data.plans import ITEM, draw_examples


def both(task, data):
    """The training and the validation files, as two training corpora."""
    return [str(data / TINY[task][0].format(split)) for split in ("train", "valid")]


def test_several_corpora_are_all_read(task, data):
    one = check(task, tiny(task, data))
    two = check(task, tiny(task, data, {"data.train": ",".join(both(task, data))}))
    assert two["train"]["examples"] > one["train"]["examples"]
    assert len(two["train"]["examples_by_corpus"]) == 2


@pytest.mark.parametrize("name", ["word-lm", "transformer", "ctc"])
def test_two_corpora_train_as_the_one_file_that_joins_them(name, data, train, tmp_path):
    folder = shutil.copytree(data, tmp_path / "data")
    for suffix in "txt", "en", "xx", "tsv":
        parts = [(folder / f"{split}.{suffix}").read_bytes() for split in ("train", "valid")]
        (folder / f"joined.{suffix}").write_bytes(b"".join(parts))
    joined = train(name, {"data.train": folder / TINY[name][0].format("joined")})
    assert_same_run(train(name, {"data.train": both(name, data)}), joined)


def test_weighted_corpora_resume_to_the_same_bits(task, data, train, tmp_path):
    changes = {"data.train": both(task, data), "data.weights": [1, 3], "train.steps": 12}
    with stop_at(8):
        train(task, changes, tmp_path / "stopped")
    whole = train(task, changes)
    assert_same_run(seqloom.resume(tmp_path / "stopped"), whole)
    unweighted = train(task, changes | {"data.weights": None})
    assert events(whole, "train")[-1]["loss"] != events(unweighted, "train")[-1]["loss"]


def test_weights_give_each_corpus_its_share_of_the_batches(data, train):
    changes = {"data.train": both("transformer", data), "data.weights": "1,2", "train.steps": 1}
    _, bundle = opened(train("transformer", changes))
    dataset = bundle.builder.read_splits(bundle.assets).train
    for epoch in range(3):
        items = np.concatenate([rows[:, ITEM] for rows in dataset.plan(epoch)])
        assert np.bincount(dataset.corpora(epoch)[items]).tolist() == [11, 22]


@pytest.mark.parametrize("seed", [None, 1])
def test_every_example_of_a_weighted_corpus_is_seen_equally_often(seed):
    corpora = np.repeat([0, 1], [30, 10])
    drawn = [draw_examples(corpora, [1, 1], epoch, seed) for epoch in range(3)]
    assert np.bincount(np.concatenate(drawn)).tolist() == [2] * 30 + [6] * 10


@pytest.mark.parametrize("shares", ["1", "1,2,3", "0,0", "1,-1"])
def test_weights_that_do_not_fit_the_corpora_are_refused(shares, data):
    changes = {"data.train": both("word-lm", data), "data.weights": shares}
    with pytest.raises(InputError, match="data.weights"):
        check("word-lm", tiny("word-lm", data, changes))


def test_a_key_given_twice_warns_and_shows_the_list_form(cli, data):
    first, last = both("word-lm", data)
    settings = arguments(tiny("word-lm", data, {"data.train": first}))
    result = cli("check", "word-lm", *settings, f"Data.Train={last}")
    assert f"data.train={first},{last}" in result.err
    alone = arguments(tiny("word-lm", data, {"data.train": last}))
    assert result.out == cli("check", "word-lm", *alone).out


def test_a_warning_about_many_corpora_names_only_the_first_few(data, tmp_path, caplog):
    paths = [
        write_lines(tmp_path / f"{n}.tsv", ["en\txx", f"a {n}\tA {n}", f"{n} {'b ' * 30}\tB"])
        for n in range(9)
    ]
    changes = {"data.train": paths, "data.max_length": 20}
    check("gnmt", tiny("gnmt", data, changes))
    (warning,) = (message for message in caplog.messages if "left out 9 pairs" in message)
    assert "0.tsv, line 3" in warning
    assert "8.tsv" not in warning


def test_no_vocabulary_is_learned_from_held_out_lines(tmp_path):
    text = write_lines(tmp_path / "text", (f"the word w{n}" for n in range(800)))
    description = check("word-lm", {"data.train": text})
    assert description["train"]["unknown_share"] == 0
    assert description["valid"]["unknown_share"] == 0.25


def test_each_split_of_one_table_has_its_own_unknown_share(tmp_path):
    table = write_lines(tmp_path / "pairs.tsv", (f"w{n}\tx" for n in range(40)))
    description = check("transformer", {"data.train": table, "vocab.kind": "words"})
    assert [description[split]["unknown_share"] for split in ("train", "valid")] == [0, 0.25]


@pytest.mark.parametrize("name", ["char-lm", "transformer", "bert"])
def test_no_characters_are_learned_from_held_out_examples(name, train, tmp_path):
    """Each example has a letter of its own, so the vocabulary shows which were learned from."""
    letters = [chr(0x4E00 + n) for n in range(60)]
    write_lines(tmp_path / "train.txt", (f"a {letter} b.\n" for letter in letters))
    for side in "en", "xx":
        write_lines(tmp_path / f"train.{side}", (f"a {letter} b." for letter in letters))
    path = tmp_path / TINY[name][0].format("train")
    changes = {"data.train": path, "data.valid": None, "train.steps": 1, "vocab.size": 500}
    folder = train(name, changes).path / "model"
    stored = b"".join(x.read_bytes() for x in folder.iterdir() if "safetensors" not in x.name)
    spellings = [(letter.encode(), json.dumps(letter)[1:-1].encode()) for letter in letters]
    assert sum(raw in stored or escaped in stored for raw, escaped in spellings) == 57


def test_no_statistics_are_learned_from_held_out_utterances(train, tmp_path):
    features, labels = utterances(40, seed=0)
    write_kaldi_folder(tmp_path / "all", features, labels)
    run = train("acoustic", {"data.train": tmp_path / "all", "data.valid": None, "train.steps": 1})
    _, bundle = opened(run)
    held_out = {list(labels)[item] for item in bundle.read_validation().examples.items}
    assert len(held_out) == 2
    for name, keys in ("held", held_out), ("kept", labels.keys() - held_out):
        parts = [{key: table[key] for key in sorted(keys)} for table in (features, labels)]
        write_kaldi_folder(tmp_path / name, *parts)
    changes = {"data.train": tmp_path / "kept", "data.valid": tmp_path / "held", "train.steps": 1}
    assert_same_run(run, train("acoustic", changes), 1e-6)


def test_held_out_examples_have_no_copy_in_training(task, data, train):
    repeated = [both(task, data)[0]] * 4
    run = train(task, {"data.train": repeated, "data.valid": None, "train.steps": 1})
    _, bundle = opened(run)
    training, held_out = bundle.builder.read_training(bundle.assets)
    assert len(held_out.examples.keys) > 0
    assert set(training.examples.keys) & set(held_out.examples.keys) <= {0}
    assert "overlap" not in [finding["kind"] for finding in run.findings]


@pytest.mark.parametrize("name", ["word-lm", "bert"])
def test_each_corpus_gives_its_share_of_the_held_out_examples(name, tmp_path):
    sizes = {"large": 4000, "middle": 400, "small": 5}
    files = [write_lines(tmp_path / x, (f"{x} {n}" for n in range(sizes[x]))) for x in sizes]
    description = check(name, {"data.train": files, "vocab.size": 100})
    assert description["train"]["examples_by_corpus"] == [3800, 380, 5]


def test_fine_tuning_is_told_when_it_validates_on_what_its_source_learned(train, data):
    held_out = {"data.valid": None, "train.steps": 1}
    tuning = held_out | {"train.init_from": train("word-lm", held_out).path / "model"}
    assert "overlap" not in [finding["kind"] for finding in train("word-lm", tuning).findings]
    findings = train("word-lm", tuning | {"data.train": both("word-lm", data)}).findings
    (finding,) = (finding for finding in findings if finding["kind"] == "overlap")
    assert "train.txt, which" in finding["message"]


def test_a_repeated_corpus_is_validated_on_pairs_that_it_did_not_train_on(train, tmp_path):
    lines = [f"{line} {n}" for n, line in enumerate(sentences(40, seed=0))]
    table = write_lines(tmp_path / "pairs.tsv", [f"{line}\t{line.upper()}" for line in lines] * 4)
    run = train("transformer", {"data.train": table, "data.valid": None, "train.steps": 1})
    _, bundle = opened(run)
    splits = bundle.builder.read_training(bundle.assets)
    training, held_out = ({row % len(lines) for row in x.examples.items.tolist()} for x in splits)
    assert not training & held_out
    described = json.loads((run.path / "assets/data.json").read_text())
    assert (described["train"]["examples"], described["valid"]["examples"]) == (38 * 4, 2)


def test_a_run_is_evaluated_on_its_own_held_out_examples_or_refuses(task, train, tmp_path):
    (folder := tmp_path / "data").mkdir()
    path = write_all(folder) / TINY[task][0].format("train")
    run = train(task, {"data.train": path, "data.valid": None, "train.steps": 1})
    assert seqloom.load(run).evaluate()["loss"] == pytest.approx(run.valid["loss"])
    for file in [*folder.glob("train*.*"), folder / "train-kaldi/feats.scp"]:
        write_lines(file, file.read_text().split("\n")[1:-1])
    with pytest.raises(InputError, match="data/train.* is not what this run started with"):
        seqloom.load(run).evaluate()


@pytest.mark.parametrize("gap", [" ", ""])
def test_a_script_that_only_long_lines_have_is_learned(gap, train, tmp_path):
    long_line = gap.join(["слово"] * 1000)
    pairs = [f"{line}\t{line}" for line in [*sentences(20, seed=0), long_line]]
    run = train("transformer", {"data.train": write_lines(tmp_path / "p.tsv", pairs)})
    tokenizer = opened(run)[1].assets.vocabulary
    assert set("слово") <= set(tokenizer.symbols)


@pytest.mark.parametrize("name", ["word-lm", "char-lm", "transformer", "gnmt", "bert", "ctc"])
def test_fine_tuning_grows_the_vocabulary_and_keeps_the_old(name, trained, train, tmp_path, caplog):
    lines = [f"ж {line} ü" for line in sentences(12, seed=5)]
    for suffix in "txt", "en", "xx":
        write_lines(tmp_path / f"new.{suffix}", lines)
    soundfile.write(tmp_path / "a.wav", tones("abcabc"), RATE)
    write_lines(tmp_path / "new.tsv", ["a.wav\tжA", "a.wav\tAB"])
    path = tmp_path / TINY[name][0].format("new")
    source = trained(name)
    changes = {"data.train": path, "data.valid": path, "train.init_from": source.path}
    tuned = train(name, changes | {"train.steps": 1, "optimizer.lr": 1e-12})

    old, new = (
        getattr(assets, "tokenizer", getattr(assets, "vocabulary", assets))
        for assets in (opened(source)[1].assets, opened(tuned)[1].assets)
    )
    assert len(new) > len(old)
    assert new.symbols[: len(old)] == old.symbols
    assert new.unknown_id not in new.encode(["ж"])[0]
    after = weights(tuned)
    for key, weight in weights(source).items():
        torch.testing.assert_close(after[key][: len(weight)], weight)
    assert "the vocabulary of train.init_from grows" in caplog.text
