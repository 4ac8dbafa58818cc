"""Every tracekit command in the README and the manual really runs, on small stand-ins."""

import ast
import gzip
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from importlib.util import find_spec
from itertools import groupby, pairwise

import pytest

from tests import warm
from tests.conftest import ROOT
from tests.ranks.jobs import write_job
from tests.snapshots.dumps import fragmented
from tests.viewer.site import eventually, fetch_json, serving

FIXTURES = ROOT / "tests" / "fixtures"
RUN = FIXTURES / "format-1-with-history"
SCRIPT = """
import pathlib, time, torch

model = torch.nn.Linear(64, 64)
optimizer = torch.optim.SGD(model.parameters())
for batch in torch.utils.data.DataLoader(torch.ones(400, 64), batch_size=8):
    model(batch).sum().backward()
    optimizer.step()
while pathlib.Path("go-on").exists():
    model(batch).sum().backward()
    optimizer.step()
    time.sleep(0.01)
"""
SCENARIO = """
import torch, tracekit

@tracekit.scenario(**dict.fromkeys({names}))
def work(**values):
    yield lambda: torch.ones(2)
"""
# Placeholders, and values that would take too long or too much memory.
REPLACED = {
    "SCRIPT": "train.py",
    "BEFORE": "baseline/",
    "AFTER": "traces/model/",
    "PATH": "traces/",
    "FOLDER": "traces/",
    "N": "0",
    "RUN/train-step-233": f"RUN/{next(RUN.glob('train-step-*'), RUN).name}",
    "5000": "20",
    "24GiB": "100KiB",
}
# For each command: what it works on where a sentence gives only options, and what keeps it short.
COMMANDS = {
    "record": ("train.py", "--device cpu --samples 2"),
    "trace": ("traces/", ""),
    "summarize": ("traces/", ""),
    "predict": ("traces/", ""),
    "tune": ("train.py", "--device cpu --only channels-last"),
    "compare": ("baseline/ traces/model/", ""),
    "view": ("traces/", "--port 0"),
    "export": ("trace.json", ""),
}
SHORT_COMPARISON = "--device cpu --processes 1 --samples 2 --tolerance 10000"
LAUNCHERS = {
    "torchrun": "torch.distributed.run --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 "
    "--local-addr=127.0.0.1",
    "accelerate launch": "accelerate.commands.launch --cpu",
}
SHOWN_TO_BE_REFUSED = {"tracekit summarize -o *.json": "is a trace"}


def commands_in(page):
    """The commands of its blocks and its sentences, without the shell's words around them."""
    lines = []
    for language, block in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page):
        if language in ("sh", "yaml"):
            lines += re.sub(r"\\\n|\n(?= +--)", " ", block).splitlines()
        else:
            lines += re.findall(r"(?m)^\$ .*", block)
    prose = re.sub(r"(?ms)^```.*?^```", "", page)
    lines += re.findall(r"(?m)^ {4}.*", prose.replace("\\\n", " "))
    lines += [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose)]
    for line in lines:
        if re.search(r"(^\s*|[$|&;:] | -m )(tracekit|tensorboard) [a-z-]", line):
            lexer = shlex.shlex(line.strip().removeprefix("$ "), posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            for _, group in groupby(lexer, lambda word: word in ("|", "&", "&&", ";", ">", "run:")):
                words = [REPLACED.get(word.strip("[]"), word) for word in group]
                if "tracekit" in words or words[0] == "tensorboard":
                    yield tuple(word.lstrip("[") if word[:2] == "[-" else word for word in words)


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
DOCUMENTED = dict.fromkeys(c for page in PAGES for c in commands_in(page.read_text("utf-8")))


def make_stand_in(word, folder):
    """Makes what the word names, if it looks like an input."""
    revision, _, name = word.rpartition(":")
    path = folder / name
    if path.exists():
        return
    if fnmatch(name, "scenarios/*.py"):
        write(path, SCENARIO.format(names=parameters_of(ROOT / name)))
    elif name.endswith(".py"):
        write(path, SCRIPT)
    elif name == "package.train":
        write(folder / "package" / "train.py", SCRIPT)
    elif name.endswith(".pickle"):
        fragmented().write(path)
    elif name.endswith((".json", ".json.gz")):
        of_the_cpu = name.startswith("trace.")
        data = (
            RUN / "train/trace.json.gz" if of_the_cpu else FIXTURES / "eager.json.gz"
        ).read_bytes()
        path.write_bytes(data if name.endswith(".gz") else gzip.decompress(data))
    elif name.rstrip("/") == "job":
        write_job(path, 18, steps=(4, 5, 6))
    elif (top := name.partition("/")[0]) in ("traces", "baseline", "RUN"):
        shutil.copytree(RUN, folder / top if top == "RUN" else path, dirs_exist_ok=True)
    if revision:
        commit = "-c user.name=a -c user.email=a@b.example commit --allow-empty -m a"
        for words in ("init -b main", "add .", commit, commit):
            subprocess.run(["git", *words.split()], cwd=folder, check=True, capture_output=True)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def parameters_of(script):
    """Those of the real scenario, so that `--set` must name one of them."""
    calls = [
        node for node in ast.walk(ast.parse(script.read_bytes())) if isinstance(node, ast.Call)
    ]
    declarations = [call for call in calls if ast.unparse(call.func) == "scenario"]
    names = {keyword.arg for call in declarations for keyword in call.keywords}
    return sorted(names - {None, "baseline", "small"})


def stand_in_value(option, word, folder, request):
    """A bucket becomes a URL of local files: `ranks/test_scale_out.py` has a real S3 server."""
    if word.startswith("s3://"):
        return write_job(folder / "bucket", 2).as_uri()
    if option == "--steps":
        return "4-5" if "-" in word else "5"  # The stand-ins have these.
    if option == "--scheduler":
        return request.getfixturevalue("scheduler")
    assert "://" not in word, f"There is no stand-in for {word}."
    return word


@pytest.fixture
def scheduler():
    distributed = pytest.importorskip("distributed")
    options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=1, processes=False, **options) as cluster:
        yield cluster.scheduler_address


