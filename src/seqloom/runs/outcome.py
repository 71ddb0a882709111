"""How a finished run went, in plain words, and what is most likely to help.

All of it follows from the run's events and settings, so it can be told again at any time.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

from seqloom.data.findings import Finding
from seqloom.runs.data import read_findings
from seqloom.runs.events import Event, last_figures, read_events
from seqloom.runs.folder import RunFolder
from seqloom.settings.schema import Flat
from seqloom.settings.toml import read_toml
from seqloom.terminal import command_line

KINDS = ("worse-than-start", "below-baseline", "overfit", "undertrained")

_OVERFIT_RISE = 0.03  # of the validation loss, over its lowest
_NARROW_GAP = 0.1  # by which the training loss may be lower, in a model that has more to learn
_LAST_STRETCH = 0.2  # of the updates
_STILL_FALLING = 0.005  # of the validation loss, over that stretch
_NEGLIGIBLE_LOSS = 0.01
_MORE_BUDGET = 3
_GENTLER = 4
_MORE_DROPOUT = 0.1
_HIGHEST_DROPOUT = 0.5
_SPOILING = ("misaligned", "untranslated", "unknown-symbols", "not-prose", "columns")
"""The findings about the data that can keep a model from learning at all."""


@dataclass(frozen=True)
class Baseline:
    """What a model must beat, and what needs no training."""

    metric: str
    metric_in_words: str
    key: str
    """The figure that the baseline has, among the final metrics or those of the run's end."""
    in_words: str
    higher_is_better: bool


@dataclass(frozen=True)
class Outcome:
    sentences: list[str]
    findings: list[Finding]
    """Those from before training, followed by the sentences that are warnings."""


def outcome_of(run: RunFolder, baselines: Sequence[Baseline], by_name: bool = False) -> Outcome:
    """Judge a run by the first of the baselines that it has figures for, and by its losses.

    With `by_name`, the command that is advised names folders without their paths.
    """
    earlier = [finding for finding in read_findings(run) if finding["kind"] not in KINDS]
    events = read_events(run)
    if not baselines or not events or events[-1]["event"] != "end":
        return Outcome([], earlier)
    last = last_figures(events)
    settings = read_toml(run.config)
    said = [*_against_start(last), *_against_baseline(last["end"] | last["final"], baselines)]
    said += _of_the_losses(events)
    advice = _advice({kind for kind, _ in said}, earlier, run, settings, by_name)
    warnings = [Finding(kind=kind, message=f"{text} {advice}") for kind, text in said if kind]
    return Outcome([*(text for _, text in said), advice], earlier + warnings)


def _against_start(last: dict[str, Event]) -> Iterator[tuple[str, str]]:
    if "start" not in last or not (metric := last["end"].get("judged_by")):
        return
    ours, theirs = last["end"]["trained"], last["start"][metric]
    figures = f"on the validation data, {metric} went from {theirs:.4g} to {ours:.4g}"
    if last["end"]["kept"] == "start":
        yield "worse-than-start", f"Training did not help, so the model is its start: {figures}."
    else:
        verdict = "no worse than its start" if ours == theirs else "better than its start"
        if ours != theirs and last["end"].get("is_tie"):
            verdict = "within chance of its start, and is kept for its lower loss"
        yield "", f"The model is {verdict}: {figures}."


def _against_baseline(figures: Event, baselines: Sequence[Baseline]) -> Iterator[tuple[str, str]]:
    for baseline in baselines:
        ours, theirs = figures.get(baseline.metric), figures.get(baseline.key)
        if ours is None or theirs is None:
            continue
        wins = ours > theirs if baseline.higher_is_better else ours < theirs
        yield (
            "" if wins else "below-baseline",
            f"The model is {'better' if wins else 'no better'} than {baseline.in_words}: on the "
            f"validation data its {baseline.metric_in_words} is {ours:.3g}, against {theirs:.3g}.",
        )
        return


def _of_the_losses(events: list[Event]) -> Iterator[tuple[str, str]]:
    valid, train = (
        [x for x in events if x["event"] == kind and x.get("loss") is not None]
        for kind in ("valid", "train")
    )
    if not valid or not train:
        return
    end = valid[-1]["loss"]
    if train[-1]["step"] == 1 < valid[-1]["step"]:  # that loss is the untrained model's
        yield "undertrained", f"It stopped after only {valid[-1]['step']} updates."
        return
    best = min(valid, key=lambda event: event["loss"])
    trained = fmean(event["loss"] for event in train[-math.ceil(len(train) / 10) :])
    earlier = [x["loss"] for x in valid if x["step"] <= (1 - _LAST_STRETCH) * valid[-1]["step"]]
    is_falling = not earlier or end < (1 - _STILL_FALLING) * earlier[-1]
    losses = f"the loss is {trained:.3g} on the training data and {end:.3g} on the validation data"
    if trained < end > (1 + _OVERFIT_RISE) * best["loss"] + _NEGLIGIBLE_LOSS:
        yield (
            "overfit",
            f"It has overfitted: the validation loss was lowest at step {best['step']:,}, with "
            f"{best['loss']:.3g}. At the end {losses}.",
        )
    elif is_falling and trained > (1 - _NARROW_GAP) * end > _NEGLIGIBLE_LOSS:
        yield "undertrained", f"It was still improving when it stopped: {losses}."
    elif is_falling and end > _NEGLIGIBLE_LOSS:
        yield "", f"It was still improving, but fits the training data much better: {losses}."
    else:
        yield "", f"It has neither overfitted nor stopped too soon: {losses}."


def _advice(
    kinds: set[str], earlier: list[Finding], run: RunFolder, settings: Flat, by_name: bool
) -> str:
    folders = (Path(f"{run.path.resolve()}-{number}") for number in count(2))
    out = next(folder for folder in folders if not folder.exists())
    if by_name:
        run, out = RunFolder(run.path.resolve().name), Path(out.name)
    spoiling = [finding["kind"] for finding in earlier if finding["kind"] in _SPOILING]
    if "below-baseline" in kinds and spoiling:
        return f"Mend the data first ({spoiling[0]}), and see: {_command('check', run.config)}"
    if "worse-than-start" in kinds:
        gentler = f"optimizer.lr={settings['optimizer.lr'] / _GENTLER:.2g}"
        again = _command("train", run.config, gentler, "--out", out)
        return f"More data is most likely to help. Without it, try a gentler rate: {again}"
    budget = next(
        key for key in ("train.minutes", "train.epochs", "train.steps") if key in settings
    )
    longer = f"{budget}={_MORE_BUDGET * settings[budget]:.12g}"
    if "undertrained" in kinds or ("below-baseline" in kinds and "overfit" not in kinds):
        patience = ["train.patience=0"] if settings.get("train.patience") else []
        resume = _command("resume", run.path, longer, *patience)
        return f"More training is most likely to help: {resume}"
    if (rate := settings["model.dropout"]) >= _HIGHEST_DROPOUT:
        return "More data is most likely to help."
    dropout = f"model.dropout={min(rate + _MORE_DROPOUT, _HIGHEST_DROPOUT):.3g}"
    changes = [dropout] if "overfit" in kinds else [dropout, longer]
    again = _command("train", run.config, *changes, "--out", out)
    return f"More data is most likely to help. Without it, try more dropout: {again}"


def _command(*words: Any) -> str:
    return command_line("seqloom", *words)
