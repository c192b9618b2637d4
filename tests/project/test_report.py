from unittest import mock

import pytest

from benchmarks import cases, report

TIMES = "\N{MULTIPLICATION SIGN}"


def entry(ms, scratch, status="ok", implementations=()):
    figures = {"ms": ms, "over_floor": ms / 10, "scratch_mib": scratch}
    return {"status": status, **figures, "host_bound": False, "implementations": list(implementations)}


RECORD = {
    "title": "a|b \\1 $",
    "shape": "8 x 8",
    "headline": True,
    "targets": {"over_floor": 1.1, "scratch_mib": 100},
    "misses": ["over_floor"],
    "floor": {"status": "ok", "ms": 10.0},
    "divided_by": "the floor",
    "contenders": {
        "plain XLA": entry(11, 900),
        "ours": entry(12, 50, implementations=["op: xla"]),
        "Liger": entry(5, 1, "differs") | {"error": 0.137},
        "torch.compile": {"status": "out of memory", "message": ""},
    },
    "environment": {"device": "Card", "date": "2000-01-01", "versions": {"jax": "1"}},
}


def test_a_table_shows_losses_and_failures_but_no_targets():
    assert report.table([RECORD]).replace(TIMES, "x").splitlines() == [
        "| Case | Floor | ours | plain XLA | Liger | torch.compile |",
        "|---|---|---|---|---|---|",
        r"| a\|b \1 $: 8 x 8 | 10.0 ms | 1.20x<br>50 MiB | **1.10x**<br>900 MiB "
        "| 5.00 ms<br>results differ by 0.14 | out of memory |",
    ]


def test_without_a_floor_cells_are_times():
    record = RECORD | {"floor": None}
    assert "| 12.0 ms<br>50 MiB | **11.0 ms**<br>900 MiB |" in report.table([record])


def test_a_row_repeats_neither_the_shape_above_it_nor_the_time_of_another_tables_step():
    looped = RECORD | {"title": "Loop", "floor": None}
    looped["contenders"] = {"ours": entry(10, 1), "ours, unrolled": entry(8, 2)}
    rows = report.table([looped, looped]).replace(TIMES, "x").splitlines()[2:]
    assert rows == [f"| {name} | 10.0 ms<br>1 MiB | **0.80x ours**<br>2 MiB |" for name in ("Loop: 8 x 8", "Loop")]


def test_the_table_of_held_sms_has_ratios_and_failures():
    held = {"held_4": 1.05, "held_16": 1.5, "held_on_and_off": 1.2, "holder_wait_ms": 0.34}
    record = RECORD | {"title": "MLP", "contenders": {"ours": entry(9, 1) | held, "cuDNN": {"status": "failed"}}}
    assert report.held_table([record]).replace(TIMES, "x").splitlines()[2:] == [
        "| MLP | 1.05x | 1.50x | 1.20x | 0.3 ms |",
        "| MLP (cuDNN) | failed |  |  |  |",
    ]


def test_older_runs_are_named_by_family_with_only_what_differs():
    assert report.provenance({"a": RECORD, "b": RECORD}) == "Measured on Card, 2000-01-01, with jax 1, `XLA_FLAGS=''`."
    newer = {"date": "2000-01-02", "versions": {"jax": "1", "peft": "2"}}
    later = RECORD | {"environment": RECORD["environment"] | newer}
    flagged = later | {"environment": later["environment"] | {"xla_flags": "-x"}}
    records = {"a/1": RECORD, "b/1": RECORD, "b/2": RECORD, "b/3": later, "c/1": later, "d/1": flagged}
    assert report.provenance(records).splitlines() == [
        "Measured on Card, 2000-01-02, with jax 1, peft 2, `XLA_FLAGS=''`.",
        "With `XLA_FLAGS='-x'` instead: `d`.",
        "With 2000-01-01 instead: `a`, 2 of `b`.",
    ]


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/performance.md").write_text("")
    (tmp_path / "README.md").write_text("Top.\n<!-- table: headline -->\nstale\n<!-- end -->\n")
    return tmp_path / "docs"


def test_writing_replaces_only_the_measured_tables(docs):
    pytest.importorskip("matplotlib")
    page = docs / "performance.md"
    run = f"<!-- table: provenance -->\n{report.provenance({'one': RECORD})}\n<!-- end -->\n"
    others = f"Prose.\n<!-- table: other -->\nkept\n<!-- end -->\n{run}"
    page.write_text(f"Intro.\n<!-- table: toy -->\nstale\n<!-- end -->\n{others}")
    report.write({"toy/one": RECORD, "new/one": RECORD}, docs=docs)
    block = f"{report.table([RECORD])}\n<!-- end -->\n"
    assert page.read_text() == f"Intro.\n<!-- table: toy -->\n{block}{others}\n## new\n\n<!-- table: new -->\n{block}"
    assert (docs / "performance.png").read_bytes().startswith(b"\x89PNG")


def test_cases_without_a_record_are_named(docs):
    report.write({"toy/one": RECORD | {"headline": False}}, ["toy/two", "held/one"], docs)
    text = (docs / "performance.md").read_text()
    assert f"{report.table([RECORD])}\n\nNot measured yet: `toy/two`.\n<!-- end -->" in text
    assert "<!-- table: held -->\nNot measured yet: run `python -m benchmarks held`.\n<!-- end -->" in text


def test_the_readme_and_the_plot_of_steps_show_the_fastest_peer_that_agrees(docs):
    figures = pytest.importorskip("matplotlib.figure")
    steps = {
        "model/one": RECORD["contenders"] | {"ours, tiled": entry(9, 1), "slower": entry(20, 1)},
        "model/alone": {"ours": entry(7, 1), "ours, unrolled": entry(8, 1)},
        "model/failed": {"ours": {"status": "failed"}, "plain XLA": entry(8, 1)},
    }
    records = {key: RECORD | {"title": "Step", "contenders": each, "headline": False} for key, each in steps.items()}
    with mock.patch.object(figures.Figure, "savefig", autospec=True) as save:
        report.write(records, docs=docs)
    figure, path = save.call_args.args
    times, memories = ([text.get_text() for text in axes.texts] for axes in figure.axes)
    assert times == ["12 ms, pallas-kernels", "11 ms, plain XLA"]
    assert memories == ["0.0 GiB", "0.9 GiB"]
    assert path == docs / "steps.png"
    assert (docs.parent / "README.md").read_text().replace(TIMES, "x").splitlines()[2:-1] == [
        "| On one Card | Speed-up | Ours | Fastest measured peer |",
        "|---|---|---|---|",
        "| Step: 8 x 8 | **0.92x** | 12.0 ms, 0.0 GiB | 11.0 ms, 0.9 GiB (plain XLA) |",
    ]


def test_every_family_has_its_place_in_the_page():
    page = (report.DOCS / "performance.md").read_text("utf-8")
    assert [family for family in cases.families() if f"<!-- table: {family} -->" not in page] == []
