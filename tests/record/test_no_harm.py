"""A recorded script computes, prints and saves what it would have, in the memory it would have."""

import ast
import importlib.util
import json
import os
import re
import subprocess
import sys

import pytest
import torch

from tests.conftest import ROOT
from tests.record import stored
from tracekit.errors import TracekitError
from tracekit.record import devices

# Each loop is recorded in a block of its own, so that one pair of processes serves them all.
LOOPS = """
    import contextlib, hashlib, io, os, random, sys, threading
    import numpy as np, torch, tracekit
    from torch import nn

    def mlp():
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4))

    def train(model, forward, backward=torch.Tensor.backward):
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(20):
            optimizer.zero_grad()
            backward(forward(torch.randn(4, 8) + random.random()).sigmoid().prod(-1).log().mean())
            optimizer.step()
        return model

    def plain():
        return train(model := mlp(), model)

    def compiled():
        return train(model := mlp(), torch.compile(model, backend="aot_eager"))

    def threaded():
        thread = threading.Thread(target=train, args=(model := mlp(), model))
        thread.start(), thread.join()
        return model

    def autocast():
        layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval()
        with torch.no_grad(), torch.autocast("cpu"):
            return [layer(torch.randn(2, 5, 16)) for _ in range(20)]

    def saved_whole():
        model, saved = nn.LSTM(4, 4), []
        for _ in range(20):
            model(torch.ones(1, 4))
            saved.append(serialized(model))
        return saved

    def gpt():
        from transformers import GPT2Config, GPT2LMHeadModel
        sizes = dict(n_layer=1, n_head=1, n_embd=8, vocab_size=16, n_positions=32)
        return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=None))

    def generate():
        return gpt().eval().generate(torch.ones(2, 4).long(), max_new_tokens=20, do_sample=True)

    def trainer():
        from transformers import Trainer, TrainingArguments
        data = [{"input_ids": x, "labels": x} for x in torch.randint(16, (40, 4))]
        options = TrainingArguments(
            "out", max_steps=10, per_device_train_batch_size=1, gradient_accumulation_steps=2,
            report_to=[], use_cpu=True, disable_tqdm=True, save_strategy="no",
        )
        run = Trainer(gpt(), options, train_dataset=data, eval_dataset=data * 4)
        run.evaluate(), run.train()
        return run.model.state_dict()

    def accelerate():
        from accelerate import Accelerator
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        model = mlp()
        loader = torch.utils.data.DataLoader(torch.randn(80, 8), 4, shuffle=True)
        model, optimizer, loader = accelerator.prepare(
            model, torch.optim.SGD(model.parameters()), loader
        )
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).sum())
                optimizer.step(), optimizer.zero_grad()
        return model.state_dict()

    def lightning():
        import lightning as L

        class Learner(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = mlp()
            def training_step(self, batch):
                return self.net(batch).sum()
            validation_step = training_step
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        loader, model = torch.utils.data.DataLoader(torch.randn(40, 8), 4, shuffle=True), Learner()
        options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        L.Trainer(max_epochs=2, accelerator="cpu", **options).fit(model, loader, loader)
        return model.state_dict()

    def serialized(value):
        torch.save(value, file := io.BytesIO())
        return file.getvalue()

    for name in sys.argv[2:]:
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        with tracekit.recording(name) if sys.argv[1] == "record" else contextlib.nullcontext():
            result = globals()[name]()
        states = [torch.get_rng_state(), random.random(), np.random.rand(), sorted(os.environ)]
        print("result", name, hashlib.sha256(serialized([result, states])).hexdigest())
"""
MODEL_CALLS_A_STEP = {
    "plain": ("optimizer", "Sequential", 1),
    "compiled": ("optimizer", "Sequential", 1),
    "threaded": ("optimizer", "Sequential", 1),
    "autocast": ("model", "TransformerEncoderLayer", 1),
    "saved_whole": ("model", "LSTM", 1),
    "generate": ("model", "GPT2LMHeadModel", 1),
    "trainer": ("optimizer", "GPT2LMHeadModel", 2),
    "accelerate": ("optimizer", "Sequential", 2),
    "lightning": ("optimizer", "Sequential", 1),
}
NEEDS = {"generate": "transformers", "trainer": "accelerate"}
NEEDS |= {"accelerate": "accelerate", "lightning": "lightning"}


def python(*arguments, cwd, run=subprocess.run):
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=variables,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def loops(tmp_path_factory, warm_run):
    folder = tmp_path_factory.mktemp("loops")
    script = stored.write(folder, "loops.py", LOOPS)
    names = [n for n in MODEL_CALLS_A_STEP if importlib.util.find_spec(NEEDS.get(n, "torch"))]
    outputs = [
        python(script, how, *names, cwd=folder, run=warm_run).stdout for how in ("record", "plain")
    ]
    return folder, [dict(re.findall(r"result (\w+) (\w+)", text)) for text in outputs]


