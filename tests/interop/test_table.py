import functools
import inspect

import pytest
import torch

import pallas_kernels
from interop import __main__ as command
from interop import reference
from interop.parity.table import lora, nvfp4, rows, run

load_columns = functools.cache(run.load_columns)
WITHOUT_PEER = {
    "swiglu_linear": {"transformers", "Liger"},
    "rope_tables": {"Liger"},
    "dot_product_attention": {"Liger"},
}
WITHOUT_PEER |= dict.fromkeys((*nvfp4.OPS, *lora.OPS), frozenset({"transformers", "Liger"}))
# Each op's plainest and fullest rows also run in float16 and on a GPU. `python -m interop` runs them all everywhere.
KEY_LABELS = ("default", "options together", "num_shards=4")
CASES = [
    pytest.param(
        row,
        dtype,
        id=f"{row.op}-{row.label}-{dtype}",
        marks=() if dtype == torch.bfloat16 and row.label in KEY_LABELS else pytest.mark.cpu,
    )
    for row in rows.ROWS
    for dtype in (torch.float32, torch.bfloat16, torch.float16)
    if row.applies_to(dtype) and (dtype != torch.float16 or row.label in KEY_LABELS)
]


@pytest.mark.parametrize(("row", "dtype"), CASES)
def test_row(row, dtype, device):
    columns, _ = load_columns(torch.device(device))
    outcome = run.run_row(row, dtype, torch.device(device), columns)
    assert not outcome.faults
    assert run.REFERENCE in outcome.errors
    if row.label == "default":
        assert outcome.errors.keys() == columns.keys() - WITHOUT_PEER.get(row.op, set())


def test_every_op_and_option_has_a_row_and_a_reference():
    # These need a mesh, or only forward to an op whose rows cover them.
    elsewhere = {"implementation", "vocab_axis", "data_axis", "options", "fn", "params"}
    forwarding = {"add_rms_norm", "apply_rotary_pos_emb", "tiled_gated_mlp", "causal_lm_loss"}
    ops = [name for name in pallas_kernels.__all__ if name in reference.__all__ and name.islower()]
    assert set(ops) == {row.op for row in rows.ROWS}
    for op in set(ops) - forwarding:
        covered = {
            name for row in rows.ROWS if row.op == op for name in (*row.options, *row.tensors(torch.float32, "cpu"))
        }
        assert set(inspect.signature(getattr(pallas_kernels, op)).parameters) - elsewhere <= covered, op


@pytest.mark.cpu
def test_the_command_prints_the_table(capsys):
    assert command.main(["*glu", "--dtype", "float32", "--no-peers"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[:4] for line in lines if line.startswith("swiglu")] == [
        ["swiglu", "default", "float32", "xla"]
    ]
    assert lines[-1] == "3 of 3 comparisons agree."


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("broken", "message"),
    [(lambda gate, up, **_: gate * up, "output: the relative error is"), (None, "our op raised TypeError")],
)
def test_the_command_fails_on_a_miss(broken, message, capsys, monkeypatch):
    monkeypatch.setattr(pallas_kernels, "swiglu", lambda **arguments: broken(**arguments))
    assert command.main(["swiglu", "--dtype", "bfloat16", "--no-peers"]) == 1
    out = capsys.readouterr().out
    assert "MISS" in out
    assert f"swiglu (default) in bfloat16, reference: {message}" in out


@pytest.mark.cpu
@pytest.mark.parametrize("arguments", [["swigloo"], ["--device", "cuda"], ["--implementation", "mosaic"]])
def test_the_command_refuses_what_it_cannot_run(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)
    assert arguments[-1] in capsys.readouterr().err
