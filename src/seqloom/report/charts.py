"""The report's curves and histogram."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from seqloom.report.pictures import styled
from seqloom.training.journal import Event

_HEADLINES = {
    "bleu": "BLEU",
    "wer": "word error rate",
    "frame_accuracy": "frame accuracy",
    "masked_accuracy": "masked accuracy",
    "bits_per_character": "bits per character",
    "perplexity": "perplexity",
}
_MARKS = {"revert": {"color": "tab:red", "ls": ":"}, "resume": {"color": "tab:green", "ls": "--"}}
_MOST_POINTS = 1000


@styled()
def curves(runs: Mapping[str, list[Event]]) -> Figure:
    figure = Figure((11, 6.4), layout="constrained")
    axes = loss, metric, rate, speed = figure.subplots(2, 2, sharex=True).ravel()
    present = {key for e in chain(*runs.values()) if e["event"] == "valid" for key in e}
    headline = next((name for name in _HEADLINES if name in present), "loss")
    for index, (name, events) in enumerate(runs.items()):
        train, valid = ([e for e in events if e["event"] == kind] for kind in ("train", "valid"))
        train = train[:: len(train) // _MOST_POINTS + 1]
        colour, label = f"C{index}", f" {name}: " if len(runs) > 1 else " "
        faint = {"alpha": 0.4, "lw": 1, "label": f"{label}training batch"}
        loss.plot(*_series(train, "loss"), color=colour, **faint)
        loss.plot(*_series(valid, "loss"), "o-", color=colour, ms=3, label=f"{label}validation")
        metric.plot(*_series(valid, headline), "o-", color=colour, ms=3)
        rate.plot(*_series(train, "lr"), color=colour)
        speed.plot(*_paces(train), color=colour, lw=1)
        for kind, step in ((e["event"], e["step"]) for e in events if e["event"] in _MARKS):
            for axis in axes:
                axis.axvline(step, lw=1, label=f" {kind}", **_MARKS[kind])
    handles = dict(zip(*loss.get_legend_handles_labels()[::-1], strict=True))
    loss.legend(handles.values(), handles, frameon=False)
    titles = (
        "Loss, nats a token",
        f"Validation {_HEADLINES.get(headline, headline)}",
        "Learning rate",
        "Real tokens a second",
    )
    for axis, title in zip(axes, titles, strict=True):
        axis.set_title(title)
        axis.grid(alpha=0.25)
    for axis in rate, speed:
        axis.set(xlabel="update", ylim=(0, None))
    return figure


@styled()
def histogram(data: Mapping[str, Any]) -> Figure:
    figure = Figure((11, 2.6), layout="constrained")
    axis, buckets = figure.subplots(), data.get("bucket_keys", [])
    axis.stairs(data["histogram"]["counts"], data["histogram"]["edges"], fill=True, alpha=0.7)
    for key in buckets:
        axis.axvline((key[-1] if isinstance(key, list) else key) + 0.5, color="tab:orange", lw=1)
    edges = ", with the buckets' edges" if buckets else ""
    axis.set_title(
        f"Lengths in the training data{edges}. "
        f"Padded, batches would be {data['padding_share']:.1%} padding"
    )
    axis.set(xlabel="tokens", ylabel="examples")
    return figure


def _paces(events: list[Event]) -> tuple[list[int], Any]:
    tokens, seconds = (np.diff([event[key] for event in events]) for key in ("tokens", "seconds"))
    return [event["step"] for event in events[1:]], tokens / np.maximum(seconds, 1e-9)


def _series(events: list[Event], key: str) -> tuple[list[int], list[float]]:
    known = [event for event in events if event.get(key) is not None]
    return [event["step"] for event in known], [event[key] for event in known]
