"""The colours of classes, which every picture and report shares."""

from collections.abc import Iterable, Mapping
from itertools import cycle

Palette = Mapping[str, str]  # a CSS colour for each class name

# For classes, and other series, that have no customary colour.
SPARE_COLOURS = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#17becf"),
    *("#bcbd22", "#393b79", "#e6ab02", "#1b9e77", "#ad494a", "#6b6ecf", "#637939", "#7b4173"),
    *("#66c2a5", "#fc8d62", "#8da0cb", "#a6761d", "#e7298a", "#525252"),
)


def parse_colours(codes: Iterable[int], text: str) -> dict[int, str]:
    """Pair `codes` with the hexadecimal colours in `text`, which whitespace separates."""
    return {code: f"#{colour}" for code, colour in zip(codes, text.split(), strict=True)}


def assign_colours(names: Iterable[str], palette: Palette | None = None) -> dict[str, str]:
    """Return a CSS colour for each distinct name: that of `palette`, or else a spare one."""
    palette = palette or {}
    unused = [colour for colour in SPARE_COLOURS if colour not in palette.values()]
    spare_colours = cycle(unused or SPARE_COLOURS)
    return {name: palette.get(name) or next(spare_colours) for name in dict.fromkeys(names)}
