"""Word and character language models."""

import math

import numpy as np
import pytest
import torch
from corpora import write_lines
from support import EXACT, events, opened, weights
from torch.nn import functional as F
from torch.testing import assert_close

import seqloom
from seqloom.api.demo import demo_text
from seqloom.api.training import check
from seqloom.tasks.language import corpus

pytestmark = pytest.mark.quick

both = pytest.mark.parametrize("name", ["word-lm", "char-lm"])


@pytest.mark.parametrize("batching", [{"batch.window": 4}, {"batch.buckets": 2}])
def test_a_uniform_model_has_the_perplexity_of_its_vocabulary(
    batching, train, tmp_path, monkeypatch
):
    monkeypatch.setattr(corpus, "SEGMENT", 5)
    text = write_lines(tmp_path / "text", ["a b c d e", "a", "e d c b a a b"] * 3)
    model, bundle = opened(
        train("word-lm", {"data.train": text, "train.steps": 1, "batch.window": None} | batching),
        {"decode.cache": False},
    )
    for weight in bundle.model.parameters():
        weight.data.zero_()
    for size in 1, 2, 5:
        found = model.evaluate(text, size)
        assert (found["perplexity"], found["tokens"]) == (pytest.approx(7), 48)


@both
def test_chunks_with_carried_state_give_the_one_pass_loss(name, train, tmp_path):
    line = "the red fox runs over a hill near the old tree"
    model = seqloom.load(train(name, EXACT | {"batch.window": 4}))
    found = model.evaluate(write_lines(tmp_path / "line", [line]))
    assert found["loss"] * found["tokens"] == pytest.approx(-model.score([line])[0], rel=1e-9)


def test_the_word_model_equals_a_stock_pytorch_one(train):
    run = train("word-lm", {"model.tied": False, "model.layers": 1, "decode.cache": False})
    model, bundle = opened(run)
    own = weights(run)
    lstm = torch.nn.LSTM(8, 16)
    layer = [own[f"layers.0.lstm.{name}"] for name in ("incoming", "recurrent", "bias")]
    lstm.load_state_dict(dict(zip(lstm.state_dict(), [*layer, torch.zeros(64)], strict=True)))
    ids = bundle.assets.encode(["red fox runs"])[0]
    logits = F.linear(
        lstm(own["embedding.weight"][[bundle.assets.end_id, *ids]])[0],
        own["output.weight"],
        own["output.bias"],
    )
    assert_close(
        model.score(["red fox runs"])[0],
        -F.cross_entropy(
            logits, torch.tensor([*ids, bundle.assets.end_id]), reduction="sum"
        ).item(),
        rtol=1e-5,
        atol=0,
    )


@both
def test_unseen_symbols_are_unknown_and_counted(name, trained, tmp_path):
    found = seqloom.load(trained(name)).evaluate(write_lines(tmp_path / "new", ["a Ω"]))
    assert found["unknown_share"] == 1 / found["tokens"]
    assert math.isfinite(found["loss"])


@both
def test_score_answers_every_line(name, trained, cli, monkeypatch):
    monkeypatch.setattr(seqloom.LanguageModel, "_longest_line", 20)
    lines = ["red fox", "", "a " * 50, "dog"]
    result = cli("score", trained(name).path, stdin="\r\n".join(lines))
    assert list(map(float, result.lines)) == pytest.approx(
        [seqloom.load(trained(name)).score([line])[0] for line in lines], abs=1e-4
    )
    assert "line 3" in result.err


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("word-lm", {"train.steps": 160}),
        ("word-lm", {"train.steps": 160, "batch.window": 0}),
        ("char-lm", {}),
        ("char-lm", {"model.cell": "lstm"}),
    ],
)
def test_a_model_learns_to_recite(name, changes, train, tmp_path, cli):
    text = write_lines(tmp_path / "verse", ["one two six ten"] * 40)
    run = train(
        name,
        {"data.train": text, "data.valid": text, "train.steps": 80, "optimizer.lr": 0.03} | changes,
    )
    length = 7 if name == "word-lm" else 28
    assert (
        cli(
            "generate",
            run.path,
            "--prompt",
            "one",
            "--temperature",
            0,
            "--length",
            length + (name == "word-lm"),
        ).lines
        == ["one two six ten"] * 2
    )


