"""Every view of both forms in a browser, against the figures that the CLI prints."""

import json

import pytest

from tests.viewer.conftest import GPU_TRACES
from tests.viewer.site import MARKUP

MARKED = "marked & odd.json"
RESNET = GPU_TRACES[0]
TIMES = ("self host", "total host", "self device", "total device")


@pytest.fixture
def case(summary):
    return next(path for path, trace in summary["traces"].items() if trace["scenario"])


def test_runs(viewer, summary):
    frame = viewer.open(view="runs")
    cases = [trace for trace in summary["traces"].values() if trace["scenario"]]
    rows = viewer.table("case")
    assert [row["case"] for row in rows] == ["width=32", "width=64"]
    for row, trace in zip(rows, cases, strict=True):
        assert row["mean ± std"] == trace["timing"]["step_us"]["mean"]
        assert row["step"] == trace["timing"]["step_us"]["median"]
        assert row["bwd/fwd"] == trace["backward_forward"]["wall"]
        assert row["peak"] == trace["memory"]["cpu"]["peak_allocated_bytes"]
    assert [row["speed-up"] for row in rows] == [
        "baseline",
        summary["scenarios"][0]["cases"][1]["speedup"],
    ]
    phases = {series["name"]: series["x"] for series in viewer.plotted()[1]}
    assert phases["backward"] == [
        trace["timing"]["phase_us"]["backward"]["mean"] for trace in cases
    ]
    assert "settings.json: is not a profiler trace" in frame.inner_text("main")
    frame.get_by_role("link", name="width=64").click()
    viewer.settled()
    assert viewer.tile("Unprofiled step") == cases[1]["timing"]["step_us"]["median"]


def check_views(viewer, path, trace):
    frame = viewer.open(view="overview", trace=path)
    assert frame.inner_text(".lead") == trace["critical_path"]["sentence"]
    split = frame.locator(".causes data").evaluate_all("(all) => all.map((one) => +one.value)")
    assert split == sorted(filter(None, trace["critical_path"]["by_cause_us"].values()))[::-1]
    assert viewer.tile("Recorded") == trace["recorded_us"]
    assert frame.locator(".finding .badge").all_inner_texts() == [
        f["id"] for f in trace["findings"]
    ]
    for row in viewer.table("phase"):
        assert row.get("kernels") == trace["phases"][row["phase"]]["device_us"]
    if trace["steps"]:
        assert viewer.table("step")[0]["host"] == trace["per_step"][0]["host_us"]
        whole = [step for step in trace["per_step"] if not step["stub"]]
        assert frame.locator(".stacks").last.locator("div").count() == len(whole)

    viewer.open(view="operators", trace=path)
    for row, operator in zip(viewer.table("operator"), trace["operators"][:50], strict=True):
        assert (row["operator"], row["calls"]) == (operator["name"], operator["calls"])
        assert [row.get(t) for t in TIMES] == [operator[f"{t.replace(' ', '_')}_us"] for t in TIMES]

    viewer.open(view="kernels", trace=path)
    if trace["kernels"]:
        shown = [(row["kernel"], row["time"]) for row in viewer.table("kernel")]
        assert shown == [(k["short_name"], k["total_us"]) for k in trace["kernels"][:50]]
    else:
        assert "ProfilerActivity.CUDA records it" in frame.inner_text("main")

    viewer.open(view="modules", trace=path)
    if trace["modules"]:
        row, root = viewer.table("module")[0], trace["folded_modules"][0]
        clock = "device" if trace["kernels"] else "host"
        assert row["forward"] == root[f"forward_{clock}_us"]
        assert row.get("backward", 0) == root[f"backward_{clock}_us"]
        assert frame.locator(".chart .slice").count() >= 2
    else:
        assert "not recorded" in frame.inner_text("main")

    viewer.open(view="memory", trace=path)
    for peak in trace["peaks"][:1]:
        assert viewer.tile("Peak allocation") == peak["bytes"]
        curve = {series["name"]: series["y"] for series in viewer.plotted()[0]}
        assert {"forward", "backward"} < curve.keys()
        assert peak["bytes"] / max(curve["allocated"]) in (1, 2**10, 2**20, 2**30)

    viewer.open(view="timeline", trace=path)
    coloured = """() => {
      const canvas = document.querySelector("canvas");
      const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
      return new Uint32Array(data.buffer).filter((p) => (p & 255) + 15 < (p >> 16 & 255)).length;
    }"""
    assert 500 < frame.evaluate(coloured) < 400_000


def test_a_recorded_case(viewer, summary, case):
    check_views(viewer, case, summary["traces"][case])


@pytest.mark.parametrize("name", GPU_TRACES)
def test_a_real_gpu_trace(viewer, summary, shared, name):
    check_views(viewer, name, summary["traces"][name])


def test_markup_in_names_stays_text(viewer, summary):
    for view in ("overview", "operators", "kernels", "modules", "memory", "tune"):
        frame = viewer.open(view=view, trace=MARKED)
        assert frame.locator("main img, main b, main tspan[style*=bold]").count() == 0
        assert "<img src=x" in frame.locator("main").text_content(), view
    viewer.open(view="timeline", trace=MARKED, search=MARKUP)
    frame.get_by_label("Next match").click()
    assert MARKUP in viewer.settled().inner_text(".details")
    assert frame.title() != "1"


