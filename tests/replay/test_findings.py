"""The findings that come from a replay: each fault planted in a simulated run, and then mended."""

import pytest

from tests.build import MAIN, MIB, NODE, Builder, by_name, summary_of
from tests.lines.test_built import with_lines
from tests.replay.simulator import run

GEMM = "sm80_xmma_gemm_bf16bf16_bf16f32_f32_tn_n"


def layout_transposes(m, planted):
    for _ in range(5):
        with m.span("aten::cudnn_convolution"):
            if planted:
                m.launch("void cudnn::engines_precompiled::nchwToNhwcKernel<float>()", 200)
            m.launch("sm80_xmma_fprop_implicit_gemm_tf32f32", 600)


def misaligned_products(m, planted):
    kernel = f"cutlass_80_tensorop_bf16_s16816gemm_bf16_128x128_tn_align{2 if planted else 8}"
    for _ in range(5):
        m.operator("aten::mm", 20, f"void cutlass::Kernel2<{kernel}>()", 800 if planted else 400)


def slow_attention(m, planted):
    if not planted:
        m.operator("aten::_scaled_dot_product_flash_attention", 20, "flash_fwd_kernel", 2000)
        return
    m.operator("aten::bmm", 20, GEMM, 1000)
    m.operator("aten::div", 20, "elementwise_kernel", 700)
    m.operator("aten::_softmax", 20, "softmax_warp_forward", 900)
    m.operator("aten::bmm", 20, GEMM, 1000)


def unfused_kernels(m, planted):
    for _ in range(20):
        m.operator("aten::mm", 5, GEMM, 300)
        for name in ("mul", "add", "tanh", "add", "mul", "div") if planted else ():
            m.operator(f"aten::{name}", 5, f"elementwise_kernel<{name}>", 60)
        if not planted:
            m.operator("triton_poi_fused_0", 5, "triton_poi_fused_0", 120)


FAULTS = [layout_transposes, misaligned_products, slow_attention, unfused_kernels]


def findings(trace, folder):
    return summary_of(trace.write(folder / "trace.json"))["findings"]


@pytest.mark.parametrize("fault", FAULTS)
def test_the_saving_is_what_the_mended_run_gains(tmp_path, fault):
    def machine(planted):
        return run(lambda m: (fault(m, planted), m.synchronize()), steps=6)

    planted, mended = machine(True), machine(False)
    (finding,) = findings(planted.trace, tmp_path)
    assert finding["id"] == fault.__name__.replace("_", "-")
    assert finding["saving_us"] == pytest.approx(planted.end - mended.end, rel=0.1)
    assert findings(mended.trace, tmp_path) == []


def test_a_collective_that_a_slow_host_hides_is_no_finding(tmp_path):
    def program(m):
        m.operator("aten::mm", 20, GEMM, 1000)
        m.all_reduce(3000)
        m.operator("aten::sort", 6000)
        m.synchronize()

    trace = summary_of(run(program).trace.write(tmp_path / "trace.json"))
    assert trace["device"]["exposed_communication_us"] > 0.3 * trace["recorded_us"]
    assert trace["findings"] == [] and trace["critical_path"]["bound_by"] == "compute"


@pytest.mark.parametrize("kept, found", [(1, True), (400, False)])
def test_checkpointing_is_needless_if_it_saves_little(tmp_path, kept, found):
    trace = Builder()
    trace.hold(1000 * MIB)
    for step in range(3):
        t = step * 4000
        trace.step(step, t, 4000)
        trace.op("aten::linear", t, 1000, sequence=2 * step)
        trace.op(f"{NODE}AddmmBackward0", t + 1000, 3000, MAIN, 2 * step, {"Fwd thread id": 1})
        trace.op("aten::linear", t + 1000, 1000, sequence=2 * step + 1)
        trace.free(t + 3500, trace.allocate(t + 1500, kept * MIB, reserved=0))
    expected = [("needless-checkpointing", 1000)] if found else []
    assert [(f["id"], f["step_saving_us"]) for f in findings(trace, tmp_path)] == expected


