"""What a finished run says of how it went, and what the display shows on the way."""

import html
import json
import math
import shlex
from types import SimpleNamespace

import pytest
from corpora import sentences, tiny, write_lines
from support import arguments, events, needs_posix

import seqloom
from seqloom.training import logger as display
from seqloom.training import trainer
from seqloom.training.state import Progress


def kinds(run):
    return {finding["kind"] for finding in run.findings} - {"too-little-data", "duplicates"}


def advised(run):
    """The words of the command that the summary ends with, after `seqloom`."""
    return shlex.split(run.summary.rpartition(": seqloom ")[2])


def test_every_task_is_held_to_a_baseline(task, trained):
    run = trained(task)
    *against_start, standing, curve, advice = run.summary.split("\n")
    assert len(against_start) == (task == "whisper")
    assert " better than " in standing
    assert ("no better" in standing) == ("below-baseline" in kinds(run))
    assert "on the training data" in curve
    assert "most likely to help" in advice
    assert json.loads((run.path / "findings.json").read_text()) == run.findings


def test_the_unigram_baseline_is_that_of_the_training_frequencies(train, tmp_path):
    changes = {
        "data.train": write_lines(tmp_path / "t.txt", ["a a a b"]),
        "data.valid": write_lines(tmp_path / "v.txt", ["b"]),
    }
    (end,) = events(train("word-lm", changes), "end")
    assert end["unigram_loss"] == pytest.approx(math.log(7 / 1.5))  # each count has a half added


@needs_posix
def test_a_short_run_is_undertrained_and_its_advice_works(data, tmp_path, cli):
    out = tmp_path / "<b>a run"
    settings = tiny("text-lm", data, {"train.steps": 2, "train.report": True})
    result = cli("train", "text-lm", *arguments(settings), "--out", out)
    standing, curve, advice = result.lines[-3:]
    assert standing.startswith("The model is no better than the tokens' frequencies")
    assert curve.startswith("It was still improving")
    page = (out / "report.html").read_text()
    assert "<b>" not in page
    assert advice.replace(f"{tmp_path}/", "") in html.unescape(page[: page.index("<h2>")])

    cli(*shlex.split(advice.partition(": seqloom ")[2]))
    assert events(out, "end")[-1]["step"] == 6
    found = [finding["kind"] for finding in json.loads((out / "findings.json").read_text())]
    assert found.count("below-baseline") == found.count("undertrained") == 1


@needs_posix
def test_a_run_that_learns_its_data_by_heart_has_overfitted(train, cli):
    changes = {"train.steps": 80, "model.width": 32, "model.dropout": 0, "optimizer.lr": 0.03}
    run = train("word-lm", changes | {"model.zipf_start": False})
    assert "overfit" in kinds(run)
    assert "undertrained" not in kinds(run)
    assert "model.dropout=0.1" in advised(run)
    cli(*advised(run), "train.steps=1")
    assert seqloom.resume(run, {"train.steps": 81}).summary.endswith(f"{run.path}-3")


@needs_posix
def test_a_run_that_ran_out_of_patience_can_take_its_advice(train, cli):
    changes = {"train.patience": 1, "train.validate_every": 1, "optimizer.lr": 1e-30}
    run = train("word-lm", changes)
    assert events(run, "end")[0]["step"] < 7
    cli(*advised(run))
    assert events(run, "end")[-1]["step"] == 21


def test_an_untrained_loss_is_not_quoted(train):
    run = train(
        "word-lm",
        {
            "train.log_every": 50,
            "train.patience": 1,
            "train.validate_every": 1,
            "optimizer.lr": 1e-30,
        },
    )
    assert "It stopped after only 2 updates." in run.summary


def test_one_line_many_times_trains_and_is_called_overlap(train, tmp_path):
    text = write_lines(tmp_path / "t.txt", ["the fox runs"] * 40)
    assert "overlap" in kinds(train("word-lm", {"data.train": text, "data.valid": None}))


def test_a_run_that_has_learned_all_there_is_has_no_warning(train, tmp_path):
    text = write_lines(tmp_path / "t.txt", [f"a b c d e f w{n % 2}" for n in range(300)])
    changes = {"data.train": text, "data.valid": text, "train.steps": 300, "optimizer.lr": 0.02}
    run = train("word-lm", changes | {"model.dropout": 0, "model.layers": 1})
    assert kinds(run) == {"overlap"}
    assert run.summary.startswith("The model is better than")


@needs_posix
def test_spoiled_data_is_the_first_thing_to_mend(train, tmp_path, cli):
    for side in "en", "xx":
        write_lines(tmp_path / f"c.{side}", sentences(30, seed=2))
    run = train("gnmt", {"data.train": tmp_path / "c", "data.valid": None, "train.steps": 1})
    assert {"untranslated", "below-baseline"} <= kinds(run)
    assert "untranslated" in cli(*advised(run)).out


def test_the_display_has_the_latest_loss_and_the_true_time_left(train, monkeypatch, capfd):
    monkeypatch.setattr(display, "_SECONDS_BETWEEN_LINES", 0)
    ticks = iter(range(0, 10_000, 5))
    monkeypatch.setattr(trainer, "_budget_clock", lambda: next(ticks))
    train("word-lm", {"train.steps": None, "train.minutes": 1, "train.log_every": 1000})
    lines = [line.split() for line in capfd.readouterr().err.splitlines() if "left" in line]
    assert [words[-2] for words in lines] == [f"0:00:{n:02}" for n in range(50, -1, -10)]
    assert len({words[4] for words in lines}) > 2  # the first and the last are logged


def test_the_speed_shown_is_that_of_the_latest_updates(capfd):
    """The first update is slow, and the next that is logged may be minutes away."""
    shown = display.Display()
    shown.show_event({"event": "train", "loss": 1.0, "tokens": 100, "seconds": 20.0})
    for step, seconds in (1, 20.0), (51, 30.0), (52, 30.5), (61, 35.0):
        shown.advance(Progress(step, tokens=100 * step, seconds=seconds), 0.5, None, None)
    speeds = [line.split()[5] for line in capfd.readouterr().err.splitlines()]
    assert speeds == ["5", "500", "500", "200"]


def test_compiling_does_not_count_against_the_budget(monkeypatch):
    from seqloom.kernels.numba_internals import jit

    namespace = {}
    exec("def double(x): return 2 * x", namespace)  # with no file, it is never in the cache
    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=lambda: 100.0))
    budget = trainer._budget_clock()
    before = trainer.seconds_compiling()
    assert jit()(namespace["double"])(2) == 4
    compiling = trainer.seconds_compiling() - before
    assert compiling > 0
    assert trainer._budget_clock() - budget == pytest.approx(-compiling)
