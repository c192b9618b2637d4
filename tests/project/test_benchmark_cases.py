import jax
import pytest

from benchmarks import cases
from benchmarks.case import OURS, Jax
from benchmarks.measure import measure
from benchmarks.prepare import prepare
from tests.support.sweeps import sweep

pytestmark = pytest.mark.cpu


WITH_OWN_CODE = [f"model/llama-{name}" for name in ("1b-microbatches", "8b-lora-fp8", "70b-lora-nvfp4")]


@pytest.mark.parametrize("pattern", sweep([*cases.families(), *WITH_OWN_CODE], default=["loss", "rows"]))
def test_the_first_case_runs_at_its_small_size(pattern):
    key, case = next(iter(cases.select([pattern], small=True).items()))
    ((_, record),) = measure(prepare({key: case}, peers=False), window_seconds=0)
    entries = {"floor": record["floor"] or {"status": "ok"}, **record["contenders"]}
    assert OURS in entries
    assert {label: entry for label, entry in entries.items() if entry["status"] != "ok"} == {}


@pytest.mark.parametrize("family", cases.families())
@pytest.mark.exhaustive
def test_every_case_traces_at_its_full_size(family):
    for case in cases.select([family]).values():
        shapes, ours = jax.eval_shape(case.inputs, jax.random.key(0)), case.contenders[OURS]
        named = {"floor": case.floor, **case.contenders}
        assert isinstance(named[case.reference] if isinstance(case.reference, str) else case.reference, Jax)
        if isinstance(ours, Jax):
            arguments = jax.eval_shape(ours.arrange, *shapes) if ours.arrange else shapes
            assert jax.tree.leaves(jax.eval_shape(ours.fn, *arguments))
