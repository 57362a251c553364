"""`lidc demo`: three orgs as three processes on loopback, driven by the very commands that it prints."""

import gzip
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from contextlib import ExitStack
from pathlib import Path

import click

from lidc_agent.backends.isolation import detect
from lidc_agent.cli.output import show
from lidc_agent.errors import LidcError

CLUSTERS = {"uni-a": "hpc", "lab-b": "k8s", "inst-c": "bio"}
_LIDC = (sys.executable, "-m", "lidc_agent")
_COMMAND_S = 120
_COUNT = """\
name = "count"
description = "Count seconds"
command = ["{python}", "-uc", '''
import sys, time
for second in range(int(sys.argv[1])):
    time.sleep(1)
    print(second + 1, "of", sys.argv[1], "seconds")
''', "{seconds}"]

[params]
seconds = { type = "int", min = 0, max = 3600 }

[resources]
mem = "64MiB"
"""


@click.command()
@click.option("--keep", is_flag=True, help="Leave the agents running, with some jobs to look at.")
def demo(keep: bool) -> None:
    """Start three orgs on this machine, run a job across them, show where it ran and why, and clean up.

    The job is BLAST if blastn is installed, and otherwise compress.
    """
    # Agents take SIGHUP for a reload, so when the terminal closes, it is we who must stop them.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with ExitStack() as cleanup:
        root = Path(tempfile.mkdtemp(prefix="lidc-demo-"))
        cleanup.callback(shutil.rmtree, root, ignore_errors=True)
        (played := _Demo(root, cleanup, keep)).play()
        if keep:
            played.hand_over()
            cleanup.pop_all()
            return
    show()
    show("The agents are stopped and their folders removed. To do this for real, see `lidc init --help`.")


