import runpy

import pytest
import torch

from tests.conftest import ROOT
from tests.record import stored

SCRIPT = ROOT / "scenarios" / "lokr.py"


@pytest.mark.parametrize(("size", "rank"), [(512, 16), (1024, 32)])
def test_the_forward_variants_agree_and_merging_is_undone(size, rank):
    layer = runpy.run_path(SCRIPT)["LoKrLinear"](size, rank, factor=4, alpha=16).double()
    x, before = torch.randn(4, size, dtype=torch.double), layer.base.weight.clone()
    delta = 16 / rank * torch.kron(layer.w1_a @ layer.w1_b, layer.w2_a @ layer.w2_b)
    expected = x @ (before + delta).T + layer.base.bias
    torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(layer(x, factored=True), expected)
    torch.testing.assert_close(layer.cached_delta(), delta)
    layer.merge()
    torch.testing.assert_close(layer(x), expected)
    layer.unmerge()
    assert torch.equal(layer.base.weight, before)


def test_every_variant_is_recorded(warm_cli, tmp_path):
    warm_cli("record", SCRIPT, "--set", "size=512", "--samples", 2, "--out", tmp_path)
    run = stored.only_run(tmp_path)
    products = {name: stored.per_step(run / name, "aten::kron") for name in stored.outcomes(run)}
    assert {name.replace("-size=512-rank=16", ""): sum(n) for name, n in products.items()} == {
        "kronecker": 3,
        "weight-variant=cold": 3,
        "weight-variant=cached": 0,
        "forward-variant=applied": 3,
        "forward-variant=merged": 0,
        "forward-variant=factored": 0,
        "train-variant=applied": 3,
        "train-variant=factored": 0,
    }
    assert stored.phase_medians(run / "train-size=512-rank=16-variant=applied")["backward"] > 0
