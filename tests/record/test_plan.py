"""From declarations and options to cases, and telling the kinds of script apart."""

from types import SimpleNamespace

import pytest
import torch

from tests.record.stored import write
from tracekit import scenario
from tracekit.errors import FileError, TracekitError, UsageError
from tracekit.record.options import Options
from tracekit.record.plan import plan
from tracekit.record.runner import check_choices
from tracekit.record.source import declares_scenarios, preloadable_imports


def declare(*rows, **values):
    @scenario(*rows, **values)
    def work(device, **params):
        yield print

    return {"work": work}


def params(namespace, *settings, size="full"):
    options = Options(settings=tuple(tuple(s.split("=")) for s in settings), size=size)
    planned, calls = plan(namespace, options)
    check_choices([SimpleNamespace(plan=planned)], options)
    return [tuple(call.arguments.values()) for call in calls.values()]


GRID = declare(variant=["full", "lora"], batch=12, small={"batch": 1}, baseline={"variant": "full"})
ROWS = declare({"size": 512, "rank": 16}, {"size": 1024, "rank": 32})


def test_lists_are_axes_and_small_replaces_values():
    assert params(GRID) == [("full", 12), ("lora", 12)]
    assert params(GRID, size="small") == [("full", 1), ("lora", 1)]
    first = plan(GRID, Options(size="small"))[0].cases[0]
    assert (first.name, first.axes) == ("work-variant=full", ["variant"])
    assert first.params == {"variant": "full", "batch": 1}


@pytest.mark.parametrize(
    ("namespace", "settings", "expected"),
    [
        (GRID, ["variant=lora", "batch=3"], [("lora", 3)]),
        (GRID, ["variant=lora", "batch=2,4"], [("lora", 2), ("lora", 4)]),
        (GRID, ["variant=lora", "variant=full"], [("lora", 1), ("full", 1)]),
        (GRID | {"other": declare(variant=["cold"])["work"]}, ["variant=cold"], [("cold",)]),
        (ROWS, ["size=1024"], [(1024, 32)]),
        (ROWS, ["rank=8"], [(512, 8), (1024, 8)]),
        (declare(on=[True, False], lr=0.1), ["on=false", "lr=1"], [(False, 1.0)]),
        (declare(name="a"), ["name=1,2"], [("1,2",)]),
        (declare(shape=(1, 2)), ["shape=3,4"], [((3, 4),)]),
        (declare(dtype=[torch.half, torch.float]), ["dtype=float16"], [(torch.half,)]),
        (declare(dtype=torch.float), ["dtype=bfloat16"], [(torch.bfloat16,)]),
    ],
)
def test_set_overrides_constants_and_narrows_axes(namespace, settings, expected):
    assert repr(params(namespace, *settings, size="small")) == repr(expected)


@pytest.mark.parametrize("setting", ["variant=lroa", "batch=many", "batch=1.5", "batch="])
def test_a_value_that_does_not_fit_is_refused(setting):
    with pytest.raises(UsageError, match="does not fit"):
        params(GRID, setting)


def test_identities_are_stable_and_folders_distinct_and_safe():
    values = ["a/b", "a b", "A_B", "../..", "é" * 300, torch.nn.ReLU, object()]
    cases = plan(declare(x=values), Options())[0].cases
    assert [case.params["x"] for case in cases[-2:]] == ["ReLU", "<object object>"]
    assert len({case.name.casefold() for case in cases}) == len(values)
    assert all("/" not in case.name and len(case.name.encode()) < 200 for case in cases)


@pytest.mark.parametrize(
    ("namespace", "message"),
    [
        (declare(**{name: list(range(10)) for name in "abcdefghijkl"}), "the limit is 10,000"),
        (declare(x=[1], baseline={"x": 2}), "baseline x=2"),
        (declare(x=1, small={"y": 1}), "`small` names y"),
        (declare(x=[]), "axis x is empty"),
        ({"f": scenario(lambda: None)}, "no `yield`"),
        ({"f": scenario(x=1)(lambda y: (yield))}, "arguments differ"),
    ],
)
def test_faulty_declarations_are_explained(namespace, message):
    with pytest.raises(TracekitError, match=message):
        params(namespace)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("\ufefffrom tracekit import scenario\r\n", True),
        ("from tracekit import scenario as case", True),
        ("import tracekit as tk\n@tk.scenario\ndef f(): yield", True),
        ("from tracekit import *\n@scenario\ndef f(): yield", True),
        ("from tracekit import phase", False),
        ("'from tracekit import scenario'\nfrom bdd import scenario", False),
    ],
)
def test_kinds_of_script_are_told_apart_unrun(tmp_path, source, expected):
    assert declares_scenarios(write(tmp_path, "s.py", f"{source}\n1 / 0")) is expected


def test_a_syntax_error_names_the_file_and_line(tmp_path):
    with pytest.raises(FileError, match=r"s\.py.*line 2"):
        declares_scenarios(write(tmp_path, "s.py", "pass\ndef"))


def test_only_opening_imports_of_installed_packages_are_shared(tmp_path):
    write(tmp_path, "local.py", "")
    script = write(tmp_path, "s.py", "'doc'\nimport numpy as np\nimport local\nimport pandas")
    assert preloadable_imports(script) == ["import numpy as np"]
    script = write(tmp_path, "s.py", "import os\nos.environ['OMP_NUM_THREADS'] = '1'\nimport torch")
    assert preloadable_imports(script) is None
