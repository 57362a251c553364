"""Namespaces for real clusters. They have no route out, and end with the process that made them."""

import ctypes
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.processes import eventually
from tests.requirements import missing, need_program

HERE = Path(__file__).parent
CGROUPS = Path("/sys/fs/cgroup")
CONTROLLERS = (
    "cpu",
    "cpuacct",
    "cpuset",
    "memory",
    "devices",
    "freezer",
    "blkio",
    "pids",
    "systemd",
    "unified",
)
TIED = ("setpriv", "--pdeathsig", "KILL")
_CLONE_NEWNET = 0x40000000


def sh(*argv, **options):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, timeout=280, **options)
    assert done.returncode == 0, f"{argv}: {done.stdout}{done.stderr}"
    return done.stdout


class Lab(ExitStack):
    """A network namespace for the tests and their agents, and a folder that every account can enter."""

    def __init__(self):
        super().__init__()
        if os.geteuid() != 0 or not (CGROUPS / "memory").is_dir():
            missing("root on Linux with cgroup v1, for the test clusters")
        for program in ("ip", "unshare", "nsenter", "setpriv"):
            need_program(program)
        self.root = Path(tempfile.mkdtemp(prefix="lidc-lab-", dir="/tmp"))
        self.root.chmod(0o755)
        self.callback(shutil.rmtree, self.root, ignore_errors=True)
        self.network = self.new_network()

    def new_network(self):
        holder = self.start(*TIED, "unshare", "--net", "sleep", "infinity")
        eventually(lambda: psutil.Process(holder.pid).name() == "sleep")
        sh("nsenter", f"--net=/proc/{holder.pid}/ns/net", "ip", "link", "set", "lo", "up")
        return f"/proc/{holder.pid}/ns/net"

    @contextmanager
    def inside(self, network=None):
        """Moves this thread, and the threads and processes that it starts, into a network: by default, the lab's."""
        with open("/proc/thread-self/ns/net") as outside, open(network or self.network) as lab:
            _enter(lab)
            try:
                yield
            finally:
                _enter(outside)

    def machine(self, script, network, folder, **env):
        """Run a script as process 1 of its own mounts, processes and cgroups, and return its id out here."""
        groups = [
            self._cgroup(name, f"{self.root.name}-{folder.name}")
            for name in CONTROLLERS
            if (CGROUPS / name).is_dir()
        ]
        join = "".join(f"echo $$ >{group}/cgroup.procs; " for group in groups)
        isolate = "unshare --mount --pid --uts --ipc --cgroup --fork --kill-child --mount-proc"
        with open(folder / "init.log", "w") as log:
            outer = self.start(
                *(
                    *TIED,
                    "nsenter",
                    f"--net={network}",
                    "sh",
                    "-ec",
                    f'{join}exec {isolate} bash -eu "$0"',
                    HERE / script,
                ),
                env={"PATH": os.environ["PATH"], "D": str(folder)} | env,
                stdout=log,
                stderr=log,
            )
        [init] = eventually(psutil.Process(outer.pid).children)
        return init

    def start(self, *argv, **options):
        process = subprocess.Popen(argv, **{"stdin": subprocess.DEVNULL} | options)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def _cgroup(self, controller, name):
        """Below our own, so that whatever limits the tests also limits the cluster."""
        key = {"systemd": "name=systemd", "unified": ""}.get(controller, controller)
        lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        parent = (
            CGROUPS / controller / next(path for _, keys, path in lines if key in keys.split(",")).lstrip("/")
        )
        (parent / name).mkdir(exist_ok=True)
        for setting in ("cpuset.cpus", "cpuset.mems") if controller == "cpuset" else ():
            (parent / name / setting).write_text((parent / setting).read_text())
        self.callback(eventually, lambda: _removed(parent / name))
        return parent / name


def _enter(namespace):
    assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0


def _removed(group):
    for folder, _, _ in os.walk(group, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)
    return not group.exists()