@pytest.mark.parametrize("name", MODEL_CALLS_A_STEP)
def test_results_equal_a_plain_runs_and_the_steps_are_true(loops, name):
    folder, (recorded, plain) = loops
    if name not in plain:
        pytest.skip(f"needs {NEEDS[name]}")
    assert recorded[name] == plain[name]
    if name == "threaded" and torch.__version__ < "2.7":
        pytest.skip("this torch cannot take the profiler over from a thread that is blocked")
    kind, model, calls = MODEL_CALLS_A_STEP[name]
    case = stored.only_run(folder / "traces" / name) / name
    assert stored.case(case)["loop"]["kind"] == kind
    assert stored.per_step(case, f"module: {model}") == [calls] * 3


LIGHT = """
    import json, os, sys
    import psutil, torch

    os.environ["TORCHINDUCTOR_MAX_AUTOTUNE"] = "1"
    seen = {"compiler": "torch._dynamo" in sys.modules}

    def prepare(count):
        for _ in range(count):
            (torch.ones(4) - 1).div(3).clamp(-1, 1)

    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 20
        def __getitem__(self, index):
            prepare(1500)
            return torch.ones(4), psutil.Process().memory_info().rss

    prepare(20_000)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters())
    model(torch.ones(4))
    prepare(20_000)
    worker = []
    for step in range(5):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    if not (child := os.fork()):
        sys.exit(3)
    seen["child"] = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    batches = iter(torch.utils.data.DataLoader(Samples(), num_workers=1))
    for batch, memory in batches:
        model(batch).sum().backward()
        optimizer.step()
        worker.append(int(memory))
    import torch._inductor.config
    seen["setting"] = torch._inductor.config.max_autotune
    # Not ru_maxrss, which starts at the size of the process that started this one.
    peak = 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    print(json.dumps([seen, peak, worker[-1] - worker[1]]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_long_set_up_and_forks_cost_no_memory(cli, tmp_path):
    script = stored.write(tmp_path, "light.py", LIGHT)
    recorded = cli("record", script, "--device", "cpu", cwd=tmp_path)
    seen, peak, worker_growth = json.loads(recorded.stdout)
    plain_seen, plain_peak, _ = json.loads(python(script, cwd=tmp_path).stdout)
    assert seen == plain_seen == {"compiler": False, "child": 3, "setting": True}
    assert peak - plain_peak < 66 * stored.MIB  # The recorder and profiler take up to 61.
    assert worker_growth < 2 * stored.MIB
    assert stored.per_step(stored.only_run(tmp_path) / "light", "Optimizer.step") == [1] * 3
    assert ".cpp:" not in recorded.stderr


@pytest.mark.parametrize(
    "change",
    ["del torch._C._current_graph_task_id", "del torch.autograd.profiler.profile.__enter__"],
)
def test_with_a_changed_torch_the_script_runs_to_its_end(cli, tmp_path, change):
    (tmp_path / "site").mkdir()
    hook = f"""
        from tracekit.record.watch.stand_ins import AfterImport
        def change():
            import torch
            {change}
        AfterImport("torch", change)
    """
    stored.write(tmp_path / "site", "sitecustomize.py", hook)
    source = """
        import torch
        model = torch.nn.Linear(4, 4)
        for _ in range(20):
            model(torch.ones(4)).sum().backward()
        print("the end")
    """
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), str(ROOT)])}
    result = cli(
        "record", stored.write(tmp_path, "s.py", source), code=1, cwd=tmp_path, env=variables
    )
    assert result.stdout == "the end\n"
    assert len(result.stderr.splitlines()) == 1
    assert change.rpartition(".")[2] in result.stderr


def test_only_one_module_names_what_is_private_to_torch():
    found = []
    for path in (ROOT / "tracekit").rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        if path.name == "internals.py" or not re.search(r"(?m)^\s*(import|from) torch\b", text):
            continue
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom):
                name = re.sub(
                    r"\b(self|cls|os|live|recording|LiveRecording)\._", "", ast.unparse(node)
                )
                if re.search(r"(\.|import |, )_[A-Za-z]", name):
                    found.append(f"{path.name}: {name}")
    assert found == []


def test_every_accelerator_in_use_is_waited_for_and_others_are_refused(monkeypatch):
    class On:
        def __init__(self, device):
            self.device = torch.device(device)

    waited = []
    monkeypatch.setattr(torch.accelerator, "synchronize", waited.append)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("xpu"))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    laps = devices.Laps(devices.accelerators_in_use(map(On, ["xpu:1", "cpu", "xpu:0"])), False)
    laps.mark()
    assert list(map(str, waited)) == ["xpu:0", "xpu:1"]
    with pytest.raises(TracekitError, match="on xla:0"):
        devices.accelerators_in_use([On("xla:0")])
