"""Python processes that begin with torch loaded, which saves each of them some three seconds.

A server imports torch and runs commands. Wherever it would start this Python, or a process under it
would start one of tracekit's, the child runs the command's code in place of `exec`. It is still a
real child, with its own files, session and variables, and it imports tracekit afresh.
"""

import atexit
import gc
import os
import pickle
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import types
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

THREADS = os.environ.get("OMP_NUM_THREADS")  # Torch reads this as it is imported.
# In place of `-m`, for torchrun. It looks for a GPU, after which no rank could be forked from it.
LAUNCH = [
    "-c",
    "import runpy, sys, torch; torch.accelerator.is_available = lambda: False; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__')",
]
real_execvp = os.execvp


class Server:
    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        # With no file name, the recorder does not take these lines for a script's own.
        code = f"import pathlib; exec(pathlib.Path({__file__!r}).read_text())"
        self._process = subprocess.Popen([sys.executable, "-c", code], **pipes)

    def run(self, command, **options):
        """As `subprocess.run`."""
        options = {"cwd": Path.cwd()} | options | {"env": dict(options.get("env", os.environ))}
        pickle.dump((command, options), self._process.stdin)
        self._process.stdin.flush()
        answer = pickle.load(self._process.stdout)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self):
        self._process.communicate()


class ForkingPopen(subprocess.Popen):
    def __init__(self, args, **options):
        variables = dict(options.get("env") or os.environ)
        if can_skip_exec(args, variables):
            flush()
            options["preexec_fn"] = partial(become, args, variables)
        super().__init__(args, **options)


def execvp(program, command):
    if can_skip_exec(command, os.environ):
        become(command, dict(os.environ))
    real_execvp(program, command)


def can_skip_exec(command, variables):
    return (
        sys.platform == "linux"
        and command[0] == sys.executable
        and (command[1] in ("-c", "-m", "-u") or not str(command[1]).startswith("-"))
        and (os.getpid() == SERVER or any("tracekit" in str(word) for word in command[1:]))
        and variables.get("OMP_NUM_THREADS") == THREADS
    )


def become(command, variables):
    """Does what `exec` and Python's start would, runs the command, and ends as Python does."""
    if sys.modules["torch"].cuda._is_in_bad_fork():  # As under torchrun, which asks for GPUs.
        return
    code = 1
    try:
        forget_the_parent(variables)
        run_main([str(word) for word in command[1:] if word != "-u"])
        code = 0
    except SystemExit as ending:
        if isinstance(ending.code, int | None):
            code = ending.code or 0
        else:
            print(ending.code, file=sys.stderr)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        threading._shutdown()
        atexit._run_exitfuncs()
        flush()
        os._exit(code)


def forget_the_parent(variables):
    gc.freeze()
    gc.enable()
    # Not closed, as the parent's objects might then write to new files of the same numbers.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(path.name) for path in Path("/proc/self/fd").iterdir()} - {nothing}:
        with suppress(OSError):
            if not os.get_inheritable(descriptor):
                os.dup2(nothing, descriptor, inheritable=False)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    atexit._clear()
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    for name in [name for name in sys.modules if name.partition(".")[0] == "tracekit"]:
        del sys.modules[name]


def run_main(words):
    sys.path[:] = python_path() + LIBRARIES
    sys.modules.pop("sitecustomize", None)
    with suppress(ModuleNotFoundError):
        import_module("sitecustomize")
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    if words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        sys.path.insert(0, "")
        exec(words[1], vars(main))
    elif words[0] == "-m":
        sys.argv = words[1:]
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        sys.path.insert(0, str(Path(words[0]).resolve().parent))
        runpy.run_path(words[0], run_name="__main__")


def python_path():
    return list(filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))


def flush():
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


def serve():
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # Optimizers and the profiler import the compiler, in half of torch's own time.
    for library in ("torch._dynamo", "click", "msgspec", "psutil"):
        import_module(library)
    subprocess.Popen, os.execvp = ForkingPopen, execvp
    while requests.peek(1):
        command, options = pickle.load(requests)
        try:
            answer = subprocess.run(command, **options)
        except Exception as error:
            answer = error
        pickle.dump(answer, answers)
        answers.flush()
    os._exit(0)


if __name__ == "__main__":
    SERVER = os.getpid()
    del sys.path[0]
    LIBRARIES = [folder for folder in sys.path if folder not in python_path()]
    serve()
