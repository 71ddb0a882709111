"""Drawing a task's picture, and turning figures into files."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from seqloom.errors import InputError
from seqloom.files import replacing
from seqloom.tasks.base import Picture

_STYLE: Any = {
    "text.parse_math": False,  # a user's $ is a dollar sign
    "svg.fonttype": "none",  # the viewer's fonts cover more scripts than ours
    "font.size": 9,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


@styled()
def draw_pictures(pictures: Sequence[Picture]) -> Figure:
    heights = [min(0.26 * len(picture.values), 5) + 0.6 for picture in pictures]
    figure = Figure((11, sum(heights) + 0.3), layout="constrained")
    axes = figure.subplots(len(pictures), squeeze=False, height_ratios=heights)[:, 0]
    axes[0].set_title(_printable(pictures[0].title))
    for axis, picture in zip(axes, pictures, strict=True):
        axis.imshow(
            picture.values, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none"
        )
        for side, labels in (axis.xaxis, picture.columns), (axis.yaxis, picture.rows):
            if isinstance(labels, str):
                side.set_label_text(labels)
            else:
                side.set_ticks(range(len(labels)), [_printable(label) for label in labels])
        if not isinstance(picture.columns, str) and max(map(len, picture.columns)) > 1:
            axis.tick_params("x", labelrotation=60)
        axis.tick_params(length=0)
        for (row, column), value in np.ndenumerate(picture.values if picture.cells else []):
            text = _printable(picture.cells[row][column])  # type: ignore[index]
            colour = "white" if value > 0.6 else "black"
            axis.text(column, row, text, ha="center", va="center", color=colour)
    return figure


@styled()
def save_pictures(pictures: Sequence[Picture], path: Path) -> None:
    kind = path.suffix.lower().removeprefix(".")
    if kind not in ("png", "svg", "pdf") or not pictures:
        remedy = "name it .png, .svg or .pdf" if pictures else "there is no text"
        raise InputError(f"cannot draw {path}: {remedy}")
    with replacing(path) as partial:
        draw_pictures(pictures).savefig(partial, format=kind, dpi=130)


@styled()
def as_data_address(figure: Figure) -> str:
    """For an `img` element, in which nothing that an SVG holds can act."""
    figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
