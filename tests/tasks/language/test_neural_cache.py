"""The neural cache of `word-lm`, held to its formula and to what it is for."""

import json
import math

import numpy as np
import pytest
import torch
from corpora import write_lines
from support import EXACT, opened

import seqloom
from seqloom.tasks.language import neural_cache
from seqloom.tasks.language.corpus import batch_reading

pytestmark = pytest.mark.quick

CACHE = [0.7, 4.0, 0.5]
LINES = ["the red fox runs over the red hill near the red fox", "a", "old tree " * 20]


@torch.no_grad()
def score_by_the_formula(bundle, line, reach):
    weight, sharpness, fading = CACHE
    words = [*bundle.assets.encode([line])[0], bundle.assets.end_id]
    outputs, _ = bundle.model(batch_reading([words[-1], *words[:-1]], bundle.assets))
    total = 0.0
    for place, word in enumerate(words):
        votes = bundle.model.output(outputs[place : place + 1])[0].softmax(0)
        for earlier in range(max(place - reach, 0), place):
            cosine = torch.cosine_similarity(outputs[place], outputs[earlier], dim=0)
            likeness = math.exp(sharpness * (cosine - 1))
            votes[words[earlier]] += weight * likeness / (place - earlier) ** fading
        total += math.log(votes[word] / votes.sum())
    return total


@pytest.mark.parametrize("reach", [3, 100])
@pytest.mark.parametrize(("exact", "error"), [(EXACT, 1e-9), ({}, 1e-5)], ids=["plain", "compiled"])
def test_scores_follow_the_formula_whatever_their_neighbours(
    reach, exact, error, train, monkeypatch
):
    monkeypatch.setattr(neural_cache, "REACH", reach)
    monkeypatch.setattr(neural_cache, "_ROWS", 5)
    model, bundle = opened(train("word-lm", exact | {"decode.cache": CACHE}))
    wanted = [score_by_the_formula(bundle, line, reach) for line in LINES]
    assert model.score(LINES) == pytest.approx(wanted, rel=error)


def test_evaluation_gives_the_perplexity_with_and_without_it(train):
    run = train("word-lm", {"decode.cache": CACHE})
    plain = seqloom.load(run, overrides={"decode.cache": False}).evaluate()
    assert "perplexity_without_cache" not in plain
    for size in 1, 5:
        found = seqloom.load(run).evaluate(batch_size=size)
        assert found["perplexity_without_cache"] == pytest.approx(plain["perplexity"], rel=1e-5)
        assert found["perplexity"] != pytest.approx(plain["perplexity"], rel=1e-3)
        assert found["tokens"] == plain["tokens"]


def run_on_subjects(train, folder, words_of_a_subject):
    """Each stretch of the text draws from so many of the 200 words."""
    random, given = np.random.default_rng(0), {"train.steps": 30, "vocab.size": 300}
    for split in "train", "valid", "test":
        subjects = [random.permutation(200)[:words_of_a_subject] for _ in range(10)]
        lines = [random.choice(own, 20) for own in subjects for _ in range(10)]
        text = [" ".join(f"w{word}" for word in line) for line in lines]
        given[f"data.{split}"] = write_lines(folder / split, text)
    return train("word-lm", given)


def test_it_is_fitted_and_stored_and_helps_where_words_return(train, tmp_path):
    run = run_on_subjects(train, tmp_path, 10)
    assert run.test["perplexity"] < 0.5 * run.test["perplexity_without_cache"]
    assert seqloom.load(run).evaluate() == pytest.approx(run.test)


def test_it_does_no_harm_where_they_do_not(train, tmp_path):
    run = run_on_subjects(train, tmp_path, 200)
    assert run.test["perplexity"] < 1.005 * run.test["perplexity_without_cache"]


def test_an_average_keeps_the_cache_of_its_run(train, tmp_path, cli):
    run = train("word-lm", {"checkpoint.every": 1})
    cli("average", run.path, "--last", 2, "--out", tmp_path / "mean")
    folders = run.path / "model", tmp_path / "mean"
    own, mean = (json.loads((x / "model.json").read_text())["settings"] for x in folders)
    assert len(own["decode.cache"]) == 3
    assert mean["decode.cache"] == own["decode.cache"]


@pytest.mark.parametrize("value", ["[1,2]", "[1,2,31]", "often"])
def test_a_wrong_cache_is_refused(value, trained, cli):
    done = cli("evaluate", trained("word-lm").path, f"decode.cache={value}", status=2)
    assert "give true, false, or three numbers" in done.err


@pytest.mark.parametrize(
    ("typed", "meant"), [("0.7,4,0.5", CACHE), ("[0.7,4,0.5]", CACHE), ("False", False)]
)
def test_it_can_be_given_on_the_command_line(typed, meant, trained):
    _, bundle = opened(trained("word-lm"), {"decode.cache": typed})
    assert bundle.settings.decode.cache == meant
