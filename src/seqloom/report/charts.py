"""The report's curves and histogram."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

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
_MARKS = {"revert": ("tab:red", ":"), "resume": ("tab:green", "--")}
_MOST_POINTS = 1000


@styled()
def curves(runs: Mapping[str, list[Event]]) -> Figure:
    figure = Figure((11, 6.4), layout="constrained")
    axes = loss, metric, rate, speed = figure.subplots(2, 2, sharex=True).ravel()
    present = {
        key for events in runs.values() for e in events if e["event"] == "valid" for key in e
    }
    headline = next((name for name in _HEADLINES if name in present), "loss")
    for index, (name, events) in enumerate(runs.items()):
        train, valid = ([e for e in events if e["event"] == kind] for kind in ("train", "valid"))
        train = train[:: len(train) // _MOST_POINTS + 1]
        paces = [
            {
                "step": b["step"],
                "pace": (b["tokens"] - a["tokens"]) / max(b["seconds"] - a["seconds"], 1e-9),
            }
            for a, b in pairwise(train)
        ]
        colour, label = f"C{index}", f"{name}: " if len(runs) > 1 else ""
        loss.plot(
            *_series(train, "loss"), color=colour, alpha=0.4, lw=1, label=f" {label}training batch"
        )
        loss.plot(*_series(valid, "loss"), "o-", color=colour, ms=3, label=f" {label}validation")
        metric.plot(*_series(valid, headline), "o-", color=colour, ms=3)
        rate.plot(*_series(train, "lr"), color=colour)
        speed.plot(*_series(paces, "pace"), color=colour, lw=1)
        for event in (e for e in events if e["event"] in _MARKS):
            shade, dashes = _MARKS[event["event"]]
            for axis in axes:
                axis.axvline(
                    event["step"], color=shade, ls=dashes, lw=1, label=f" {event['event']}"
                )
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


def _series(events: list[Event], key: str) -> tuple[list[int], list[float]]:
    known = [event for event in events if event.get(key) is not None]
    return [event["step"] for event in known], [event[key] for event in known]
