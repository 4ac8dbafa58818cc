"""Commands that run another as on a more restricted machine."""

import os
import shutil
import subprocess
import sys
import sysconfig
from functools import cache

import pytest

from tests.conftest import ROOT

NOBODY = 65534
PYTHONPATH = os.pathsep.join([str(ROOT), sysconfig.get_path("purelib")])

# Takes the numbers of the calls to deny with EPERM, as Docker's profile does, and the command.
_DENY = """
import ctypes, os, struct, sys
code = struct.pack("HBBI", 0x20, 0, 0, 0)
for number in sys.argv[1].split(","):
    code += struct.pack("HBBI", 0x15, 0, 1, int(number)) + struct.pack("HBBI", 6, 0, 0, 0x50001)
code = ctypes.create_string_buffer(code + struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
libc = ctypes.CDLL(None)
assert libc.prctl(38, 1, 0, 0, 0) == 0
assert libc.prctl(22, 2, struct.pack("HP", len(code) // 8, ctypes.addressof(code))) == 0
os.execvp(sys.argv[2], sys.argv[2:])
"""
_CALLS = {"unshare": 272, "mount": 165, "seccomp": 317, "ptrace": 101, "landlock": 444}
AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]


def denying(*calls):
    if os.uname().machine != "x86_64":
        pytest.skip("the filter has the numbers of x86-64")
    return [sys.executable, "-c", _DENY, ",".join(str(_CALLS[c]) for c in calls)]


def docker():
    return denying("unshare", "mount")


@cache
def python_for_nobody():
    """This Python may lie in root's home. The system's own can use the same packages."""
    system = "/usr/bin/python{}.{}".format(*sys.version_info)
    for python in (sys.executable, system) if shutil.which("setpriv") else ():
        trial = [*AS_NOBODY, "env", python, "-c", "import tracekit.experiment.isolation"]
        variables = os.environ | {"PYTHONPATH": PYTHONPATH}
        if subprocess.run(trial, env=variables, capture_output=True).returncode == 0:
            return python
    return pytest.skip("needs root, and a Python that another user can run")
