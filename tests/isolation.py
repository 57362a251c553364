"""Machines that lack bubblewrap, Landlock or both, made for real.

As a program, it runs a command in which the kernel refuses user namespaces, Landlock, or both:

    python isolation.py userns,landlock COMMAND...
"""

import ctypes
import errno
import os
import struct
import subprocess
import sys
from functools import cache

_CLONE = {"x86_64": 56, "aarch64": 220}
_LANDLOCK_CREATE_RULESET, _CLONE_NEWNS = 444, 0x20000


def without(*features):
    """The words before a command."""
    return [sys.executable, "-I", "-S", __file__, ",".join(features)]


@cache
def works(mechanism):
    from lidc_agent.backends.isolation import trial

    try:
        return subprocess.run(trial(mechanism), capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def isolation_by(mechanism):
    """Skips the test where the mechanism does not work."""
    from lidc_agent.backends.isolation import Isolation
    from tests.requirements import missing

    if not works(mechanism):
        missing(f"a working {mechanism}")
    return Isolation("auto" if mechanism == "landlock" else mechanism, mechanism)


def break_bubblewrap(folder, monkeypatch):
    """Puts a `bwrap` first on PATH that runs the real one without the right to make namespaces."""
    import shlex
    import shutil

    if real := shutil.which("bwrap"):
        (folder / "broken").mkdir()
        (folder / "broken/bwrap").write_text(
            f'#!/bin/sh\nexec {shlex.join([*without("userns"), real])} "$@"\n'
        )
        (folder / "broken/bwrap").chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder / 'broken'}:{os.environ['PATH']}")


def _refuse(features):
    load, if_equal, if_set, give, allow, fail = 0x20, 0x15, 0x45, 0x06, 0x7FFF0000, 0x50000
    program = [(load, 0, 0, 0)]
    if "landlock" in features:
        program += [(if_equal, 0, 1, _LANDLOCK_CREATE_RULESET), (give, 0, 0, fail | errno.ENOSYS)]
    if "userns" in features:
        # By the flag for new mounts, since root needs no user namespace.
        program += [(if_equal, 0, 3, _CLONE[os.uname().machine]), (load, 0, 0, 16)]
        program += [(if_set, 0, 1, _CLONE_NEWNS), (give, 0, 0, fail | errno.EPERM)]
    program.append((give, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(22, ctypes.c_ulong(2), struct.pack("HP", len(program), ctypes.addressof(code))) == 0


if __name__ == "__main__":
    _refuse(sys.argv[1].split(","))
    os.execvp(sys.argv[2], sys.argv[2:])
