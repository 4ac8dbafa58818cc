import msgspec
import pytest

from tracekit.compare.tuned import Difference, Gain, Tried, Tuning
from tracekit.remedies.edits import Paste
from tracekit.report import tuning as report

CODE = "\tnet.compile()  # ``` <b> \x1b[2J " + "long " * 20


def kept(name, ratio, losses, **fields):
    edits = [Paste("train.py", 7, 7, "insert", CODE)]
    differences = [Difference("losses", losses, 1)]
    return Tried(
        id=name, outcome="kept", ratio=ratio, edits=edits, differences=differences, **fields
    )


def gain(ratio, before_us):
    times = {"before_us": before_us, "after_us": before_us * ratio}
    return {"ratio": ratio, "interval": (ratio / 1.1, ratio * 1.1), "confirmed": True, **times}


TUNING = Tuning(
    script="train.py",
    **gain(0.25, 400_000),
    lower_precision=Gain(**gain(0.625, 100_000)),
    remedies=[
        kept("compile", 0.25, 0, compile_us=30e6, pays_off_after_steps=100),
        kept("autocast", 0.625, 0.004, lowers_precision=True),
        Tried(id="threads", outcome="no gain"),
        Tried(id="channels-last", outcome="failed", reason="model.py:18, RuntimeError"),
    ],
)


def test_lower_precision_stays_out_of_the_headline():
    text = report.as_text(TUNING, width=200)
    assert text.startswith("4.0× faster (3.6 to 4.4), same losses: 400 ms → 100 ms a step\n")
    assert "compiles for 30.0 s, and pays off after 100 steps" in text
    further = "With lower precision, a further 1.60× (1.45 to 1.76), losses within 0.4%"
    assert text.index(further) < text.index("autocast")
    assert text.endswith("No gain: threads.\nFailed: channels-last (model.py:18, RuntimeError).")


def test_code_is_whole_and_inert():
    shown = CODE.replace("\x1b", "\\x1b")
    assert f"\n{shown}\n" in report.as_text(TUNING)
    assert f"````python\n{shown}\n````" in report.as_markdown(TUNING)
    assert "<b>" not in report.as_html(TUNING)


@pytest.mark.parametrize("named", ["found/tuned.json", "found"])
def test_a_result_alone_makes_a_page(cli, tmp_path, named):
    (tmp_path / "found").mkdir()
    (tmp_path / "found/tuned.json").write_bytes(msgspec.json.encode(TUNING))
    told = cli("summarize", named, "-o", "report.html", cwd=tmp_path)
    assert "tuned.json" not in told.stderr
    plain = (tmp_path / "report.html").read_text().partition("</noscript>")[0]
    plain = plain.partition("<noscript>")[2]
    assert "4.0× faster" in plain and "net.compile()" in plain
    assert "<b>" not in plain and "Error:" not in plain and "Skipped" not in plain
