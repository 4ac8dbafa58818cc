import re

from tests.conftest import ROOT
from tests.record import stored

EXAMPLES = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs" / "recording.md").read_text("utf-8"), re.S
)


def test_the_example_scenario(warm_cli, tmp_path):
    script = stored.write(tmp_path, "mlp.py", EXAMPLES[1])
    warm_cli("record", script, "--set", "optimizer=Adam", "--size", "small", cwd=tmp_path)
    assert stored.per_step(stored.only_run(tmp_path) / "mlp-optimizer=Adam", "phase: ") == [1] * 3


def test_the_example_loop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(EXAMPLES[0], {})
    assert stored.per_step(stored.only_run(tmp_path) / "my-loop", "Optimizer.step") == [1] * 3
