"""What an attack recovered, beside the truth: images, sensor windows, rows of a table, or text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...experiment.pages import as_svg
from ...models.data import Schema
from ...models.keyboard.vocabulary import PAUSE, RESERVED, STOP
from .gradient_inversion import Recovered
from .search import image_shape
from .typed_words import Guessed

_IMAGES, _PLOTS, _CHANNELS, _FEATURES, _LINES = 12, 4, 3, 24, 3
_TRUE, _FOUND = "#9aa5b4", ("#c2410c", "#1d4ed8", "#047857")
_WIDTH_IN, _LABELS_IN = 10.0, 1.9
_MARKS = {STOP: ".", PAUSE: ","}


@dataclass(frozen=True)
class Picture:
    """A figure in the audit's page: a drawing, or lines of text."""

    caption: str
    svg: str = ""
    texts: Mapping[str, list[list[tuple[str, bool]]]] | None = None  # by defence: lines of words, if found


def picture(shown: Mapping[str, Any], schema: Schema) -> Picture | None:
    """`shown` holds, under each defence's title, what the same attack got from the same rows."""
    first = next(iter(shown.values()), None)
    if first is None:
        return None
    if isinstance(first, Guessed):
        caption = (
            "Some of what one device typed, with the guessed words marked. The attack does not find their "
            "order. ? is a word that the model lacks."
        )
        return Picture(caption, texts={title: _lines(one, schema) for title, one in shown.items()})
    what = "Each class's mean row" if first.labels else "The first rows of one device"
    if shape := image_shape(first.true.shape[1:], schema):
        return Picture(f"{what}, and below them what the attack found.", _images(shown, shape))
    if first.true.ndim > 2:
        caption = (
            f"{what} over time, in grey, and what the attack found. Up to {_CHANNELS} channels are stacked."
        )
        return Picture(caption, _plots(shown, None))
    names = schema.features[0] if schema.features else ()
    caption = f"{what} as grey bars, and what the attack found as dots, in the units that the model takes."
    return Picture(caption, _plots(shown, names))


def _lines(guessed: Guessed, schema: Schema) -> list[list[tuple[str, bool]]]:
    guesses = set(guessed.guesses.tolist())

    def word(token: int) -> str:
        return schema.words[token - RESERVED] if token >= RESERVED else _MARKS.get(token, "?")

    return [[(word(token), token in guesses) for token in row] for row in guessed.typed[:_LINES].tolist()]


def _grid(titles: list[str], labels: tuple[str, ...], columns: int, row_in: float, foot_in: float = 0) -> Any:
    from matplotlib.figure import Figure

    height_in = row_in * len(titles) + 0.3 + foot_in
    grid = Figure((_WIDTH_IN, height_in)).subplots(len(titles), columns, squeeze=False)
    left, top = _LABELS_IN / _WIDTH_IN, 1 - 0.25 / height_in
    grid[0, 0].figure.subplots_adjust(left, (0.05 + foot_in) / height_in, 0.995, top, 0.06, 0.08)
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[])
        axes.spines[:].set_color("#dfe5ec")
    for axes, title in zip(grid[:, 0], titles, strict=True):
        axes.set_ylabel(title, rotation=0, ha="right", va="center", fontsize=9)
    for axes, label in zip(grid[0], labels, strict=False):
        axes.set_title(label[:14], fontsize=9, parse_math=False)
    return grid


def _images(shown: Mapping[str, Recovered], shape: tuple[int, ...]) -> str:
    first = next(iter(shown.values()))
    rows = {"the truth": first.true} | {title: one.found for title, one in shown.items()}
    low, span = first.true.min(), np.ptp(first.true) or 1
    grid = _grid(list(rows), first.labels, min(_IMAGES, len(first.true)), 0.7)
    for line, images in zip(grid, rows.values(), strict=True):
        for axes, image in zip(line, images, strict=False):
            pixels = np.clip((image.reshape(shape) - low) / span, 0, 1)
            pixels = pixels[..., :3] if shape[2] >= 3 else pixels[..., 0]
            axes.imshow(pixels, cmap="gray_r", vmin=0, vmax=1, interpolation="none")
    return as_svg(grid[0, 0])


def _plots(shown: Mapping[str, Recovered], features: tuple[str, ...] | None) -> str:
    """Windows, or with `features` the rows of a table."""
    first = next(iter(shown.values()))
    columns = min(_PLOTS, len(first.true))
    grid = _grid(list(shown), first.labels, columns, 0.85, 0.9 if features else 0)
    for line, one in zip(grid, shown.values(), strict=True):
        for axes, true, found in zip(line, one.true, one.found, strict=False):
            if features is None:
                _draw_window(axes, *(x.reshape(len(x), -1)[:, :_CHANNELS] for x in (true, found)))
            else:
                true, found = (x.ravel()[:_FEATURES] for x in (true, found))
                axes.bar(range(len(true)), true, color=_TRUE)
                axes.plot(found, "o", color=_FOUND[0], markersize=3)
    for column in grid.T:
        limits = [axes.get_ylim() for axes in column]
        for axes in column:
            axes.set_ylim(np.min(limits), np.max(limits))
        names = [name[:14] for name in (features or ())[:_FEATURES]]
        column[-1].set_xticks(range(len(names)), names, rotation=90, fontsize=7, parse_math=False)
    return as_svg(grid[0, 0])


def _draw_window(axes: Any, true: np.ndarray, found: np.ndarray) -> None:
    gap = max(float(np.ptp(true, axis=0).max()), 1.0)
    for channel, colour in zip(range(true.shape[1]), _FOUND, strict=False):
        offset = true[:, channel].mean() + gap * channel
        axes.plot(true[:, channel] - offset, color=_TRUE, linewidth=1.8)
        axes.plot(found[:, channel] - offset, color=colour, linewidth=0.7)