@pytest.mark.parametrize("in_turn", [True, False])
def test_gpus_that_take_turns(tmp_path, in_turn):
    trace = Builder()
    for gpu in range(2):
        trace.op("aten::mm", 30 * gpu, 20)
        trace.kernel(GEMM, 30 * gpu + 5, 50 + 5000 * gpu * in_turn, 5000)["pid"] = gpu
    expected = [("gpus-take-turns", 5000)] if in_turn else []
    assert [(f["id"], f["saving_us"]) for f in findings(trace, tmp_path)] == expected


@pytest.mark.parametrize("first, saving", [(50_000, 45_000), (8000, None)])
def test_a_cold_first_step(tmp_path, first, saving):
    trace, t = Builder(), 0
    for step, length in enumerate([first, 5000, 5000]):
        trace.step(step, t, length)
        trace.op("aten::conv2d", t, length)
        t += length
    found = by_name(findings(trace, tmp_path), "id").get("cold-start", {})
    assert found.get("saving_us") == saving


@pytest.mark.parametrize("operator, found", [(5, True), (35, False)])
def test_python_between_operators(tmp_path, operator, found):
    trace = Builder()
    trace.step(0, 0, 10_000)
    for start in range(0, 10_000, 50):
        trace.op("aten::add", start, operator)
    expected = [("python-overhead", 9000)] if found else []
    assert [(f["id"], f["saving_us"]) for f in findings(trace, tmp_path)] == expected


def test_python_overhead_names_the_lines_that_make_the_calls(tmp_path):
    trace = Builder()
    trace.step(0, 0, 10_000)
    for start in [*range(0, 3000, 25), *range(3000, 10_000, 400)]:
        trace.op("aten::add", start + 5, 5)
    (found,) = findings(with_lines(trace, [(0, 1), (1600, 2), (3000, 3)]), tmp_path)
    assert found["line"] == "train.py:1"
    assert "87% come from train.py:1 (main) and train.py:2 (main)." in found["message"]


@pytest.mark.parametrize("stall, found", [(20_000, True), (0, False)])
def test_a_host_that_stalls_inside_an_operator_is_not_launching(tmp_path, stall, found):
    def program(m, stall=stall):
        for _ in range(8):
            m.operator("aten::mm", 20, GEMM, 1000)
        m.synchronize()
        m.operator("aten::linalg_eigh", 20 + stall, "syevd", 100)

    summary = summary_of(run(program).trace.write(tmp_path / "trace.json"))
    assert [finding["id"] for finding in summary["findings"]] == ["host-stalls"] * found
    if found:
        gain = run(program).end - run(lambda m: program(m, 0)).end
        assert summary["findings"][0]["saving_us"] == pytest.approx(gain, rel=0.02)
        assert "above all in aten::linalg_eigh" in summary["findings"][0]["message"]
        assert "host time that the trace does not explain" in summary["critical_path"]["sentence"]


def test_a_pause_that_begins_with_a_wait_for_gloo_counts_from_its_end(tmp_path):
    trace = Builder()
    for step in range(3):
        t = step * 50_000
        trace.step(step, t, 50_000)
        trace.op("c10d::allreduce_", t, 50)
        trace.annotation("gloo:all_reduce", t + 100, 9900, 200)
    (finding,) = findings(trace, tmp_path)
    assert (finding["id"], finding["step_saving_us"]) == ("outside-operators", 40_000)


def test_checks_that_could_not_run_are_named(tmp_path):
    trace = Builder()
    trace.op("aten::mm", 0, 100)
    trace.call("cudaLaunchKernel", 10)
    lacking = by_name(summary_of(trace.write(tmp_path / "trace.json"))["unchecked"], "lacks")
    assert "launch-bound" in lacking["kernels"]["ids"]
    assert lacking["memory events"]["ids"] == ["memory-growth"]
    assert lacking["steps"]["ids"] == ["outside-operators"]


def test_a_real_convolutional_network_is_told_of_its_transposes(shared):
    found = by_name(summary_of(shared / "traces" / "nccl_data.json.gz")["findings"], "id")
    assert list(found) == ["launch-bound", "layout-transposes"]
    assert "15.1 ms of the kernels' 116 ms" in found["layout-transposes"]["message"]
    assert "channels_last" in found["layout-transposes"]["remedy"]