class _Demo:
    def __init__(self, root: Path, cleanup: ExitStack, keep: bool) -> None:
        self._keep = keep
        self._root = root
        self._cleanup = cleanup
        self._agents: dict[str, subprocess.Popen[bytes]] = {}

    def play(self) -> None:
        app = "BLAST" if shutil.which("blastn") else "compress"
        _heading(f"Three orgs each start an agent. Only inst-c offers {app}.")
        options = ["--listen", "127.0.0.1:0"]
        if detect("auto").is_owner_only:
            show("  This machine cannot isolate jobs. All three orgs are your own, so the demo does without.")
            options += ["--isolation", "none"]
        for org, cluster in CLUSTERS.items():
            self._lidc(org, "init", "--org", org, "--cluster", cluster, *options, quiet=True)
            for path in (self._root / org / "apps").iterdir() if org != "inst-c" else ():
                path.unlink()
            self._start(org)
        _heading("uni-a invites lab-b, and lab-b invites inst-c.")
        for inviter, guest in (("uni-a", "lab-b"), ("lab-b", "inst-c")):
            self._lidc(guest, "join", self._lidc(inviter, "invite", quiet=True).strip(), quiet=True)
        _heading("uni-a and inst-c allow each other.")
        self._lidc("uni-a", "allow", "inst-c")
        self._lidc("inst-c", "allow", "uni-a", quiet=True)
        self._lidc("uni-a", "peers")
        _heading("lab-b, which introduced them, is killed: no agent is special.")
        self._agents["lab-b"].kill()
        _heading(f"A user of uni-a runs {app}, without naming a cluster.")
        genome = self._write_sequences()
        inputs = ["query=gene.fa", "reference=genome.fa"] if app == "BLAST" else ["input=genome.fa"]
        job = self._lidc("uni-a", "submit", app, *inputs).strip()
        self._lidc("uni-a", "wait", job, quiet=True)
        result = self._root / self._lidc("uni-a", "fetch", job, "--out", "results").strip()
        if app == "BLAST":
            show(f"    The best hit: {' '.join(result.read_text().splitlines()[0].split())}")
        elif gzip.decompress(result.read_bytes()) == genome:
            show(f"    {len(genome):,} bytes became {result.stat().st_size:,}, and unpack to the same.")
        else:
            raise LidcError("the demo's result does not unpack to its input")
        _heading("Where it ran, and why.")
        self._lidc("uni-a", "why", job)
        if detect("auto").mechanism == "bubblewrap":
            _heading("inst-c lets uni-a run its own commands, in a sandbox.")
            self._lidc("inst-c", "apps", "add", "command", "--yes", quiet=True)
            self._lidc("inst-c", "allow", "uni-a", "--add-app", "command", quiet=True)
            self._lidc(
                "uni-a",
                "exec",
                "--input",
                "genome.fa",
                "--shell",
                "grep -v '>' genome.fa | tr -cd GC | wc -c",
            )

    def hand_over(self) -> None:
        _heading("lab-b comes back, and offers an app that only counts seconds.")
        self._agents["lab-b"].wait()
        (self._root / "lab-b" / "apps" / "count.toml").write_text(_COUNT)
        self._start("lab-b")
        self._lidc("uni-a", "allow", "lab-b", quiet=True)
        self._lidc("lab-b", "allow", "uni-a", quiet=True)
        _heading("One job completes, one runs for five minutes, and one asks for what no cluster has.")
        self._lidc("uni-a", "run", "count", "seconds=1", quiet=True)
        self._lidc("uni-a", "submit", "count", "seconds=300", quiet=True)
        self._lidc(
            "uni-a", "submit", "count", "seconds=1", "--require", 'TARGET.Region == "Moon"', quiet=True
        )
        _heading("The agents go on running. To look around as uni-a:")
        show(f"  export LIDC_DIR={shlex.quote(str(self._root / 'uni-a'))}")
        show("  lidc dashboard")
        _heading("To stop them, and clean up:")
        show(f"  kill {' '.join(str(agent.pid) for agent in self._agents.values())}")
        show(f"  rm -rf {shlex.quote(str(self._root))}")

    def _write_sequences(self) -> bytes:
        """A made-up genome, and a gene cut from it."""
        bases = "".join(random.Random(0).choices("ACGT", k=60_000))
        for name, sequence in (("gene", bases[20_000:21_500]), ("genome", bases)):
            (self._root / f"{name}.fa").write_text(f">{name}\n{textwrap.fill(sequence, 70)}\n")
        return (self._root / "genome.fa").read_bytes()

    def _start(self, org: str) -> None:
        show(f"  {org}$ lidc agent &")
        with open(self._root / f"{org}.log", "ab") as log:
            agent = subprocess.Popen(
                [*_LIDC, "agent"],
                env=self._environment(org),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=self._keep,
            )
        self._agents[org] = agent
        self._cleanup.callback(agent.wait)
        self._cleanup.callback(agent.terminate)

    def _lidc(self, org: str, *words: str, quiet: bool = False) -> str:
        show(f"  {org}$ lidc {'join TOKEN' if words[0] == 'join' else shlex.join(words)}")
        try:
            done = subprocess.run(
                [*_LIDC, *words],
                env=self._environment(org),
                cwd=self._root,
                capture_output=True,
                text=True,
                timeout=_COMMAND_S,
            )
        except subprocess.TimeoutExpired:
            raise LidcError(f"the demo's `lidc {words[0]}` did not end within {_COMMAND_S} seconds") from None
        if done.returncode:
            log = self._root / f"{org}.log"
            logged = log.read_text()[-500:] if log.exists() else ""
            raise LidcError(f"the demo's `lidc {words[0]}` failed: {done.stderr} {done.stdout} {logged}")
        for line in () if quiet else done.stdout.splitlines():
            show(f"    {line}".rstrip())
        return done.stdout

    def _environment(self, org: str) -> dict[str, str]:
        return os.environ | {"LIDC_DIR": str(self._root / org)}


def _heading(text: str) -> None:
    show()
    click.secho(text, bold=True)
