"""A machine with stand-ins for NVIDIA's device files and its entries in /proc, in a mount namespace of its own."""

import ctypes
import os
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.requirements import missing

_CLONE_NEWNS = 0x20000
# In PCI order. As on many real machines, a GPU's minor is not its index.
MINORS = (2, 0, 17)
UUIDS = tuple(f"GPU-{letter * 8}-0000-1111-2222-333333333333" for letter in "abc")


def with_gpus(folder, scenario, uuids=UUIDS):
    """Call `scenario` in a thread that sees the stand-ins, as do the threads and processes that it starts."""

    def enter():
        if ctypes.CDLL(None).unshare(_CLONE_NEWNS) != 0:
            missing("the right to make a mount namespace")
        _mount("--make-rprivate", "/")
        _make_devices(folder / "dev")
        # A sandbox may mount its own /proc only while an uncovered one exists.
        (folder / "proc").mkdir()
        _mount("-t", "proc", "proc", folder / "proc")
        _mount("-t", "tmpfs", "tmpfs", "/proc/driver")
        for index, (minor, uuid) in enumerate(zip(MINORS, uuids, strict=True)):
            card = Path(f"/proc/driver/nvidia/gpus/0000:f{index}:00.0")
            card.mkdir(parents=True)
            (card / "information").write_text(
                f"Model: \t\t Stand-in\nGPU UUID: \t {uuid}\nDevice Minor: \t {minor}\nGPU Excluded:\t No\n"
            )
        return scenario()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(enter).result()


def _make_devices(dev):
    dev.mkdir()
    _mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", dev)
    like_zero = ["nvidiactl", *(f"nvidia{minor}" for minor in MINORS)]
    usual = {name: name for name in ("null", "zero", "full", "random", "urandom", "tty")}
    for name, model in (usual | dict.fromkeys(like_zero, "zero")).items():
        os.mknod(dev / name, stat.S_IFCHR, os.stat(f"/dev/{model}").st_rdev)
        (dev / name).chmod(0o666)
    for name in ("fd", "stdin", "stdout", "stderr"):
        (dev / name).symlink_to(os.readlink(f"/dev/{name}"))
    for name in ("shm", "pts"):
        (dev / name).mkdir()
    _mount("-t", "devpts", "devpts", dev / "pts")
    (dev / "ptmx").symlink_to("pts/ptmx")
    _mount("--move", dev, "/dev")


def _mount(*words):
    subprocess.run(["mount", "--no-mtab", *words], check=True)
