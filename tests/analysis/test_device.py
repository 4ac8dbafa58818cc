import pytest

from tests.build import Builder, by_name, summary_of, training
from tracekit.analysis.demangle import demangle
from tracekit.analysis.hardware import Peaks
from tracekit.analysis.kernel_names import classify, short_name, short_names, uses_tensor_cores
from tracekit.report.sections.view import View
from tracekit.report.text import render
from tracekit.summary import summarize


def test_the_span_is_split_into_compute_exposed_times_and_idle(summarized):
    trace = Builder()
    trace.step(0, 0, 1000)
    trace.kernel("gemm", 0, 100, 200)
    trace.kernel("ncclKernel_AllReduce", 10, 250, 200, stream=9)
    trace.copy("Memcpy HtoD (Pinned -> Device)", 20, 400, 100, size=10**6)
    trace.kernel("gemm", 30, 520, 80)
    summary = summarized(trace)
    for window in (summary["device"], summary["per_step"][0]):
        parts = ("span", "compute", "exposed_communication", "exposed_copy", "idle")
        assert [window[f"{part}_us"] for part in parts] == [500, 280, 150, 50, 20]
        assert window["communication_overlap"] == 0.25
    assert by_name(summary["kernels"], "class")["copy"]["bytes_per_s"] == 1e10
    assert summary["device"]["queue_depth"]["max"] == 3
    assert summary["device"]["launch_delay_us"] == {"median": 305, "max": 485}


def test_steps_share_out_the_span(summarized):
    summary = summarized(training())
    assert [step["span_us"] for step in summary["per_step"]] == [840, 1000]
    assert summary["device"]["span_us"] == 1840


def test_idle_time_by_cause(summarized):
    trace = Builder()
    trace.kernel("a", 0, 100, 100)
    trace.kernel("queued behind it", 10, 203, 97)
    trace.kernel("on another stream", 20, 350, 50, stream=9)
    trace.op("aten::slow_on_the_host", 380, 200)
    trace.kernel("launched late", 590, 600, 100)
    trace.call("cudaStreamSynchronize", 610, 95)
    trace.kernel("after a wait", 730, 740, 10)
    trace.work(None, "launched before the recording", 900, 10)
    device = summarized(trace)["device"]
    assert device["idle_by_cause_us"] == {
        "kernel_gaps": 3,
        "stream_wait": 50,
        "host": 200,
        "synchronisation": 40,
        "unknown": 150,
    }
    first = device["host_while_idle"][0]
    assert first == {
        "name": "aten::slow_on_the_host",
        "phase": "forward",
        "idle_us": 180,
        "line": None,
    }


def test_each_of_several_devices_has_its_own_breakdown(summarized):
    trace = Builder()
    trace.kernel("a", 0, 100, 100)
    trace.kernel("b", 10, 150, 150)["pid"] = 1
    device = summarized(trace)["device"]
    assert (device["count"], device["busy_us"], device["total_us"]) == (2, 125, 250)
    assert {name: row["idle_us"] for name, row in device["by_device"].items()} == {
        "0": 100,
        "1": 50,
    }


def test_one_gpus_work_hides_nothing_on_another(summarized, tmp_path):
    trace = Builder()
    for gpu, (compute, collective) in enumerate([(100, 1100), (1100, 100)]):
        trace.kernel("gemm", 20 * gpu, compute, 1000)["pid"] = gpu
        trace.kernel("ncclKernel_AllReduce", 20 * gpu + 10, collective, 1000, stream=9)["pid"] = gpu
    device = summarized(trace)["device"]
    assert (device["communication_overlap"], device["exposed_communication_us"]) == (0, 1000)
    summary = summarize([trace.write(tmp_path / "two.json")])
    assert "2 GPUs" in render(summary, View(frozenset({"device"})))


def test_gpus_that_take_turns_do_not_wait_for_the_host(summarized):
    trace = Builder()
    for gpu in range(4):
        trace.kernel("gemm", 10 * gpu, 100 + 5000 * gpu, 5000)["pid"] = gpu
    trace.call("cudaDeviceSynchronize", 50, 20_050)
    device = summarized(trace)["device"]
    assert device["idle_us"] == device["idle_by_cause_us"]["other_gpus"] == 0.75 * 20_000


def test_work_that_was_queued_is_not_the_hosts_fault(summarized):
    trace = Builder()
    trace.kernel("first", 0, 10, 10, stream=9)
    trace.kernel("behind unrecorded work", 95, 9000, 100)
    trace.kernel("launched meanwhile", 4000, 4010, 10, stream=9)
    trace.work(trace.call("cudaMemcpy", 9190, 5010), "Memcpy HtoD", 14_190, 10, cat="gpu_memcpy")
    causes = summarized(trace)["device"]["idle_by_cause_us"]
    assert (causes["host"], causes["synchronisation"]) == (80 + 100, 0)