def test_held_out_lines_come_from_all_through_the_text(train, tmp_path):
    text = write_lines(tmp_path / "text", (f"w{n}" for n in range(800)))
    _, bundle = opened(train("word-lm", {"data.train": text, "data.valid": None, "train.steps": 1}))
    kept, held = bundle.builder.read_training(bundle.assets)
    assert held.examples.items.tolist() == [n for n in range(800) if n % 40 >= 38]
    assert bundle.assets.decode(kept.ids[::2]).split() == [
        f"w{n}" for n in range(800) if n % 40 < 38
    ]


def test_sampling_follows_its_seed(trained):
    model = seqloom.load(trained("word-lm"))
    assert model.generate(seed=1) == model.generate(seed=1) != model.generate(seed=2)
    assert model.generate(top_k=1, seed=3) == model.generate(temperature=0)


def test_the_slope_is_annealed_and_reaches_the_cell(train):
    changes = {
        "train.steps": None,
        "train.epochs": 4,
        "model.slope_epochs": 2,
        "model.boundary_norm": 0.2,
        "train.final": "last",
    }
    steep, flat = (train("char-lm", changes | {"model.slope": slope}) for slope in (5, 1))
    assert {event["epoch"]: event["slope"] for event in events(steep, "train")} == {
        1: 1,
        2: 3,
        3: 5,
        4: 5,
    }
    links = [[weights(run)[f"hmlstm.links.{link}"] for link in range(3)] for run in (steep, flat)]
    assert not torch.equal(links[0][0], links[1][0])
    assert torch.cat([link[-1] for link in links[0]]).norm() <= 0.2001


def test_every_layer_of_the_baseline_is_trained(train):
    first, later = (
        weights(
            train(
                "char-lm",
                {
                    "model.cell": "lstm",
                    "model.layers": 3,
                    "optimizer.name": "sgd",
                    "train.steps": n,
                    "train.final": "last",
                },
            )
        )
        for n in (1, 3)
    )
    assert not any(torch.equal(first[name], later[name]) for name in first)


def test_a_layer_that_never_fires_is_reported(train, caplog):
    _, bundle = opened(train("char-lm", {"model.layers": 3, "train.steps": 1}))
    caplog.clear()
    bundle.task().after_validation({"boundary_rate_1": 0.3, "boundary_rate_2": 0.0})
    assert [record.getMessage()[:19] for record in caplog.records] == ["layer 2 never fires"]


def test_segment_marks_the_boundaries_that_evaluation_counts(trained, cli, tmp_path):
    run, lines = trained("char-lm").path, ["the  red fox", "", "\tdog $x^$ 漢"]
    marked = cli("segment", run, "--plot", tmp_path / "plot.png", stdin="\n".join(lines)).lines
    assert [line.replace("|", "") for line in marked] == lines
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    found = seqloom.load(run).evaluate(write_lines(tmp_path / "line", lines[:1]))
    assert round(found["boundary_rate_1"] * found["tokens"]) - marked[0].count("|") in (
        0,
        1,
    )  # the first step reads no character


def test_the_demo_tests_on_text_that_it_has_not_seen():
    paragraphs = [paragraph for split in demo_text().values() for paragraph in split]
    assert len(set(paragraphs)) == len(paragraphs) > 500


@pytest.mark.parametrize(
    ("recipe", "tokens"),
    [("ptb-deep-lstm", [929_589, 73_760]), ("ptb-hmlstm", [5_017_482, 393_042])],
)
def test_the_penn_treebank_has_its_known_size(recipe, tokens, real):
    found = check(
        recipe, {f"data.{split}": real / f"ptb/ptb.{split}.txt" for split in ("train", "valid")}
    )
    assert [found[split]["tokens"] for split in ("train", "valid")] == tokens
    assert recipe == "ptb-hmlstm" or np.array_equal(
        found["train"]["bucket_keys"], [8, 16, 24, 32, 60, 83]
    )
