"""Renders results as the tables and plots of docs/performance.md and the README."""

import collections
import importlib.util
import pathlib
import re
from collections.abc import Collection, Mapping, Sequence

from benchmarks.case import OURS
from benchmarks.results import Record, fastest_peer

DOCS = pathlib.Path(__file__).parent.parent / "docs"
_TIMES = "\N{MULTIPLICATION SIGN}"
# Beside these, a step's rivals repeat another table's. They are shown as multiples, so that each step has one time.
_REPEATED = {"ours, bfloat16", "ours, unrolled"}
# Its peer runs in FP8 too.
_FP8_STEP = "fp8/llama-8b"


def write(
    records: Mapping[str, Record], unmeasured: Collection[str] = (), docs: pathlib.Path = DOCS
) -> list[pathlib.Path]:
    """Replaces what lies between `<!-- table: NAME -->` and `<!-- end -->`, and redraws the plots.

    Each family has a table, under which its `unmeasured` cases are named.
    """
    page, readme, steps = docs / "performance.md", docs.parent / "README.md", _steps(records)
    blocks = {family: _family_block(family, records, unmeasured) for family in _by_family([*records, *unmeasured])}
    _replace(page, blocks | {"provenance": provenance(records)})
    written = [page]
    if steps:
        _replace(readme, {"headline": headline(list(steps.values()))})
        written.append(readme)
    if not importlib.util.find_spec("matplotlib"):
        return written
    from benchmarks import plot

    ops = {key: record for key, record in records.items() if record["headline"] and _has_floor(record)}
    for name, draw, shown in (("performance.png", plot.draw, ops), ("steps.png", plot.draw_steps, steps)):
        if shown:
            draw(shown, docs / name)
            written.append(docs / name)
    return written


def table(records: Sequence[Record]) -> str:
    labels = dict.fromkeys([OURS, *(label for record in records for label in record["contenders"])])
    rows = [
        [name, _floor_cell(record["floor"]), *(_cell(record, label) for label in labels)]
        for name, record in zip(_row_names(records), records, strict=True)
    ]
    return "\n".join(_markdown(["Case", "Floor", *labels], rows))


def held_table(records: Sequence[Record]) -> str:
    """Only ratios, since the times alone stand in the other tables."""

    def cells(entry: Record) -> list[str]:
        if "held_4" not in entry:
            return [entry["status"], "", "", ""]
        ratios = (f"{entry[figure]:.2f}{_TIMES}" for figure in ("held_4", "held_16", "held_on_and_off"))
        return [*ratios, f"{entry['holder_wait_ms']:.1f} ms"]

    rows = [
        [record["title"] + f" ({label})" * (label != OURS), *cells(entry)]
        for record in records
        for label, entry in record["contenders"].items()
    ]
    return "\n".join(_markdown(["Case", "4 held", "16 held", "16, on and off", "The holder waits"], rows))


def headline(steps: Sequence[Record]) -> str:
    def cell(entry: Record) -> str:
        mib = entry["scratch_mib"]
        return _milliseconds(entry["ms"]) + ("" if mib is None else f", {mib / 1024:.1f} GiB")

    rows = []
    for record in steps:
        label = fastest_peer(record)
        ours, peer = record["contenders"][OURS], record["contenders"][label]
        speed_up = f"**{peer['ms'] / ours['ms']:.2f}{_TIMES}**"
        rows.append([f"{record['title']}: {record['shape']}", speed_up, cell(ours), f"{cell(peer)} ({label})"])
    devices = " or ".join(dict.fromkeys(record["environment"]["device"] for record in steps))
    return "\n".join(_markdown([f"On one {devices}", "Speed-up", "Ours", "Fastest measured peer"], rows))


def provenance(records: Mapping[str, Record]) -> str:
    """The newest run's card, day, versions and flags. Then, for other runs, only their cases and what differs."""
    runs: dict[tuple[str, ...], list[str]] = {}
    for key, record in records.items():
        runs.setdefault(_conditions(record["environment"]), []).append(key)
    newest, *others = sorted(runs, key=lambda run: (run[0], len(runs[run])), reverse=True)
    date, device, *rest = newest
    lines, totals = [f"Measured on {device}, {date}, with {', '.join(rest)}."], _by_family(records)
    for run in others:
        if changed := [condition for condition in run if condition not in newest]:
            counts = _by_family(runs[run]).items()
            names = (f"{count} of " * (count < totals[family]) + f"`{family}`" for family, count in counts)
            lines.append(f"With {', '.join(changed)} instead: {', '.join(names)}.")
    return "\n".join(lines)


