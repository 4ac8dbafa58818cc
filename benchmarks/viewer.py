"""Time the viewer in headless Chromium, beside `summarize` on the same path.

    python benchmarks/viewer.py PATH...
    python benchmarks/viewer.py --make FOLDER    # write the awkward inputs

Pages are opened in the plugin's own frame, without TensorBoard's shell around it, as soon as
`tracekit view` prints its address. A look lasts until the figures are up; other times include
the charts.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from playwright.sync_api import sync_playwright

TRACEKIT = [sys.executable, "-m", "tracekit"]
VIEWS = ("Operators", "Kernels", "Modules", "Memory", "Timeline")
ZOOM = """async () => {
  const canvas = document.querySelector("canvas"), frames = [];
  for (let i = 0, last = performance.now(); i < 120; i++) {
    canvas.dispatchEvent(new WheelEvent("wheel", { deltaY: -30, clientX: 600, clientY: 300 }));
    await new Promise(requestAnimationFrame);
    frames.push(-last + (last = performance.now()));
  }
  return frames.sort((a, b) => a - b);
}"""


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def command(*arguments):
    return timed(lambda: subprocess.run([*TRACEKIT, *arguments], capture_output=True, check=True))


def measure(browser, path):
    figures = {"summarize": min(command("summarize", path) for _ in range(2))}
    page = browser.new_page(viewport={"width": 1400, "height": 900})
    page.set_default_timeout(600_000)
    arguments = [*TRACEKIT, "view", path, "--port", "0"]
    server = psutil.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)

    def until(action, selector):
        action()
        page.wait_for_function(
            "(wanted) => document.querySelector(wanted)", arg=selector, polling=10
        )

    def drawn(action):
        return timed(lambda: until(action, "body[aria-busy=false] main > *"))

    try:
        address = (
            server.stdout.readline().partition("#")[0] + "data/plugin_entry.html?name=tracekit"
        )
        for look, load in (("first", lambda: page.goto(address)), ("second", page.reload)):
            shown = timed(lambda load=load: until(load, "main .card"))
            figures |= {f"{look} look": shown, f"{look} charts": shown + drawn(lambda: None)}
        for view in VIEWS:
            link = page.get_by_role("link", name=view, exact=True)
            figures[view.lower()] = drawn(lambda link=link: link.dispatch_event("click"))
        frames = page.evaluate(ZOOM)
        figures |= {"median frame": frames[60] / 1000, "95% frame": frames[114] / 1000}
        figures["finer detail"] = drawn(lambda: None)
        memory = server.memory_info().rss
    finally:
        page.close()
        server.terminate()
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.html")
        figures["html"] = command("summarize", path, "--output", report)
        sizes = f"report {report.stat().st_size / 1e6:.1f} MB, server {memory / 1e6:.0f} MB"
    print(f"{path}: {', '.join(f'{name} {s:.3f} s' for name, s in figures.items())}, {sizes}")


def make(folder):
    def span(name, start, duration):
        return {
            "ph": "X",
            "cat": "cpu_op",
            "name": name,
            "pid": 1,
            "tid": 1,
            "ts": start,
            "dur": duration,
        }

    def allocation(i):
        held = 4096 * (1 + i // 2 % 1000)
        args = {"Addr": 4096, "Bytes": -held if i % 2 else held, "Device Type": 1, "Device Id": 0}
        args["Total Allocated"] = 0 if i % 2 else held
        return {"ph": "i", "name": "[memory]", "pid": 1, "tid": 1, "ts": i, "args": args}

    def write(name, events):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"traceEvents": list(events)}))

    write("names.json", (span(f"op{i}", i * 10, 8) for i in range(1_000_000)))
    write("deep.json", (span(f"op{i % 50}", i, 200_000 - 2 * i) for i in range(100_000)))
    write("memory.json", [span("aten::mm", 0, 1_000_000), *map(allocation, range(1_000_000))])
    for number in range(1000):
        write(f"small/{number}.json", (span(f"op{i % 20}", i * 10, 8) for i in range(200)))


if __name__ == "__main__":
    if sys.argv[1] == "--make":
        make(Path(sys.argv[2]))
    else:
        with sync_playwright() as playwright:
            chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            for given in sys.argv[1:]:
                measure(chromium, given)
