"""The reports' charts. Each function draws on Matplotlib's axes."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.hardware.description import Cache, Hardware
from tilewright.sizes import format_size
from tilewright.units import amount, digits, duration, printable

if TYPE_CHECKING:
    from markupsafe import Markup

    from tilewright.profiling.kernels import KernelProfile

COLOURS = {"compute": "#d55e00", "bandwidth": "#0072b2", "latency": "#009e73", "links": "#cc79a7"}
GREY, MOST_BARS = "#6b7688", 16
_STYLE: Any = {
    "svg.fonttype": "none",  # text stays text
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def as_svg(draw: Callable[[Any], None]) -> Markup:
    import matplotlib
    from markupsafe import Markup
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        figure, out = Figure(figsize=(9, 4.2), layout="constrained"), io.StringIO()
        draw(figure.subplots())
        figure.savefig(
            out, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return Markup(out.getvalue()[out.getvalue().index("<svg") :])


def _logarithmic(axis: Any, title: str, label: Callable[[float], str], base: int = 10) -> None:
    getattr(axis.axes, f"set_{axis.axis_name}scale")("log", base=base)
    axis.set_label_text(title)
    axis.set_major_formatter(lambda value, _: label(value))
    axis.set_minor_formatter("")


def _size(value: float) -> str:
    return format_size(round(value)).replace(".0 ", " ")


def _legend(axes: Any, bounds: Sequence[str], **options: Any) -> None:
    for bound in (each for each in COLOURS if each in bounds):
        axes.plot([], [], "s", color=COLOURS[bound], label=bound)
    axes.legend(**options)


def bars(labels: Sequence[str], values: Sequence[float], bounds: Sequence[str], axes: Any) -> Any:
    drawn = axes.barh(range(len(values)), values, color=[COLOURS[bound] for bound in bounds])
    axes.set_yticks(range(len(labels)), [printable(label)[:70] for label in labels])
    axes.set_ylim(len(values) - 0.4, -0.6)
    axes.figure.set_figheight(1.1 + 0.22 * max(len(values), 3))
    _legend(axes, bounds, loc="lower right")
    return drawn


def times(rows: Sequence[KernelProfile], axes: Any) -> None:
    whole = sum(row.seconds for row in rows)
    rows = sorted(rows, key=lambda row: -row.seconds)[:MOST_BARS]
    labels = [f"{row.name}  {row.origin or ''}" for row in rows]
    shares = [100 * row.seconds / whole for row in rows]
    axes.bar_label(bars(labels, shares, [row.bound for row in rows], axes), fmt=" %.1f%%")
    axes.set_xlabel("% of the kernels' time")
    axes.margins(x=0.1)


def rates(labels: Sequence[str], values: Sequence[float], bounds: Sequence[str], axes: Any) -> None:
    axes.bar_label(bars(labels, values, bounds, axes), [f" {digits(value)}" for value in values])
    _logarithmic(axes.xaxis, "tokens a second, modelled", lambda value: f"{value:,g}")
    axes.set_xlim(min(values) / 3, max(values) * 3)


def roofline(hardware: Hardware, rows: Sequence[KernelProfile], axes: Any) -> None:
    points = [(number, row) for number, row in enumerate(rows, 1) if row.flops and row.bytes]
    kinds = {row.kind for _, row in points} or hardware.rates
    peaks = {kind: hardware.rate(kind) for kind in sorted(kinds)}
    top = max(peaks.values())
    slopes = {cache.name: hardware.stair(cache.total / 4).read for cache in hardware.caches}
    slopes["memory"] = hardware.memory_bandwidth
    for _, row in points:  # a working set just past a cache still gains from it
        slopes[row.level] = max(slopes[row.level], row.bytes / row.seconds)
    xs = [row.flops_per_byte for _, row in points]
    left = min([top / max(slopes.values()) / 8, *xs]) / 2
    right = max([4 * top / slopes["memory"], *xs]) * 3
    dashes = ["-", "--", "-.", *":" * len(slopes)][: len(slopes)][::-1]
    for (name, slope), dash in zip(slopes.items(), dashes, strict=True):
        look = {"color": GREY, "linewidth": 1, "label": f"{name}, {amount(slope, 'B/s')}"}
        axes.plot([left, top / slope], [left * slope, top], dash, **look)
    for kind, peak in peaks.items():
        axes.plot([peak / max(slopes.values()), right], [peak, peak], color=GREY, linewidth=1)
        axes.text(1.05 * right, peak, f"{kind}, {amount(peak, 'FLOP/s')}", color=GREY, va="center")
    whole = sum(row.seconds for row in rows)
    for number, row in points:
        x, y, colour = row.flops_per_byte, row.flops / row.seconds, COLOURS[row.bound]
        axes.plot([x, x], [y, y / row.roof_share], "-_", color=colour, linewidth=0.5, markevery=[1])
        axes.scatter(x, y, 12 + 500 * row.seconds / whole, colour, alpha=0.6, linewidths=0)
        if row.seconds > whole / 50:
            place = {"textcoords": "offset points", "color": colour, "ha": "center", "va": "center"}
            line = {"arrowstyle": "-", "color": colour, "linewidth": 0.5, "shrinkB": 0}
            angle = 2.4 * number  # neighbours in the table point far apart
            offset = 26 * np.cos(angle), 26 * np.sin(angle)
            axes.annotate(number, (x, y), offset, arrowprops=line, **place)
    _logarithmic(axes.xaxis, "FLOPs a byte", lambda value: f"{value:,g}")
    _logarithmic(axes.yaxis, "FLOP/s", amount)
    axes.set_xlim(left, right)
    axes.set_ylim(top=2 * top)
    _legend(axes, [row.bound for _, row in points], loc="lower right")


def bandwidths(hardware: Hardware, axes: Any) -> None:
    sizes, reads, updates = np.transpose(hardware.stairs)
    axes.plot(sizes, reads / 1e9, "o-", color=COLOURS["bandwidth"], label="reading")
    axes.plot(sizes, updates / 1e9, "o-", color=COLOURS["compute"], label="updating in place")
    _logarithmic(axes.xaxis, "working set of all threads", _size, 2)
    axes.set_ylabel("GB/s")
    axes.set_ylim(bottom=0)
    _mark({cache.name: cache.total for cache in hardware.caches}, axes)
    axes.legend(loc="upper right")


def latencies(points: Sequence[tuple[int, float]], caches: Sequence[Cache], axes: Any) -> None:
    axes.plot(*np.transpose(points), "o-", color=COLOURS["latency"])
    _logarithmic(axes.xaxis, "working set of one thread", _size, 2)
    _logarithmic(axes.yaxis, "time for a load", duration)
    _mark({cache.name: cache.size for cache in caches}, axes)


def _mark(sizes: Mapping[str, int], axes: Any) -> None:
    for name, size in sizes.items():
        axes.axvline(size, color=GREY, linestyle=":")
        place = {"transform": axes.get_xaxis_transform(), "color": GREY, "ha": "right", "va": "top"}
        axes.text(size, 1, f"{name} ", **place)
