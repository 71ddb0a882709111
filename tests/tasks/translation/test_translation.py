"""Parallel text, search, BLEU and the two translation models."""

import itertools
import os
import subprocess

import numpy as np
import pytest
import torch
from corpora import sentences, write_lines
from support import EXACT, SEQLOOM, events, needs_posix, opened

import seqloom
from seqloom import InputError
from seqloom.data.tokenizers import MarkedPieces, Tokenizer
from seqloom.nn.positions import rotated
from seqloom.search.beam import beam_search
from seqloom.search.constraints import Constraints
from seqloom.tasks.translation import search

END = Tokenizer.end_id
both = pytest.mark.parametrize("name", ["transformer", "gnmt"])
SOURCES = ["dog", "a red fox runs", "the old dog sleeps near a tree over hill"]


def write_pairs(prefix, sources, targets):
    write_lines(prefix.with_suffix(".en"), sources)
    write_lines(prefix.with_suffix(".xx"), targets)
    return prefix


@pytest.mark.parametrize("number", [0, 1, 2, 4, 5, 6, 7, 8])  # case 3 is smoothed
def test_bleu_matches_gluonnlp(number, golden):
    given, wanted = (golden["bleu"][number][side] for side in ("input", "output"))
    found = seqloom.bleu(
        given["hypotheses"], given["references"], given["mode"], given["lower_case"]
    )
    assert [found.score, *found.precisions] == pytest.approx(
        [100 * x for x in (wanted["bleu"], *wanted["precisions"])], abs=1e-7
    )
    assert (found.hypothesis_length, found.reference_length) == (
        wanted["hypothesis_length"],
        wanted["reference_length"],
    )


def test_bleu_refuses_references_that_do_not_line_up():
    assert seqloom.bleu(["a b c d"], [["a b c d"]]).chrf == 100
    for references in ["a b"], [["a", "b"]], []:
        with pytest.raises(InputError):
            seqloom.bleu(["a b"], references)


def searching(logits_after):
    """A step function for a model given as a function of the tokens so far."""
    histories = [()]

    def step(tokens, parents, owners):
        histories[:] = [
            (*histories[parent], token) for parent, token in zip(parents, tokens, strict=True)
        ]
        return torch.stack([logits_after(history[1:]) for history in histories])

    return step


@pytest.mark.parametrize("seed", range(5))
def test_a_wide_beam_equals_exhaustive_search(seed):
    def logits(prefix):
        return torch.from_numpy(np.random.default_rng([seed, len(prefix), *prefix]).normal(size=3))

    def score(ids):
        whole = (*ids, END)[:3]
        return (
            sum(logits(whole[:t]).log_softmax(0)[token] for t, token in enumerate(whole)).item()
            / ((5 + len(whole)) / 6) ** 0.6
        )

    every = sorted(
        (ids for n in (1, 2, 3) for ids in itertools.product([0, 2], repeat=n)),
        key=score,
        reverse=True,
    )
    (found,) = beam_search(
        searching(logits), torch.clone, Constraints(END, np.array([3])), 30, alpha=0.6
    )
    assert [tuple(h.ids) for h in found] == every
    assert [h.score for h in found] == pytest.approx(list(map(score, every)))


def test_a_model_that_prefers_the_end_still_gives_a_token():
    (found,) = beam_search(
        searching(lambda _: torch.tensor([0.0, 9.0, 1.0])),
        torch.clone,
        Constraints(END, np.array([5])),
        2,
    )
    assert [h.ids for h in found] == [[2], [0]]


@both
def test_batching_and_order_do_not_change_the_nbest_lists(name, train):
    model = seqloom.load(train(name, EXACT | {"vocab.kind": "words"}))
    alone = [model.nbest([source], 4)[0] for source in SOURCES]
    for found in model.nbest(SOURCES, 4), model.nbest(SOURCES[::-1], 4, batch_size=2)[::-1]:
        assert [[t.text for t in own] for own in found] == [[t.text for t in own] for own in alone]
        assert np.allclose(
            [[t.score for t in own] for own in found],
            [[t.score for t in own] for own in alone],
            atol=1e-10,
        )
    assert model.translate(SOURCES, beam=4) == [own[0].text for own in alone]


