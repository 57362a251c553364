"""An environment that is recorded as built must be whole after a power cut."""

import hashlib
import subprocess
import sys

import pytest

from lidc_agent.runner.conda import builder
from tests.conda.channel import Channel

# Runs the builder with a syncfs that says what it was given, and then returns the first argument.
WATCHED = """
import ctypes, os, runpy, sys, types

def syncfs(descriptor):
    prefix = os.readlink(f"/proc/self/fd/{descriptor}")
    print(prefix, *(os.path.exists(f"{prefix}/{path}") for path in ("share/word", ".lidc/activate")), flush=True)
    return status

status = int(sys.argv.pop(1))
ctypes.CDLL = lambda *_, **__: types.SimpleNamespace(syncfs=syncfs)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.parametrize(("synced", "status"), [(0, 0), (-1, builder.UNFIT_MACHINE)])
def test_a_build_succeeds_only_once_all_its_files_are_synced(synced, status, tmp_path):
    package = Channel(tmp_path / "channel").add("word", files={"share/word": "hello"})
    digest = hashlib.sha256(package.read_bytes()).hexdigest()
    (tmp_path / "lock").write_text(f"@EXPLICIT\n{package.as_uri()}#{digest}\n")
    (tmp_path / "packages").mkdir()
    package.rename(tmp_path / "packages" / package.name)
    (prefix := tmp_path / "prefix").mkdir()

    command = [sys.executable, "-c", WATCHED, str(synced), builder.__file__, tmp_path, "lock", prefix]
    done = subprocess.run(command, capture_output=True, text=True)

    assert (done.returncode, done.stdout) == (status, f"{prefix} True True\n"), done.stderr