def test_steps_own_their_idle_time_but_not_what_precedes_them(summarized):
    trace = Builder()
    trace.work(None, "launched before the recording", 0, 200)
    for number, t in enumerate([0, 1000, 9000]):
        trace.step(number, t, 1000)
        trace.kernel("gemm", t + 890, t + 900, 100)
    trace.kernel("evaluation", 3000, 3010, 500)
    summary = summarized(trace)
    assert [(step["compute_us"], step["idle_us"]) for step in summary["per_step"]] == [
        (100, 700),
        (100, 900),
        (100, 900),
    ]
    outside = summary["device"]["outside_steps"]
    assert (outside["compute_us"], outside["idle_us"]) == (700, 6500)


def test_totals_hold_all_that_was_launched(summarized):
    trace = training(1)
    trace.annotation("gradients", 340, 420)
    trace.annotation("replay", 910, 50)
    graph = trace.call("cudaGraphLaunch", 920, 20)
    trace.work(graph, "a", 950, 30)
    trace.work(graph, "b", 980, 40)
    summary = summarized(trace)
    totals = {row["name"]: row["total_device_us"] for row in summary["operators"]}
    names = "gradients", "replay", "cudaGraphLaunch", "ProfilerStep*"
    assert [totals[name] for name in names] == [250, 70, 70, 470]
    assert summary["device"]["unattributed_us"] == 70


def test_a_span_inside_itself_never_totals_more_than_the_trace(summarized):
    trace = Builder()
    trace.op("aten::linear", 0, 100)
    trace.op("aten::to", 1, 2)
    trace.op("aten::linear", 5, 90)
    trace.kernel("gemm", 10, 20, 70)
    row = by_name(summarized(trace)["operators"])["aten::linear"]
    assert (row["calls"], row["total_host_us"], row["total_device_us"]) == (2, 100, 70)


@pytest.mark.parametrize("launch", ["cudaGraphLaunch", "cudaLaunchKernel"])
def test_the_default_report_has_kernels_when_operators_explain_little(tmp_path, launch):
    trace = Builder()
    trace.op("CompiledFunction", 0, 20)
    trace.work(trace.call(launch, 5), "a_rare_kernel", 30, 1000)
    text = render(summarize([trace.write(tmp_path / "trace.json")]))
    assert ("\na_rare_kernel  " in text) == (launch == "cudaGraphLaunch")


def test_long_names_that_differ_in_the_middle_look_different(tmp_path):
    trace = Builder()
    for index, middle in enumerate(["MT64x64_A", "MT64x64_B", "MT32x32_A"]):
        trace.work(None, f"Cijk{'_head' * 9}_{middle}{'_tail' * 9}", 10 * index, 5)
    lines = render(summarize([trace.write(tmp_path / "trace.json")])).splitlines()
    assert len({line for line in lines if line.startswith("Cijk")}) == 3


def test_the_shared_inputs(shared):
    def read(name):
        return summary_of(shared / "inputs" / "traces" / f"{name}.json")

    gpus = read("four_gpus_in_turn")["device"]["by_device"].values()
    assert [gpu["idle_us"] / gpu["span_us"] for gpu in gpus] == [0.75] * 4
    assert read("two_gpus")["device"]["communication_overlap"] == 0
    assert read("expert_exchange")["device"]["exposed_communication_us"] == 12_000
    assert by_name(read("bare_launches")["operators"])["experts"]["total_device_us"] == 9000
    assert read("queued_behind")["device"]["idle_by_cause_us"]["host"] < 100
    assert [step["idle_us"] for step in read("first_step_idle")["per_step"]] == [8800, 9000]


def test_occupancy_is_weighted_by_time(summarized):
    trace = Builder()
    trace.kernel("k", 0, 100, 30, args={"est. achieved occupancy %": 100})
    trace.kernel("k", 10, 200, 10, args={"est. achieved occupancy %": 20})
    trace.kernel("untold", 20, 300, 10)
    assert [row["occupancy"] for row in summarized(trace)["kernels"]] == [0.8, None]


def test_a_mark_covers_backward_on_autograds_thread(summarized):
    trace = training(1)
    trace.annotation("phase: gradients", 340, 420)
    phases = summarized(trace)["phases"]
    assert (phases["gradients"]["host_us"], phases["gradients"]["device_us"]) == (420, 250)
    assert (phases["backward"]["host_us"], phases["backward"]["device_us"]) == (0, 0)