def test_rotation_turns_each_pair_of_a_query_or_key_by_its_own_angle():
    qkv, times = torch.randn(3, 24, dtype=torch.float64), np.array([0, 1, 300])
    given, found = (x.view(3, 3, 2, 2, 2) for x in (qkv, rotated(qkv, times, heads=2)))
    angles = torch.from_numpy(times[:, None] / [1, 100])[:, None, None]
    (x, y), cos, sin = given[:, :2].unbind(-1), angles.cos(), angles.sin()
    wanted = torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1)
    assert torch.allclose(found[:, :2], wanted, atol=1e-6)
    assert torch.equal(found[:, 2], given[:, 2])


def test_heads_of_odd_width_need_sinusoids(train):
    odd = {"model.width": 6, "model.heads": 2}
    with pytest.raises(InputError, match="choose model.positions=paper"):
        train("transformer", odd)
    assert seqloom.load(train("transformer", odd | {"model.positions": "paper"})).translate(["a"])


@both
def test_the_length_cap_belongs_to_the_sentence(name, train):
    model, bundle = opened(train(name, {"vocab.kind": "words", "train.steps": 1}))
    bundle.model.output.bias.data[END] = -1e4
    assert [len(line.split()) for line in model.translate(SOURCES)] == [12, 18, 28]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("transformer", {"model.width": 32, "model.heads": 2}),
        (
            "transformer",
            {
                "model.norm": "post",
                "model.input_norm": True,
                "model.positions": "gluon",
                "model.tied": False,
                "model.width": 32,
            },
        ),
        ("gnmt", {"model.width": 32, "model.layers": 3, "optimizer.lr": 0.02}),
    ],
)
def test_a_model_learns_to_copy_and_search_scores_as_training_does(name, changes, train, tmp_path):
    lines = sentences(600, 2, longest=4)
    pairs = write_pairs(tmp_path / "copy", lines, map(str.upper, lines))
    unseen = sentences(20, 3, longest=4)
    quick = {
        "data.train": pairs,
        "vocab.kind": "words",
        "batch.size": 32,
        "train.steps": 220,
        "model.dropout": 0,
        "train.final": "last",
    }
    model = seqloom.load(
        train(
            name,
            quick | {"decode.alpha": 0, "decode.valid_beam": 0, "train.log_every": 100} | changes,
        )
    )
    best = [found[0] for found in model.nbest(unseen, 2)]
    assert sum(t.text == line.upper() for t, line in zip(best, unseen, strict=True)) >= 17
    assert model.score(
        [(line, t.text) for line, t in zip(unseen, best, strict=True)]
    ) == pytest.approx([t.score for t in best], abs=1e-4)


@both
def test_blank_lines_stay_blank_and_long_ones_are_cut(name, train, cli, tmp_path, monkeypatch):
    run = train(name, {"train.steps": 60}).path  # after only a few, it may write nothing but spaces
    text = "dog\n\n  \ncat\n"
    (tmp_path / "input").write_text(text)
    found = seqloom.load(run).translate(text.splitlines())
    assert [bool(line) for line in found] == [True, False, False, True]
    assert (
        cli("translate", run, stdin=text).lines
        == cli("translate", run, "--input", tmp_path / "input").lines
        == found
    )
    assert [
        len(line.split("\t")) for line in cli("translate", run, "--nbest", 3, stdin=text).lines
    ] == [6, 1, 1, 6]
    monkeypatch.setattr(search, "SOURCE_LIMIT", 8)
    result = cli("translate", run, stdin="dog\n" + "red fox " * 20 + "\ndog\n")
    assert (len(result.lines), "line 2 has" in result.err) == (3, True)
    assert "from 1 to 1,000" in cli("translate", run, "--beam", 10**9, stdin="dog\n", status=2).err
    assert "line 2: expected a source, a tab" in cli("score", run, stdin="a\tA\nb\n", status=2).err


