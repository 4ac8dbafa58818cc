"""Real workloads with a fault planted, and their mended twins."""

import time

import pytest
import torch
from torch.utils.data import DataLoader

from tests.build import MIB, by_name

pytestmark = pytest.mark.cuda


def square(side, dtype=torch.bfloat16):
    return torch.randn(side, side, device="cuda", dtype=dtype)


def data_loading(planted):
    class Samples:
        def __len__(self):
            return 99

        def __getitem__(self, index):
            time.sleep(0.02 * planted)
            return index

    batches, x = iter(DataLoader(Samples())), square(8192)
    return lambda: (next(batches), x @ x @ x)


def launch_bound(planted):
    x = square(32 if planted else 8192)
    return lambda: [x.add_(1) for _ in range(100)]


def host_sync(planted):
    x = square(2048)
    keep = torch.Tensor.item if planted else torch.Tensor.detach
    return lambda: [keep((x @ x @ x @ x).sum()) for _ in range(20)]


def pageable_copy(planted):
    batch = torch.ones(16 * MIB, pin_memory=not planted)
    return lambda: batch.to("cuda", non_blocking=True).sum()


def no_tensor_cores(planted):
    x = square(4096, torch.float32 if planted else torch.float16)
    return lambda: [x @ x for _ in range(10)]


def optimizer_heavy(planted):
    parameters = [square(16, torch.float32).requires_grad_() for _ in range(100)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    return torch.optim.Adam(parameters, **{"foreach": False} if planted else {"fused": True}).step


def fragmentation(planted):
    sizes = iter(range(256, 9999, 64))
    return lambda: torch.ones(
        (next(sizes) if planted else 256) * MIB, dtype=torch.uint8, device="cuda"
    )


FAULTS = [
    data_loading,
    launch_bound,
    host_sync,
    pageable_copy,
    no_tensor_cores,
    optimizer_heavy,
    fragmentation,
]


@pytest.mark.parametrize("planted", [True, False])
@pytest.mark.parametrize("fault", FAULTS)
def test_findings(traced, fault, planted):
    torch.cuda.empty_cache()
    step = fault(planted)
    _, trace = traced(lambda: (step(), torch.cuda.synchronize()), profile_memory=True)
    assert trace["warnings"] == []
    found = by_name(trace["findings"], "id")
    assert (fault.__name__.replace("_", "-") in found) == planted, (found, trace["device"])


def test_running_out_of_memory(traced):
    def step():
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1 << 40, dtype=torch.uint8, device="cuda")

    _, trace = traced(step, steps=1, profile_memory=True)
    (failure,) = trace["memory"]["cuda:0"]["out_of_memory"]
    assert (failure["requested_bytes"], failure["operator"]) == (1 << 40, "aten::empty")


def test_a_large_product_comes_near_the_peak_but_not_past_it(traced):
    x = square(8192)
    _, trace = traced(lambda: (x @ x, torch.cuda.synchronize()), record_shapes=True)
    (product,) = trace["efficiency"]
    if product["bound"] is None:
        pytest.skip("this GPU is not in the table")
    assert product["bound"] == "compute"
    assert 0.4 < product["share_of_peak"] < 1
    assert trace["kernels"][0]["tensor_cores"]