def test_operators_sort_search_group_and_lead_to_kernels(viewer, summary, shared):
    trace = summary["traces"][RESNET]
    frame = viewer.open(view="operators", trace=RESNET)
    frame.get_by_role("button", name="calls").click()
    assert viewer.table("calls")[0]["calls"] == max(row["calls"] for row in trace["operators"])
    frame.get_by_role("searchbox").fill("ATEN::conv2d")
    viewer.settled().get_by_role("button", name="By input shape").click()
    viewer.settled()
    wanted = [row for row in trace["operators_by_shape"] if row["name"] == "aten::conv2d"]
    shown = {row["input shapes"]: row["total device"] for row in viewer.table("calls")}
    assert shown == {r["input_shapes"].replace(" ", ""): r["total_device_us"] for r in wanted}

    frame.locator("tr[aria-expanded]").first.click()
    viewer.settled()
    total, kernels = viewer.table("operator")[0]["total device"], viewer.table("kernel")
    assert sum(row["time"] for row in kernels) == pytest.approx(total)
    frame.locator("tr.below table a").first.click()
    assert viewer.settled().inner_text("tr.below code") == kernels[0]["kernel"]


def test_the_memory_curve_zooms(viewer):
    frame = viewer.open(view="memory", trace=MARKED)
    box = frame.locator(".chart").first.bounding_box()
    mouse, middle = viewer.page.mouse, box["y"] + box["height"] / 2
    mouse.move(box["x"] + 300, middle)
    mouse.down()
    mouse.move(box["x"] + 500, middle, steps=3)
    mouse.up()
    frame.wait_for_function("document.querySelector('.chart').layout.xaxis.autorange === false")
    low, high = viewer.settled().evaluate("document.querySelector('.chart').layout.xaxis.range")
    assert 0.2 < low < high < 1
    times = next(series["x"] for series in viewer.plotted()[0] if series["name"] == "allocated")
    assert (times[0], times[-1]) == pytest.approx((low, high) if viewer.live else (0, 2), abs=1e-3)


def test_ranks_and_the_job_stays_chosen(viewer, summary):
    frame = viewer.open(view="ranks")
    text = frame.inner_text("main")
    assert "Straggler unknown" in text and "Missing ranks: 3." in text
    assert "The job of job/0.json to job/2.json" in text and "not one of" not in text
    frame.get_by_label("Job").select_option("whole job/0.json")
    for view in ("Timeline", "Ranks"):
        viewer.settled().get_by_role("link", name=view, exact=True).click()
    assert "Rank 1 is the straggler" in viewer.settled().inner_text("main")
    job = next(job for job in summary["jobs"] if job["straggler"] == 1)
    waits = [rank["wait_us"] for rank in job["per_rank"]]
    assert [row["waiting"] for row in viewer.table("rank")] == waits
    assert viewer.table("collective")[0]["transfer"] == job["collective_totals"][0]["transfer_us"]
    advice = viewer.open(view="overview", trace="whole job/0.json").inner_text("main")
    printed = summary["traces"]["whole job/0.json"]
    assert "for later ones" in advice and printed["critical_path"]["sentence"] in advice
    assert printed["findings"][0]["message"] in advice and "rule out a straggler" not in advice
    text = viewer.open(view="ranks", trace="streams.json").inner_text("main")
    assert "streams.json, is not one of this job's ranks" in text


def test_the_theme_is_followed(viewer):
    frame = viewer.open(view="overview", trace=MARKED)
    for scheme in ("dark", "light"):
        viewer.page.emulate_media(color_scheme=scheme)
        if viewer.live:  # as its own menu does
            viewer.page.evaluate(
                "(on) => document.body.classList.toggle('dark-mode', on)", scheme == "dark"
            )
        frame.wait_for_selector(f"html[data-theme={scheme}]")
        viewer.settled()


def test_a_redraw_does_not_undo_a_change_of_address(viewer):
    frame = viewer.open(view="operators", trace=MARKED)
    frame.evaluate("""() => {
      window.top.location.hash = window.top.location.hash.replace("operators", "kernels");
      document.querySelector("th button").click();
    }""")
    frame.get_by_text("Device time by class").wait_for()
    assert viewer.state["view"] == "kernels"


@pytest.fixture(scope="module")
def cases(logdir, cli):
    runs = sorted((logdir / "tiny").iterdir())
    return json.loads(cli("compare", *runs, "--format", "json").stdout)["cases"]


def test_compare(viewer, open_viewer, logdir, cli, cases, tmp_path):
    runs = sorted((logdir / "tiny").iterdir())
    if viewer.live:
        viewer.open(view="compare")
    else:
        assert "--all-runs" in viewer.open(view="compare").inner_text("main")
        cli("compare", *runs, "--output", tmp_path / "compared.html")
        viewer = open_viewer((tmp_path / "compared.html").as_uri())
        viewer.open()
    shown = [
        (row["case"], row["verdict"], row["after ÷ before"]) for row in viewer.table("verdict")
    ]
    assert shown == [(case["label"], case["verdict"], case["ratio"]) for case in cases]
    assert [case["ratio"] for case in cases] == pytest.approx([2, 2])
    assert not any(row["module"].isdigit() for row in viewer.table("module"))
    assert str(logdir) not in viewer.frame.inner_text("body")