@needs_posix
def test_a_terminal_gets_each_answer_at_once(trained):
    keyboard, terminal = os.openpty()
    with subprocess.Popen(
        [*SEQLOOM, "translate", trained("transformer").path],
        stdin=terminal,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        os.write(keyboard, b"dog\n")
        assert (
            process.stdout.readline()
            == seqloom.load(trained("transformer")).translate(["dog"])[0] + "\n"
        )
        os.write(keyboard, b"\x04")
    assert process.returncode == 0


def test_uneven_files_are_refused_by_training_and_scoring(train, trained, tmp_path):
    prefix = write_pairs(tmp_path / "uneven", "abc", "wxyz")
    for attempt in (
        lambda: train("gnmt", {"data.train": prefix}),
        lambda: seqloom.load(trained("gnmt")).evaluate(prefix),
    ):
        with pytest.raises(InputError, match="uneven.en has 3 lines but .*uneven.xx has 4"):
            attempt()


def test_blank_and_long_pairs_leave_training_but_not_evaluation(train, tmp_path, caplog):
    prefix = write_pairs(
        tmp_path / "p", ["a", "", "a a a a", "a a", "a"], ["A", "A", "A", "A A", " "]
    )
    run = train(
        "transformer",
        {
            "data.train": prefix,
            "data.valid": prefix,
            "data.max_length": 3,
            "vocab.kind": "words",
            "train.steps": 1,
        },
    )
    assert "2 pairs with a blank side (lines 2, 5)" in caplog.text
    assert "1 pairs with more than data.max_length=3 tokens (line 3)" in caplog.text
    assert (events(run, "train")[0]["tokens"], run.valid["tokens"]) == (5, 10)


def test_bleu_is_against_the_raw_references(train, tmp_path):
    model, bundle = opened(train("gnmt", {"vocab.kind": "words"}), {"decode.max_length": 4})
    bundle.model.output.bias.data[bundle.assets.unknown_id] = 1e4
    prefix = write_pairs(tmp_path / "p", ["dog"], ["four words never seen"])
    assert (model.translate(["dog"]), model.evaluate(prefix)["bleu"]) == (
        ["<unk> <unk> <unk> <unk>"],
        0,
    )
    write_lines(tmp_path / "p.xx.1", model.translate(["dog"]))
    assert (model.evaluate(prefix)["bleu"], model.evaluate(prefix)["bleu_signature"][:7]) == (
        pytest.approx(100),
        "nrefs:2",
    )


def test_a_table_trains_and_translations_are_written_in_corpus_order(train, data, tmp_path):
    sources, targets = ((data / f"train.{side}").read_text().splitlines() for side in ("en", "xx"))
    table = write_lines(tmp_path / "pairs.tsv", map("\t".join, zip(sources, targets, strict=True)))
    run = train(
        "transformer",
        {
            "data.train": table,
            "data.valid": table,
            "data.test": table,
            "train.metric": "bleu",
            "data.source": None,
            "data.target": None,
        },
    )
    assert sorted(path.stem for path in run.path.glob("outputs/*.txt")) == [
        "step-00000005",
        "step-00000007",
        "test",
        "valid",
    ]
    assert (run.path / "outputs/test.txt").read_text().splitlines() == seqloom.load(run).translate(
        sources
    )
    assert events(run, "train")[0]["smoothed_loss"] != events(run, "train")[0]["loss"]


def test_marked_pieces_are_joined_without_losing_an_open_word(train, tmp_path):
    assert MarkedPieces(["<unk>", "<eos>", "Ha@@", "fen", "da@@"]).decode([2, 3, 4]) == "Hafen da"
    prefix = write_pairs(tmp_path / "p", ["a"] * 9, ["Ha@@ fen und so wei@@ ter"] * 9)
    run = train(
        "gnmt",
        {
            "data.train": prefix,
            "data.valid": prefix,
            "vocab.kind": "marked",
            "train.steps": 50,
            "optimizer.lr": 0.04,
        },
    )
    assert run.valid["bleu"] == pytest.approx(100)
