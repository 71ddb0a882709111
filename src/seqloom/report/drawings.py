"""The report's drawings: curves, a histogram and a task's picture."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from seqloom.errors import InputError
from seqloom.formats.outputs import writing
from seqloom.runs.events import Event
from seqloom.tasks.samples import Picture

_STYLE: Any = {
    "text.parse_math": False,  # a user's $ is a dollar sign
    "svg.fonttype": "none",  # the viewer's fonts cover more scripts than ours
    "svg.hashsalt": "seqloom",  # the same drawing gives the same file
    "font.size": 9,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}

_MARKS = {"revert": {"color": "tab:red", "ls": ":"}, "resume": {"color": "tab:green", "ls": "--"}}
_MOST_POINTS = 1000
_LONGEST_LABEL = 40


@contextmanager
def _styled() -> Iterator[None]:
    """Apply the report's Matplotlib style, and silence warnings about missing glyphs."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


@_styled()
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
        label = f" {_as_label(name)}: " if len(runs) > 1 else " "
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


@_styled()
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


@_styled()
def draw_pictures(pictures: Sequence[Picture]) -> Figure:
    """Draw the pictures as heat maps, one above another, under the first one's title."""
    heights = list(map(_height_of, pictures))
    figure = Figure((11, sum(heights) + 0.3), layout="constrained")
    axes = figure.subplots(len(pictures), squeeze=False, height_ratios=heights)[:, 0]
    axes[0].set_title(_printable(pictures[0].title))
    for axis, picture in zip(axes, pictures, strict=True):
        _draw_heat_map(axis, picture)
    return figure


@_styled()
def save_pictures(pictures: Sequence[Picture], path: Path, overwrite: bool) -> None:
    """Draw the pictures into a file, in the format that its suffix names."""
    if not pictures:
        raise InputError(f"cannot draw {path}: there is no text")
    file_format = path.suffix.lower().removeprefix(".")
    if file_format not in ("png", "svg", "pdf"):
        raise InputError(f"cannot draw {path}: name it .png, .svg or .pdf")
    undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(file_format)
    with writing(path, overwrite=overwrite, seekable=True) as stream:
        draw_pictures(pictures).savefig(stream, format=file_format, dpi=130, metadata=undated)


@_styled()
def as_data_url(figure: Figure) -> str:
    """Encode a figure as a data URL for an `img` element, where nothing in an SVG can act."""
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _as_label(text: str) -> str:
    """Shorten a user's word or name in its middle, so that it leaves room for the drawing."""
    half = _LONGEST_LABEL // 2
    return _printable(text if len(text) <= _LONGEST_LABEL else f"{text[:half]}…{text[1 - half :]}")


def _height_of(picture: Picture) -> float:
    """Allow, in inches, for the rows and for the slanted labels below them."""
    longest_label = max(map(len, picture.columns), default=1)
    return (
        min(0.26 * len(picture.values), 5) + 0.6 + 0.06 * (min(longest_label, _LONGEST_LABEL) - 1)
    )


def _draw_heat_map(axis: Axes, picture: Picture) -> None:
    axis.imshow(picture.values, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
    _label(axis.xaxis, picture.columns)
    _label(axis.yaxis, picture.rows)
    if not isinstance(picture.columns, str) and max(map(len, picture.columns)) > 1:
        axis.tick_params("x", labelrotation=60)
    axis.tick_params(length=0)
    if picture.cells:
        for (row, column), value in np.ndenumerate(picture.values):
            text = _printable(picture.cells[row][column])
            colour = "white" if value > 0.6 else "black"
            axis.text(column, row, text, ha="center", va="center", color=colour)


def _label(side: Axis, labels: list[str] | str) -> None:
    """Label the whole side with a string, or each of its ticks from a list."""
    if isinstance(labels, str):
        side.set_label_text(labels)
    else:
        side.set_ticks(range(len(labels)), [_as_label(label) for label in labels])


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _speeds(events: list[Event]) -> tuple[list[int], Any]:
    """Return the steps, and the tokens a second since the event before each."""
    tokens = np.diff([event["tokens"] for event in events])
    seconds = np.diff([event["seconds"] for event in events])
    return [event["step"] for event in events[1:]], tokens / np.maximum(seconds, 1e-9)


def _series(events: list[Event], key: str) -> tuple[list[int], list[float]]:
    known = [event for event in events if event.get(key) is not None]
    return [event["step"] for event in known], [event[key] for event in known]
