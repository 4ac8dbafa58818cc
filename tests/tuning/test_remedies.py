"""Each remedy's edit of a source, given a survey that is written by hand."""

import ast
import platform
import subprocess
import sys
from textwrap import dedent

import pytest

from tracekit.experiment.tuning.project import Project
from tracekit.remedies import REMEDIES
from tracekit.remedies.loading import with_batch_size
from tracekit.remedies.source import NotApplicable
from tracekit.remedies.survey import Loader, Model, Optimizer, Site, Survey, Trainer, Variable

GPU = {"device": "cuda", "has_tf32": True, "has_bfloat16": True, "cores": 8}
TRAINING = """\
import torch
loader = DataLoader(data, 32)  # é
optimizer = Adam(net.parameters(), foreach=True)
for epoch in range(3):
    for x, y in loader:
        x, y = x.to(device), y.cuda()
        out = net(x)

        loss = f(out, y, '''a
b''')
        loss.backward()
        seen = out.to(host_device)
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "train.py"


def project_of(file, text, **fields):
    file.write_bytes(dedent(text).encode())
    return Project(Survey(**{"loop": "optimizer", "trains": True, **fields}, files=[str(file)]))


def at(file, line):
    return Site(str(file), line)


def loader(site, **fields):
    usual = {"workers": 0, "pinned": False, "batch_size": 32, "samples": 1000}
    return Loader(name="DataLoader", site=site, **usual | fields)


def model(site, name="net", **fields):
    return Model(variable=Variable(name, site), calls=[site], **fields)


def edits_of(project, *names):
    return [e for name in names for e in next(iter(REMEDIES[name].propose(project.script))).edits]


def after(project, *names):
    (text,) = project.texts(edits_of(project, *names)).values()
    ast.parse(text)
    return text


def training(file, text=TRAINING):
    adam = Optimizer(name="Adam", site=at(file, 3), options={"fused": None, "foreach": True})
    return project_of(
        file,
        text,
        stack=[at(file, 11)],
        backward=[at(file, 11)],
        models=[model(at(file, 7), convolves=True)],
        loaders=[loader(at(file, 2))],
        optimizers=[adam],
        **GPU,
    )


def test_all_of_a_gpus_remedies_at_once(file):
    names = "loader-workers pinned-memory fused-optimizer channels-last cudnn-benchmark"
    expected = """\
import torch
loader = DataLoader(data, 32, num_workers=4, persistent_workers=True, pin_memory=True)  # é
optimizer = Adam(net.parameters(), foreach=None, fused=True)
net.to(memory_format=torch.channels_last)
torch.backends.cudnn.benchmark = True
net.compile(mode="reduce-overhead")
torch.set_float32_matmul_precision("high")
for epoch in range(3):
    for x, y in loader:
        x, y = x.to(device, non_blocking=True), y.cuda(non_blocking=True)
        with torch.autocast("cuda", dtype=torch.bfloat16):
            out = net(x)

            loss = f(out, y, '''a
b''')
        loss.backward()
        seen = out.to(host_device)
