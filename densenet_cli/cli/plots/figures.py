"""The layout, style and output that all figures share."""

import logging
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from densenet_cli.cli.reports.render import escape_unprintable
from densenet_cli.errors import import_optional_module
from densenet_cli.io.streams import PathLike, check_suffix, open_output_file

SUFFIXES = (".png", ".svg", ".pdf")
BLUE = "#0072B2"
VERMILION = "#D55E00"
#: Okabe and Ito's colors, which remain distinguishable with color blindness.
PALETTE = (BLUE, VERMILION, "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MAX_LABEL_LENGTH = 24
#: The height of one row of a legend, in inches.
LEGEND_ROW_HEIGHT = 0.2
# A name that contains $ must stay text, whatever the user's matplotlibrc specifies.
_STYLE = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "svg.fonttype": "none",
    "axes.formatter.use_mathtext": False,
}


class Margins(NamedTuple):
    """In inches. Fixed margins avoid matplotlib's layout engines, which draw everything twice."""

    left: float = 0.75
    right: float = 0.3
    bottom: float = 0.55
    top: float = 0.75
    #: The space between two panels.
    gap: float = 0.85


def format_class_label(name: str) -> str:
    """Escape the unprintable characters of `name`, and truncate it to `MAX_LABEL_LENGTH`."""
    label = escape_unprintable(name)
    return label if len(label) <= MAX_LABEL_LENGTH else f"{label[: MAX_LABEL_LENGTH - 1]}…"


def _add_fallback_fonts(texts: Iterable[Any], path: PathLike) -> None:
    """Add the fonts that each of `texts` needs to its family list, for matplotlib's fallback.

    A character that no installed font has becomes its escape code, so that names stay distinct.
    An SVG file keeps the character, because the viewer's fonts draw it.
    """
    font_manager = import_optional_module("matplotlib.font_manager", "plot")
    # Last Resort has a placeholder glyph for every character.
    fonts = [font for font in font_manager.fontManager.ttflist if "Last Resort" not in font.name]

    def has_glyph(font_path: str, character: str) -> bool:
        return bool(font_manager.get_font(font_path).get_char_index(ord(character)))

    for text in texts:
        primary_font = font_manager.findfont(text.get_fontproperties())
        for character in dict.fromkeys(text.get_text()):
            if character.isascii() or has_glyph(primary_font, character):
                continue
            if family := next((f.name for f in fonts if has_glyph(f.fname, character)), None):
                text.set_family(list(dict.fromkeys([*text.get_family(), family])))
            elif check_suffix(path, SUFFIXES) != ".svg":
                text.set_text(text.get_text().replace(character, ascii(character)[1:-1]))


def set_name_ticks(axis: Any, labels: Sequence[str], path: PathLike, **properties: Any) -> None:
    """Label the positions 0, 1, … of `axis` with a user's `labels`, for the figure at `path`."""
    axis.set_ticks(range(len(labels)), labels, **properties)
    texts = axis.get_ticklabels()
    _add_fallback_fonts(texts, path)
    axis.set_ticklabels([text.get_text() for text in texts])


@contextmanager
def create_figure(
    path: PathLike,
    title: str,
    widths: Sequence[float],
    height: float,
    margins: Margins,
    rows: int = 1,
) -> Iterator[list[Any]]:
    """Provide a grid of axes in row-major order, and save it to `path` when the block ends.

    Each of the `rows` has one panel for each of `widths`. The sizes are in inches.
    """
    suffix = check_suffix(path, SUFFIXES)
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # It logs about fonts and caches.
    figure_width = margins.left + sum(widths) + margins.gap * (len(widths) - 1) + margins.right
    figure_height = margins.bottom + rows * height + margins.gap * (rows - 1) + margins.top
    lefts = margins.left + np.cumsum([0, *widths[:-1]]) + margins.gap * np.arange(len(widths))
    bottoms = margins.bottom + (height + margins.gap) * np.arange(rows)[::-1]
    scale = np.array([figure_width, figure_height] * 2)
    with import_optional_module("matplotlib", "plot").rc_context(_STYLE):
        figure_class = import_optional_module("matplotlib.figure", "plot").Figure
        figure = figure_class((figure_width, figure_height), dpi=110)
        # matplotlib's own wrapping would parse a name as math.
        wrapped_title = textwrap.fill(
            escape_unprintable(title), int(10 * figure_width), max_lines=2, placeholder=" …"
        )
        figure.suptitle(wrapped_title, y=1 - 0.12 / figure_height, fontsize=11, weight="bold")
        yield [
            figure.add_axes(tuple((left, bottom, width, height) / scale))
            for bottom in bottoms
            for left, width in zip(lefts, widths, strict=True)
        ]
        legend_texts = [text for legend in figure.legends for text in legend.texts]
        _add_fallback_fonts(figure.texts + legend_texts, path)
        save_options = {"pil_kwargs": {"compress_level": 3}} if suffix == ".png" else {}
        with open_output_file(path) as file, warnings.catch_warnings(action="ignore"):
            figure.savefig(file, format=suffix[1:], **save_options)


def add_color_bar(axes: Any, image: Any, label: str, **options: Any) -> None:
    """Add a color bar for `image` to the right of `axes`."""
    inch = 1 / (axes.get_position(original=True).width * axes.figure.get_figwidth())
    bar_axes = axes.inset_axes((1 + 0.1 * inch, 0, 0.13 * inch, 1))
    axes.figure.colorbar(image, cax=bar_axes, label=label, **options)


def choose_ticks(position_count: int, max_tick_count: int) -> range:
    """Return at most `max_tick_count` of the positions, at a step of 1, 2 or 5 · 10ⁿ."""
    steps = (digit * 10**exponent for exponent in range(9) for digit in (1, 2, 5))
    step = next(step for step in steps if position_count <= step * max_tick_count)
    return range(0, position_count, step)


def format_log_axis(axis: Any) -> None:
    """Label an `axis` of base-10 logarithms. A log scale would need matplotlib's math text."""
    ticker = import_optional_module("matplotlib.ticker", "plot")
    axis.set_major_locator(ticker.MaxNLocator(8, integer=True))
    axis.set_major_formatter(lambda exponent, _: f"1e{exponent:.0f}")