def _replace(page: pathlib.Path, blocks: Mapping[str, str]) -> None:
    text = page.read_text(encoding="utf-8")
    for name, content in blocks.items():
        marker = f"<!-- table: {name} -->"
        block = f"{marker}\n{content}\n<!-- end -->"
        if found := re.search(f"{re.escape(marker)}.*?<!-- end -->", text, re.DOTALL):
            text = text[: found.start()] + block + text[found.end() :]
        else:
            text += f"\n## {name}\n\n{block}\n"
    page.write_text(text, encoding="utf-8")


def _by_family(keys: Collection[str]) -> collections.Counter[str]:
    return collections.Counter(key.partition("/")[0] for key in keys)


def _family_block(family: str, records: Mapping[str, Record], unmeasured: Collection[str]) -> str:
    rows = [record for key, record in records.items() if key.startswith(f"{family}/")]
    if not rows:
        return f"Not measured yet: run `python -m benchmarks {family}`."
    missing = ", ".join(f"`{key}`" for key in unmeasured if key.startswith(f"{family}/"))
    return (held_table if family == "held" else table)(rows) + f"\n\nNot measured yet: {missing}." * bool(missing)


def _steps(records: Mapping[str, Record]) -> dict[str, Record]:
    """The whole steps in which we and a peer have a result."""
    steps = {key: record for key, record in records.items() if key.startswith("model/")}
    if fp8 := records.get(_FP8_STEP):
        steps[_FP8_STEP] = fp8 | {"title": f"{fp8['title']}, FP8"}
    return {key: record for key, record in steps.items() if _is_ok(record, OURS) and fastest_peer(record)}


def _row_names(records: Sequence[Record]) -> list[str]:
    """A shape that the row above has too is left out."""
    above = [None, *(record["shape"] for record in records)]
    return [
        record["title"] + f": {record['shape']}" * (record["shape"] != shape)
        for record, shape in zip(records, above, strict=False)
    ]


def _markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    used = [column for column in range(len(header)) if any(row[column] for row in rows)]
    lines = ["| " + " | ".join(row[column].replace("|", r"\|") for column in used) + " |" for row in (header, *rows)]
    return [lines[0], "|---" * len(used) + "|", *lines[1:]]


def _has_floor(record: Record) -> bool:
    return "ms" in (record["floor"] or {})


def _is_ok(record: Record, label: str) -> bool:
    return record["contenders"].get(label, {}).get("status") == "ok"


def _cell(record: Record, label: str) -> str:
    contenders = record["contenders"]
    if (entry := contenders.get(label)) is None:
        return ""
    if entry["status"] == "differs":
        return f"{_milliseconds(entry['ms'])}<br>results differ" + (
            f" by {entry['error']:.2g}" if entry.get("error") else ""
        )
    if entry["status"] != "ok":
        return entry["status"]
    if _has_floor(record):
        text = f"{entry['over_floor']:.2f}{_TIMES}"
    elif label != OURS and _REPEATED & set(contenders) and _is_ok(record, OURS):
        text = f"{entry['ms'] / contenders[OURS]['ms']:.2f}{_TIMES} ours"
    else:
        text = _milliseconds(entry["ms"])
    right = [other["ms"] for other in contenders.values() if other["status"] == "ok"]
    if len(right) > 1 and entry["ms"] == min(right):
        text = f"**{text}**"
    return text if entry["scratch_mib"] is None else f"{text}<br>{entry['scratch_mib']:.0f} MiB"


def _floor_cell(floor: Record | None) -> str:
    if floor is None:
        return ""
    return _milliseconds(floor["ms"]) if "ms" in floor else floor["status"]


def _milliseconds(ms: float) -> str:
    return f"{ms:.0f} ms" if ms >= 100 else f"{ms:#.3g} ms"


def _conditions(environment: Record) -> tuple[str, ...]:
    versions = (f"{package} {version}" for package, version in environment["versions"].items())
    return environment["date"], environment["device"], *versions, f"`XLA_FLAGS={environment.get('xla_flags', '')!r}`"
