"""Real agents as processes on loopback, driven through the command line."""

import gzip
import json
import os
import socket
import subprocess
import sys
import time
from itertools import pairwise, permutations
from pathlib import Path

from lidc_agent.apps.catalog import shipped
from tests import fork_server
from tests.isolation import works
from tests.requirements import missing, need_program

LIDC = [sys.executable, "-m", "lidc_agent"]
COMMAND_TIMEOUT_S = 200
# The right to read lets it reach a Python that is installed in root's own folders. Its jobs do not get it.
AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
AS_NOBODY += [f"--{kind}-caps=+dac_read_search" for kind in ("inh", "ambient")]
# For `init`, where a test's jobs and the test share files or process ids.
UNISOLATED = ("--isolation", "none")
GENOMES = {
    "ecoli.fa": "/usr/share/doc/bowtie/examples/genomes/NC_008253.fna.gz",
    "lambda.fa": "/usr/share/doc/bowtie2/examples/reference/lambda_virus.fa.gz",
}
SHELL_APP = """\
name = "sh"
command = ["sh", "-c", "{script}"]
outputs = ["*.out"]
[params]
script = { type = "string" }
[resources]
mem = "64MiB"
"""


def eventually(condition, within_s=60, longest_pause_s=1.0):
    """Looks less often as time passes, as a look may start a process."""
    began = time.monotonic()
    while not (result := condition()):
        waited_s = time.monotonic() - began
        assert waited_s < within_s, "the condition never came to hold"
        time.sleep(max(0.05, min(waited_s / 4, longest_pause_s)))
    return result


def unpack_genomes(folder):
    """Write lambda.fa and ecoli.fa, and return the hits that blastn itself finds."""
    need_program("blastn")
    for name, source in GENOMES.items():
        if not Path(source).exists():
            missing(f"{source} (from Debian's bowtie-examples and bowtie2-examples)")
        (folder / name).write_bytes(gzip.decompress(Path(source).read_bytes()))
    command = ["blastn", "-query", "lambda.fa", "-subject", "ecoli.fa", "-outfmt", "6"]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout


class Site:
    """One folder, and its agent if it runs one."""

    def __init__(self, root, name, forks=True):
        self._forks = forks
        self.name, self.cwd, self.dir = name, root, root / name
        self.log = root / f"{name}.log"
        self.process = None
        self.prefix = []
        self.env = os.environ | {"LIDC_DIR": str(self.dir)}

    def popen(self, *words, **options):
        command = [*self.prefix, *LIDC, *map(str, words)]
        return subprocess.Popen(
            command, env=self.env, cwd=self.cwd, stdin=subprocess.DEVNULL, text=True, **options
        )

    def lidc(self, *words, status=0):
        """`status` is the exit status that it must have, or None for any."""
        if self._can_fork():
            ended, out, err = fork_server.run(words, self.env, self.cwd, COMMAND_TIMEOUT_S)
        else:
            ended, out, err = self._run_afresh(words)
        assert status in (ended, None) and "Traceback" not in err, f"{words} gave {ended}: {out}{err}"
        return subprocess.CompletedProcess(words, ended, out, err)

    def _can_fork(self):
        return self._forks and not self.prefix and fork_server.can_run(self.env)

    def _run_afresh(self, words):
        with self.popen(*words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            try:
                out, err = process.communicate(timeout=COMMAND_TIMEOUT_S)
            finally:
                process.kill()
        return process.returncode, out, err

    def json(self, *words, status=0):
        return json.loads(self.lidc(*words, "--json", status=status).stdout)

    def start(self, afresh=False):
        """Returns when the agent has logged a line or ended. Before that, a command would take it for stopped."""
        self.log.touch()
        logged = self.log.stat().st_size
        self.spawn(afresh)
        eventually(lambda: self.log.stat().st_size > logged or self.process.poll() is not None)
        return self

    def spawn(self, afresh=False):
        with open(self.log, "ab") as log:
            if self._can_fork() and not afresh:
                self.process = fork_server.Fork(["agent"], self.env, self.cwd, log, log)
            else:
                self.process = self.popen("agent", stdout=log, stderr=log)

    def stop(self, kill=False):
        process, self.process = self.process, None
        if process is None:
            return None
        process.kill() if kill else process.terminate()
        return process.wait(timeout=30)

    def configure(self, table, text):
        """Add lines to a table of lidc.toml."""
        path, header = self.dir / "lidc.toml", f"\n[{table}]\n"
        before, _, after = path.read_text().partition(header)
        path.write_text(f"{before}{header}{text}\n{after}")

    def sees(self, other):
        return {peer["cluster"].split("/")[0]: peer["state"] for peer in self.json("peers")}.get(other.name)


class Sites:
    """A benchmark passes `forks=False`, so that commands and agents start as they do for a user."""

    def __init__(self, root, forks=True):
        self.root, self.all, self._forks = root, [], forks
        self._ports = []

    def folder(self, name):
        self.all.append(Site(self.root, name, self._forks))
        return self.all[-1]

    def address(self):
        """A port that stays ours while its agent is down: a bound socket that never listens holds it."""
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        self._ports.append(holder)
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        if sys.platform != "linux":
            holder.close()  # Elsewhere the agent could not bind beside it.
        return address

    def org(self, name, *options, apps=None, start=True, prefix=()):
        """`apps` maps file names to contents, in place of the shipped apps."""
        site = self.folder(name)
        site.address, site.prefix = self.address(), prefix
        if not (prefix or works("bubblewrap") or works("landlock")):
            options = (*UNISOLATED, *options)  # Or this machine would run no partner's job.
        site.lidc(
            "init",
            "--org",
            name,
            "--cluster",
            "main",
            "--listen",
            site.address,
            "--cpu",
            4,
            "--mem",
            "8GiB",
            *options,
        )
        if apps is not None:
            for path in (site.dir / "apps").iterdir():
                path.unlink()
            for file, text in apps.items():
                (site.dir / "apps" / file).write_text(text)
        return site.start() if start else site

    def connect(self, *sites):
        for inviter, guest in pairwise(sites):
            guest.lidc("join", inviter.lidc("invite").stdout.strip())
        for one, other in permutations(sites, 2):
            one.lidc("allow", other.name)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for site in self.all:
            site.stop()
        for holder in self._ports:
            holder.close()
        for site in self.all:
            if site.log.exists():
                assert " ERROR " not in site.log.read_text(), site.log.read_text()


def two_partners(root):
    """For a fixture: `a` offers nothing, and `b` sh and compress."""
    [compress] = [path for path in shipped() if path.stem == "compress"]
    with Sites(root) as sites:
        a = sites.org("a", apps={})
        b = sites.org("b", apps={"sh.toml": SHELL_APP, "compress.toml": compress.read_text()})
        sites.connect(a, b)
        eventually(lambda: a.sees(b) == "alive")
        yield a, b