NATIVE = "void at::native::"
KERNELS = [
    (
        f"{NATIVE}vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>, A>(int)",
        ("elementwise: CUDAFunctor_add", "element-wise", False),
    ),
    (
        f"{NATIVE}reduce_kernel<512, 1, at::native::ReduceOp<float, at::native::MeanOps<float>>>()",
        ("reduce: MeanOps", "reduction", False),
    ),
    (
        "void cutlass::Kernel2<cutlass_80_tensorop_s1688gemm_64x64_32x6_tn_align4>(P)",
        ("cutlass_80_tensorop_s1688gemm_64x64_32x6_tn_align4", "matrix product", True),
    ),
    ("void flash::flash_fwd_kernel<T<128>>(P)", ("flash_fwd_kernel", "attention", True)),
    ("ampere_sgemm_128x64_nn", (None, "matrix product", False)),
    ("sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_tilesize32x32x8_ffma", (None, "matrix product", False)),
    ("sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32", (None, "convolution", True)),
    ("Cijk_Ailk_Bljk_BBS_MT256x256x64_MI16x16x1", (None, "matrix product", True)),
    ("triton_poi_fused_convolution_relu_0", (None, "element-wise", False)),
    (
        "ncclDevKernel_AllReduce_Sum_f32(ncclDevComm*)",
        ("ncclDevKernel_AllReduce_Sum_f32", "collective", False),
    ),
    (
        "void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<2>>>(P)",
        ("FlashAttnFwdSm90", "attention", True),
    ),
    (
        "_ZN7cutlass13device_kernelIN5flash20enable_sm90_or_laterINS1_16FlashAttnBwdSm90ILi2EEEEEEvT_",
        ("FlashAttnBwdSm90", "attention", True),
    ),
    (
        "void cutlass::device_kernel<vllm::enable_sm90_or_later<cutlass::gemm::kernel::"
        "GemmUniversal<cutlass::gemm::MainloopSm90TmaGmmaWarpSpecialized<4>>>>(P)",
        ("GemmUniversal", "matrix product", True),
    ),
    (
        "void deep_ep::internode_ll::dispatch<true>(P)",
        ("internode_ll::dispatch", "collective", False),
    ),
    ("void deep_ep::layout::get_dispatch_layout<256>(P)", ("get_dispatch_layout", "other", None)),
    (
        "void mori::moe::EpCombineIntraNodeKernel<T>(P)",
        ("EpCombineIntraNodeKernel", "collective", False),
    ),
    (
        "void flash::flash_fwd_splitkv_combine_kernel<T>(P)",
        ("flash_fwd_splitkv_combine_kernel", "attention", True),
    ),
    ("my_kernel", (None, "other", None)),
]


@pytest.mark.parametrize(
    ("mangled", "plain"),
    [
        ("_Z5saxpyifPfS_", "saxpy"),
        ("_ZN2at6native4fillIfLi4ELb1EEEvPT_", "at::native::fill<float, 4, true>"),
        ("_ZN2ck12_GLOBAL__N_14gemmIDF16bEEvv", "ck::gemm<bfloat16>"),
    ],
)
def test_demangling(mangled, plain):
    assert demangle(mangled) == plain


def test_short_names_say_what_tells_kernels_apart():
    names = [f"void gemm<{arguments}>(P)" for arguments in ("64, float", "64, half", "128, half")]
    assert short_names(names) == ["gemm [float]", "gemm [half, 64]", "gemm [half, 128]"]


@pytest.mark.parametrize(("name", "expected"), KERNELS)
def test_kernel_names(name, expected):
    found = short_name(name), classify(name).label, uses_tensor_cores(name)
    assert found == (expected[0] or name, *expected[1:])


def test_efficiency_against_the_devices_peaks(summarized):
    trace = Builder(deviceProperties=[{"id": 0, "name": "NVIDIA A100-SXM4-40GB"}])
    square = {"Input Dims": [[4096, 4096]] * 2, "Input type": ["c10::BFloat16"] * 2}
    trace.op("aten::mm", 0, 20, args=square)
    trace.kernel("gemm", 5, 100, 1000)
    trace.op("aten::add", 30, 20, args=square)
    trace.kernel("add", 35, 1100, 100)
    trace.op("aten::convolution", 60, 20, args=square)
    summary = summarized(trace)
    product, addition = summary["efficiency"]
    assert (product["flops"], product["bound"]) == (2 * 4096**3, "compute")
    assert product["share_of_peak"] == pytest.approx(2 * 4096**3 / 1e-3 / 312e12)
    assert (addition["bytes"], addition["bound"]) == (3 * 2 * 4096**2, "memory")
    assert addition["share_of_peak"] == pytest.approx(6 * 4096**2 / 1e-4 / 1555e9)
    assert summary["efficiency_uncounted"] == {"aten::convolution": 1}
    overridden = summarized(trace, peaks=Peaks(tflops=624))["efficiency"][0]
    assert overridden["share_of_peak"] == pytest.approx(product["share_of_peak"] / 2)
    trace.metadata.clear()
    assert summarized(trace)["efficiency"][0]["share_of_peak"] is None