"""
    assert after(training(file), *names.split(), "cuda-graphs", "tf32", "autocast") == expected


@pytest.mark.parametrize("text", [TRAINING, TRAINING.replace("\n", "\r\n"), TRAINING.rstrip()])
def test_pasting_and_patching_give_what_was_run(file, text):
    project = training(file, text)
    names = ["loader-workers", "pinned-memory", "compile", "autocast"]
    edits, lines = edits_of(project, *names), file.read_text().split("\n")
    pastes = {p for name in names for p in project.pastes(edits_of(project, name), edits)}
    for paste in sorted(pastes, key=lambda paste: -paste.line):
        end = paste.end_line if paste.action == "replace" else paste.line - 1
        lines[paste.line - 1 : end] = [paste.code]
    assert "\n".join(lines) == after(project, *names)
    subprocess.run(["git", "apply"], input=project.patch(edits).encode(), check=True)
    assert file.read_text() == after(project, *names)
    assert project.place(Site(str(file), 9), edits) == "train.py:7"


@pytest.mark.parametrize(
    "call",
    [
        "DataLoader(data)",
        "DataLoader((data if 1 else None))",
        "DataLoader(\n    data,  # é, (why)\n)",
        "DataLoader(data, 1, False, None, None, 0)",
        "DataLoader(data, num_workers=(\n    0\n), shuffle=False)",
        "DataLoader(data, num_workers=max(\n    0, 0\n))",
        "DataLoader(data, **options)",
        "DataLoader(data, **options if 1 else {})",
        "é = DataLoader(dataset=data, **{})",
    ],
)
def test_arguments_reach_the_call_however_it_is_written(file, call):
    made = []

    def data_loader(dataset, size=1, shuffle=0, sampler=0, batches=0, num_workers=0, **rest):
        made.append((dataset, num_workers, rest))

    project = project_of(file, call, loaders=[loader(at(file, 1))], **GPU)
    names = {"DataLoader": data_loader, "data": "data", "options": {"num_workers": 0}}
    exec(after(project, "loader-workers", "pinned-memory"), names)
    assert made == [("data", 4, {"persistent_workers": True, "pin_memory": True})]


@pytest.mark.parametrize("change", ["data.epoch = epoch", "loader.dataset.set_epoch(epoch)"])
def test_workers_do_not_persist_over_a_dataset_that_changes(file, change):
    text = f"loader = DataLoader(data)\nfor epoch in range(3):\n    {change}\n"
    edited = after(project_of(file, text, loaders=[loader(at(file, 1))]), "loader-workers")
    assert edited.startswith("loader = DataLoader(data, num_workers=2)\n")


def test_workers_on_a_cpu_are_also_tried_with_cores_of_their_own(file):
    fields = {"loaders": [loader(at(file, 2))], "stack": [at(file, 3)], "cores": 8, "threads": 8}
    project = project_of(file, "import torch\nxs = DataLoader(data)\nfit(xs)\n", **fields)
    *_, last = REMEDIES["loader-workers"].propose(project.script)
    (text,) = project.texts(last.edits).values()
    assert text.endswith("=4, persistent_workers=True)\ntorch.set_num_threads(4)\nfit(xs)\n")


def test_a_statement_goes_inside_the_loop_that_makes_the_model(file):
    text = """\
    from torch import nn
    def main():
    \tfor seed in seeds:
    \t\tnet = Net()
    \t\twhile True:
    \t\t\tnet(x)
    """
    project = project_of(file, text, models=[model(at(file, 6), convolves=True)])
    inserted = "\t\timport torch\n\t\tnet.to(memory_format=torch.channels_last)\n\t\twhile True:"
    assert inserted in after(project, "channels-last")


def test_inference(file):
    text = "import torch\nfor x in xs:\n    out = net(x)\n"
    fields = {"trains": False, "has_bfloat16": True}
    project = project_of(file, text, models=[model(at(file, 3), returns_tensor=True)], **fields)
    assert after(project, "inference-mode", "autocast").endswith(
        "    with torch.inference_mode():\n"
        '        with torch.autocast("cpu", dtype=torch.bfloat16):\n'
        "            out = net(x).float()\n"
    )
    text = "import torch\n@torch.no_grad()\ndef run(x):\n    return net(x)\n"
    project = project_of(file, text, models=[model(at(file, 4))], **fields)
    assert after(project, "inference-mode") == text.replace("no_grad", "inference_mode")
    text += "results = {}\nresults[0] = run(x)\n"
    project = project_of(file, text, models=[model(at(file, 4))], **fields)
    assert after(project, "inference-mode") == text.replace("no_grad", "inference_mode")


@pytest.mark.parametrize(
    "later",
    [
        "for one in kept:\n    one.clamp_(0, 1)",
        "out /= 2",
        "out[0] = 1\nout = []",
        "kept[0][0] = 1",
        "first = kept[0].view(-1)\nfirst[0] = 1",
        "def scale(t):\n    torch.mul(t, 2, out=t)\nscale(kept[0])",
        "[torch.nn.functional.relu(t, inplace=True) for t in kept]",
    ],
)
def test_code_after_an_inference_loop_still_runs(file, later):
    import torch

    def edited(call, line):
        text = f"import torch\nkept = []\nfor x in xs:\n    {call}\n    kept.append(out)\n{later}\n"
        project = project_of(file, text, models=[model(at(file, line))], trains=False)
        return after(project, "inference-mode")

    text = edited("out = net(x)", 4)
    assert "with torch.no_grad():" in text
    exec(text, {"xs": torch.ones(2, 2), "net": torch.nn.Linear(2, 2)})
    with pytest.raises(NotApplicable, match="in place"):
        edited("with torch.no_grad():\n        out = net(x)", 5)


@pytest.mark.parametrize("later", ["torch.cat(kept).numpy()", "torch.cat(kept).float().numpy()"])
def test_autocast_leaves_numpy_after_the_loop_something_that_it_takes(file, later):
    import torch

    text = f"""\
    import torch
    kept = []
    for x in xs:
        out = net(x)
        loss = out.sum()
        loss.backward()
        kept.append(out.detach())
    {later}
    """

    def edited(**traits):
        fields = {"models": [model(at(file, 4), **traits)], "backward": [at(file, 6)]}
        return after(project_of(file, text, has_bfloat16=True, **fields), "autocast")

    exec(
        edited(returns_tensor=True), names := {"xs": torch.ones(2, 2), "net": torch.nn.Linear(2, 2)}
    )
    if "float" in later:
        assert names["out"].dtype == torch.bfloat16
    else:
        with pytest.raises(NotApplicable, match="no bfloat16"):
            edited()


def test_inference_mode_is_not_for_a_script_that_trains_later(file):
    text = "import torch\nfor x in xs:\n    out = net(x)\nhead(out).sum().backward()\n"
    with pytest.raises(NotApplicable, match="calls backward"):
        after(project_of(file, text, models=[model(at(file, 3))], trains=False), "inference-mode")


@pytest.mark.parametrize(
    ("takes", "gives", "asks"),
    [
        ("**options", "**options", "num_workers=args.workers"),
        ("workers=0", "num_workers=workers", "args.workers"),
    ],
)
def test_a_helpers_other_callers_and_the_scripts_flag_keep_their_say(file, takes, gives, asks):
    from torch.utils.data import DataLoader

    text = f"""\
    import argparse
    def make(data, {takes}):
        return DataLoader(data, {gives})
    parser = argparse.ArgumentParser()
    parser.add_argument("--workers", type=int, default=0)
    args = parser.parse_args(words)
    train = make([1], {asks})
    other = make([1])
    """

    def made(words, tuned_with=()):
        loaders = [loader(at(file, 3), callers=[at(file, 7)])]
        project = project_of(file, text, loaders=loaders, arguments=list(tuned_with))
        exec(after(project, "loader-workers"), names := {"DataLoader": DataLoader, "words": words})
        return [(names[n].num_workers, names[n].persistent_workers) for n in ("train", "other")]

    assert made([]) == [(2, True), (0, False)]
    assert made(["--workers=1"]) == [(1, True), (0, False)]
    assert made(["--workers=0"]) == [(0, False), (0, False)]
    assert made(["--workers=0"], tuned_with=["--workers=0"]) == [(2, True), (0, False)]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_not_faulted_in_again(file):
    text = """\
    from resource import RUSAGE_SELF, getrusage
    for _ in range(5):
        before = getrusage(RUSAGE_SELF).ru_minflt
        blocks = [b"x" * (1 << 20) for _ in range(16)]
        del blocks
    print(getrusage(RUSAGE_SELF).ru_minflt - before)
    """
    fields = {"stack": [at(file, 4)], "has_plain_malloc": True}
    edited = after(project_of(file, text, **fields), "keep-freed-memory")
    plain, kept = (
        int(subprocess.check_output([sys.executable, "-c", code], env={}))
        for code in (dedent(text), edited)
    )
    assert kept * 4 < plain
    with pytest.raises(NotApplicable, match="set up already"):
        after(project_of(file, edited, **fields), "keep-freed-memory")


def test_checkpointing(file):
    text = """\
    from torch.utils.checkpoint import checkpoint, checkpoint_sequential
    x = checkpoint(self.block, x, mask=m, use_reentrant=False) + 1
    y = checkpoint_sequential(self.layers, 2, x, use_reentrant=False)
    """
    edited = after(project_of(file, text), "no-checkpointing")
    assert edited.endswith("x = self.block(x, mask=m) + 1\ny = self.layers(x)\n")


def test_trainers_take_their_own_arguments(file):
    trainer = Trainer(name="SFTConfig", site=at(file, 1), library="transformers", checkpoints=True)
    adamw = Optimizer(name="AdamW", options={"fused": None})
    fields = {"loaders": [loader(None)], "optimizers": [adamw], **GPU}
    held = {"models": [model(at(file, 2))], "trainer": trainer}
    project = project_of(file, "args = SFTConfig()\nfit(net)\n", **held, **fields)
    assert after(project, "compile") == "args = SFTConfig()\nnet.compile()\nfit(net)\n"  # No TF32.
    project = project_of(file, "args = SFTConfig()\n", trainer=trainer, uses_tf32=True, **fields)
    names = "loader-workers", "fused-optimizer", "compile", "no-checkpointing", "autocast"
    assert after(project, *names) == (
        "args = SFTConfig(dataloader_num_workers=4, dataloader_persistent_workers=True, "
        'optim="adamw_torch_fused", torch_compile=True, gradient_checkpointing=False, bf16=True)\n'
    )
    (paste,) = project.pastes(*[with_batch_size(project.script, 8)] * 2)
    assert paste.code == "args = SFTConfig(per_device_train_batch_size=8)"

    parsed = Trainer(name="Arguments", library="transformers", held=Variable("t.args", at(file, 1)))
    assert after(project_of(file, "t.train()\n", trainer=parsed, **fields), "autocast")

    lightning = Trainer(name="Trainer", site=at(file, 1), library="lightning")
    project = project_of(file, "L.Trainer(precision=32).fit(m)\n", trainer=lightning, **GPU)
    assert after(project, "autocast") == 'L.Trainer(precision="bf16-mixed").fit(m)\n'


def test_nothing_applies_to_a_script_that_has_it_all(file):
    project = project_of(
        file,
        'net = torch.compile(net, mode="max-autotune")\n',
        models=[model(at(file, 1), convolves=True, is_channels_last=True)],
        loaders=[loader(None, workers=16, pinned=True)],
        optimizers=[Optimizer(name="Adam", options={"fused": True, "foreach": None})],
        is_compiled=True,
        is_half_precision=True,
        uses_cudnn_benchmark=True,
        **GPU,
    )
    for remedy in REMEDIES.values():
        with pytest.raises(NotApplicable):
            list(remedy.propose(project.script))


def test_rmsprop_is_not_fused(file):
    rmsprop = Optimizer(name="RMSprop", site=at(file, 1), options={"foreach": None})
    project = project_of(file, "o = RMSprop(ps)\n", optimizers=[rmsprop])
    assert after(project, "foreach-optimizer") == "o = RMSprop(ps, foreach=True)\n"
    with pytest.raises(NotApplicable):
        after(project, "fused-optimizer")


def test_predict_knows_each_remedys_change():
    from tracekit.analysis.replay.changes import CHANGES

    assert {remedy.change for remedy in REMEDIES.values()} <= {None, *CHANGES}
