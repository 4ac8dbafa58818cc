"""`export --format scenario`: the exported call is the recorded one, and no text becomes code."""

import json
import runpy

import pytest
import torch
from click.testing import CliRunner
from torch.nn import functional

from tests.build import Builder, by_name, summary_of
from tracekit.cli import main
from tracekit.errors import TracekitError

KEYS = ("Input Dims", "Input Strides", "Input type", "Concrete Inputs")
OPERATORS = """
conv2d convolution_backward addmm mm bmm cat scaled_dot_product_attention gelu to embedding
index_select add sum _foreach_add_ zeros masked_fill layer_norm cross_entropy_loss mul_
upsample_nearest2d max_pool2d gather native_batch_norm embedding_dense_backward
"""


def work():
    x = torch.randn(2, 4, 8, 8).to(memory_format=torch.channels_last)
    weight = torch.randn(6, 4, 3, 3, requires_grad=True)
    q, table = torch.randn(2, 2, 8, 4), torch.randn(5, 4, requires_grad=True)
    index, m = torch.tensor([0, 4, 2]), torch.randn(5, 8, dtype=torch.bfloat16)[:, ::2]
    functional.conv2d(x, weight, stride=2, padding=1).sum().backward()
    functional.embedding(index, table).sum().backward()
    torch.addmm(m[0], m, m.T[:, :4], beta=0.5), m @ m.T, torch.bmm(q[0], q[0].mT)
    functional.scaled_dot_product_attention(q, q, q, is_causal=True), torch.cat([q, q], 1)
    functional.gelu(q), q.to(torch.float16), q + 2.5, q.sum([1], dtype=torch.float64)
    torch._foreach_add_([q, x], [q, x], alpha=0.1), torch.zeros(3, dtype=torch.int8)
    q.masked_fill(q > 0, float("-inf")), functional.layer_norm(q, [4]), q.mul_(0.9)
    functional.cross_entropy(torch.randn(3, 5), index), functional.interpolate(x, scale_factor=2.0)
    functional.max_pool2d(x, 2), m.gather(0, index[:, None]), torch.nn.BatchNorm2d(4)(x)


def traced(function, file):
    with torch.profiler.profile(record_shapes=True) as profiler:
        function()
    profiler.export_chrome_trace(str(file))
    return file


def calls(file, name):
    events = json.loads(file.read_text())["traceEvents"]
    return [[event["args"][key] for key in KEYS] for event in events if event["name"] == name]


def export(*args, code=0):
    words = ["export", *map(str, args), "--format", "scenario"]
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def steps(script):
    names = runpy.run_path(str(script))
    return [next(names["replay"](torch.device("cpu"), call)) for call in names["CALLS"]]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return traced(work, tmp_path_factory.mktemp("recorded") / "trace.json")


@pytest.mark.parametrize("operator", OPERATORS.split())
def test_the_profiler_sees_the_same_call_again(recorded, tmp_path, operator):
    export(recorded, "--operator", operator, "-o", tmp_path / "replay.py")
    for step in steps(tmp_path / "replay.py"):
        again = calls(traced(step, tmp_path / "again.json"), f"aten::{operator}")
        assert again[0] in calls(recorded, f"aten::{operator}")


def test_it_is_ready_for_record(recorded, tmp_path, warm_cli):
    export(recorded, "--operator", "aten::conv2d", "-o", tmp_path / "replay.py")
    warm_cli("record", "replay.py", "--samples", "3", "--warmups", "1", cwd=tmp_path)
    trace = summary_of(tmp_path / "traces", by_shape=True)
    shapes = by_name(trace["operators_by_shape"])["aten::conv2d"]["input_shapes"]
    assert shapes.startswith("[[2, 4, 8, 8], [6, 4, 3, 3]")
    calling = (
        (tmp_path / "replay.py").read_text().split("\n").index("        overload(*args, **kwargs)")
    )
    assert f"replay.py:{calling + 1}" in by_name(trace["critical_path"]["by_line"])


def built(tmp_path, name, types=("float",), values=("",), dims=([2],)):
    trace = Builder()
    trace.op(name, 0, 10, args={"Input Dims": dims, "Input type": types, "Concrete Inputs": values})
    return trace.write(tmp_path / "trace.json")


def test_text_from_a_trace_never_becomes_code(tmp_path):
    script, code = tmp_path / "replay.py", "open('made', 'w')"
    for name in (f"aten::abs;{code}", "aten::abs\n", "MmBackward0"):
        refused = export(built(tmp_path, name), "--operator", name, "-o", script, code=2)
        assert "is no operator of torch.ops" in refused.stderr
    file = built(tmp_path, "aten::add", ["float", code, "Scalar"], ["", code, code], [[2], [], []])
    export(file, "--operator", "aten::add", "-o", script)
    assert "made'" not in script.read_text()
    for name in ("load_library::__call__", "mine::absent"):
        export(built(tmp_path, name), "--operator", name, "-o", script)
        with pytest.raises(TracekitError, match="has no operator"):
            steps(script)


def test_what_is_missing_is_named(tmp_path):
    script = tmp_path / "replay.py"
    file = built(tmp_path, "aten::softmax", ["float", "Scalar", ""], [], [[2], [], []])
    assert "Did you mean aten::softmax?" in export(file, "--operator", "sofmax", code=2).stderr
    assert "lacks some arguments" in export(file, "--operator", "softmax", "-o", script).stderr
    with pytest.raises(TracekitError, match=r"lacks `dim` \(argument 2\)"):
        steps(script)
    file = built(tmp_path, "aten::mm", [], [], [])
    assert "record_shapes=True" in export(file, "--operator", "mm", code=1).stderr


def test_only_an_unchanged_export_is_replaced(recorded, tmp_path):
    script = tmp_path / "replay.py"
    export(recorded, "--operator", "mm", "-o", script)
    export(recorded, "--operator", "bmm", "-o", script)
    script.write_text(edited := script.read_text().replace("float32", "bfloat16"))
    assert "--replace" in export(recorded, "--operator", "mm", "-o", script, code=2).stderr
    assert script.read_text() == edited
    export(recorded, "--operator", "mm", "-o", script, "--replace")
