"""Draws the results: the headline ops over their floors, and whole steps beside the fastest peer."""

import pathlib
import textwrap
from collections.abc import Mapping

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.case import LIGER_AT_ITS_BEST, OURS
from benchmarks.results import Record, fastest_peer

_COLOURS = {
    OURS: "#d1410c",
    "plain XLA": "#3f6fb5",
    "torch.compile": "#8f9aa8",
    "Liger": "#4c9f8b",
    LIGER_AT_ITS_BEST: "#a3d1c5",
}
_PEER_COLOUR = "#8f9aa8"
_PANELS = {
    "over_floor": ("Time over the hardware floor (lower is better)", "{:.2f}"),
    "scratch_mib": ("Scratch memory in MiB (lower is better)", "{:.0f}"),
}


def draw(records: Mapping[str, Record], path: pathlib.Path) -> None:
    figure = Figure(figsize=(10, 1.2 + 0.62 * len(records)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    thickness = 0.84 / len(_COLOURS)
    for axes, (quantity, (title, number_format)) in zip(panels, _PANELS.items(), strict=True):
        for row, record in enumerate(records.values()):
            entries = {label: record["contenders"].get(label, {}) for label in _COLOURS}
            shown = {label: e for label, e in entries.items() if e.get("status") == "ok" and e[quantity] is not None}
            for slot, (label, entry) in enumerate(shown.items()):
                position = row + (slot - (len(shown) - 1) / 2) * thickness
                bar = axes.barh(position, entry[quantity], thickness * 0.92, color=_COLOURS[label])
                axes.bar_label(bar, fmt=number_format, padding=3, fontsize=7.5)
        axes.set_title(title, fontsize=10)
        axes.margins(x=0.1, y=0.01)
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].axvline(1, color="black", linewidth=0.6, linestyle=":")
    # The loss's cases are titled by model, and the others by op.
    titles = ["Fused loss, " * key.startswith("loss/") + record["title"] for key, record in records.items()]
    panels[0].set_yticks(range(len(records)), titles, parse_math=False)
    panels[0].invert_yaxis()
    key = [
        Patch(color=colour, label=label.replace(OURS, "pallas-kernels").replace("`", ""))
        for label, colour in _COLOURS.items()
    ]
    figure.legend(handles=key, loc="outside upper center", ncols=len(key), frameon=False, title=_devices(records))
    figure.savefig(path, dpi=130)


def draw_steps(records: Mapping[str, Record], path: pathlib.Path) -> None:
    figure = Figure(figsize=(11, 1 + 0.62 * len(records)), layout="constrained")
    times, memories = panels = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
    for row, record in enumerate(records.values()):
        for slot, label in enumerate(filter(None, (OURS, fastest_peer(record)))):
            position, colour = row + 0.38 * slot - 0.19, _COLOURS.get(label, _PEER_COLOUR)
            ms, mib = (record["contenders"][label][figure] for figure in ("ms", "scratch_mib"))
            bar = times.barh(position, ms, 0.35, color=colour)
            times.bar_label(bar, [f"{ms:.0f} ms, {label.replace(OURS, 'pallas-kernels')}"], padding=4)
            if mib is not None:
                memories.bar_label(memories.barh(position, mib / 1024, 0.35, color=colour), fmt="{:.1f} GiB", padding=4)
    for axes, title in zip(panels, ("Time", "Memory beyond weights and gradients"), strict=True):
        axes.set_title(title, fontsize=10, loc="left")
        axes.set_xticks([])
        axes.margins(x=0.7 if axes is times else 0.3)
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    titles = [
        f"{textwrap.fill(record['title'].replace('`', ''), 34)}\n{record['shape']}" for record in records.values()
    ]
    times.set_yticks(range(len(records)), titles, parse_math=False)
    times.invert_yaxis()
    figure.suptitle(f"Forward and backward on one {_devices(records)}, beside the fastest peer", fontsize=11)
    figure.savefig(path, dpi=130)


def _devices(records: Mapping[str, Record]) -> str:
    return ", ".join(dict.fromkeys(record["environment"]["device"] for record in records.values()))
