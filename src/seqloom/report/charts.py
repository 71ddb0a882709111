"""The report's curves and histogram."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from seqloom.report.pictures import as_label, styled
from seqloom.runs.events import Event

_MARKS = {"revert": {"color": "tab:red", "ls": ":"}, "resume": {"color": "tab:green", "ls": "--"}}
_MOST_POINTS = 1000


@styled()
def curves(runs: Mapping[str, list[Event]], headlines: Mapping[str, str]) -> Figure:
    """Draw the loss, the first of the headline metrics that was logged, the rate and the speed."""
    figure = Figure((11, 6.4), layout="constrained")
    axes = figure.subplots(2, 2, sharex=True).ravel()
    loss, metric, rate, speed = axes
    logged = {key for event in chain(*runs.values()) if event["event"] == "valid" for key in event}
    headline = next((name for name in headlines if name in logged), "loss")
    for index, (name, events) in enumerate(runs.items()):
        train = [event for event in events if event["event"] == "train"]
        train = train[:: len(train) // _MOST_POINTS + 1]
        valid = [event for event in events if event["event"] == "valid"]
        colour = f"C{index}"
        # A legend drops a label that starts with _.
        label = f" {as_label(name)}: " if len(runs) > 1 else " "
        loss.plot(
            *_series(train, "loss"), color=colour, alpha=0.4, lw=1, label=f"{label}training batch"
        )
        loss.plot(*_series(valid, "loss"), "o-", color=colour, ms=3, label=f"{label}validation")
        metric.plot(*_series(valid, headline), "o-", color=colour, ms=3)
        rate.plot(*_series(train, "lr"), color=colour)
        speed.plot(*_speeds(train), color=colour, lw=1)
        for event in events:
            if style := _MARKS.get(event["event"]):
                for axis in axes:
                    axis.axvline(event["step"], lw=1, label=f" {event['event']}", **style)

    handles, labels = loss.get_legend_handles_labels()
    by_label = dict(zip(labels, handles, strict=True))
    loss.legend(by_label.values(), by_label, frameon=False)
    loss.set_title("Loss a token")
    metric.set_title(f"Validation {headlines.get(headline, headline)}")
    rate.set_title("Learning rate")
    speed.set_title("Real tokens a second")
    for axis in axes:
        axis.grid(alpha=0.25)
    for axis in rate, speed:
        axis.set(xlabel="update", ylim=(0, None))
    return figure


@styled()
def histogram(data: Mapping[str, Any]) -> Figure:
    """Draw the lengths of a data set's examples, from its description."""
    figure = Figure((11, 2.6), layout="constrained")
    axis = figure.subplots()
    axis.stairs(data["histogram"]["counts"], data["histogram"]["edges"], fill=True, alpha=0.7)
    buckets = data.get("bucket_keys", [])
    for key in buckets:
        axis.axvline((key[-1] if isinstance(key, list) else key) + 0.5, color="tab:orange", lw=1)
    edges = ", with the buckets' edges" if buckets else ""
    axis.set_title(
        f"Lengths in the training data{edges}. "
        f"Padded, batches would be {data['padding_share']:.1%} padding"
    )
    axis.set(xlabel="tokens", ylabel="examples")
    return figure


def _speeds(events: list[Event]) -> tuple[list[int], Any]:
    """Return the steps, and the tokens a second since the event before each."""
    tokens = np.diff([event["tokens"] for event in events])
    seconds = np.diff([event["seconds"] for event in events])
    return [event["step"] for event in events[1:]], tokens / np.maximum(seconds, 1e-9)


def _series(events: list[Event], key: str) -> tuple[list[int], list[float]]:
    known = [event for event in events if event.get(key) is not None]
    return [event["step"] for event in known], [event[key] for event in known]