def python_arguments(words):
    """What Python must be given to run the command, and to keep it short."""
    if words[0] == "tensorboard":
        return ["-m", "tensorboard.main", *words[1:], "--host", "127.0.0.1", "--port", "0"]
    start = words.index("tracekit")
    launch, (name, *rest) = " ".join(words[:start]), words[start + 1 :]
    if name.startswith("-") or not rest:
        return ["-m", "tracekit", name, "--help"]
    assert name in COMMANDS, f"This test does not know how to run `tracekit {name}`."
    operands, short = COMMANDS[name]
    if rest[0].startswith("--"):
        rest = operands.split() + rest
    if name == "compare" and any(word.endswith((".py", ".train")) for word in rest):
        short = SHORT_COMPARISON
    end = rest.index("--") if "--" in rest else len(rest)
    rest[end:end] = short.split()
    for program, module in LAUNCHERS.items():
        if launch.startswith(program):
            if not find_spec(module.partition(".")[0]):
                pytest.skip(f"needs {program}")
            return [*warm.LAUNCH, *launch.replace(program, module).split(), "tracekit", name, *rest]
    assert not launch, f"This test does not know how to run `{launch}`."
    return ["-m", "tracekit", name, *rest]


def check_server(arguments, folder):
    with serving(folder / "log", *arguments[1:]) as address:
        listing = fetch_json(address.partition("#")[0] + "data/plugins_listing")
        assert listing["tracekit"]["enabled"]


def check_request(arguments, folder, warm_cli, cli):
    write(folder / "train.py", SCRIPT)
    (folder / "go-on").touch()
    with ThreadPoolExecutor() as pool:
        job = pool.submit(warm_cli, "record", "train.py", "--device", "cpu", cwd=folder)
        try:
            eventually(lambda: list(folder.glob("traces/train/*/train/history.json")))
            assert "train-step-" in cli(*arguments[2:]).stdout
        finally:
            (folder / "go-on").unlink()
        job.result()


@pytest.mark.parametrize("words", DOCUMENTED, ids=" ".join)
def test_it_runs(words, tmp_path, monkeypatch, request, warm_run, warm_cli, cli):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    pairs = pairwise(["", *python_arguments(list(words))])
    arguments = [stand_in_value(*pair, tmp_path, request) for pair in pairs]
    if arguments[2] == "trace" and "--help" not in arguments:
        return check_request(arguments, tmp_path, warm_cli, cli)
    if "*.json" in arguments:
        make_stand_in("a.json", tmp_path)
        arguments[arguments.index("*.json") :] = ["a.json", "b.json"]
    output = None
    for option, word in pairwise(arguments):
        if option in ("-o", "--output"):
            output = tmp_path / word if word != "-" else None
        elif "://" not in word:
            make_stand_in(word, tmp_path)
    if "--port" in arguments:
        return check_server(arguments, tmp_path)
    piped = gzip.decompress((FIXTURES / "eager.json.gz").read_bytes()) if "-" in words else b"1\n"
    done = warm_run([sys.executable, *arguments], input=piped, capture_output=True, timeout=600)
    errors = done.stderr.decode()
    if refusal := SHOWN_TO_BE_REFUSED.get(" ".join(words)):
        assert done.returncode and refusal in errors, errors
    elif "--fail-above" not in words or "Gate" not in errors:  # A gate may well not pass.
        assert done.returncode == 0, errors
    assert output.exists() if output else done.stdout or "Recorded." in errors
    return None


def test_commands_are_found_wherever_a_page_can_have_them():
    page = (
        "Run `tracekit one\nPATH [--port N]`, but not `tracekit.load`.\n\n"
        "    seq 5 | tracekit two 'a b' > out  # why\n\n"
        "```console\n$ torchrun -m tracekit three &\ntracekit wrote this\n```\n"
        "```yaml\nrun: >\n  tracekit four a\n  --b c\n```\n"
    )
    assert sorted(map(shlex.join, commands_in(page))) == [
        "torchrun -m tracekit three",
        "tracekit four a --b c",
        "tracekit one traces/ --port 0",
        "tracekit two 'a b'",
    ]


@pytest.mark.parametrize("line", ["tracekit polish a", "srun python -m tracekit record a.py"])
def test_an_unknown_command_fails(line):
    (words,) = commands_in(f"    {line}")
    with pytest.raises(AssertionError, match="does not know how to run"):
        python_arguments(list(words))
