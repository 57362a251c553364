"""Folders with a workflow in them, run by stock Snakemake, locally or through real agents."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

from lidc_agent import Client
from tests.isolation import isolation_by
from tests.processes import COMMAND_TIMEOUT_S, Sites, eventually

ROOT = Path(__file__).parents[2]
THROUGH_LIDC = ("--executor", "lidc", "--jobs", "50")


@contextmanager
def home_with_partners(root, *names, options=(), forks=True):
    """The home runs nothing itself."""
    isolation_by("bubblewrap")
    with Sites(root, forks) as sites:
        home, partners = sites.org("uni-a", apps={}), [sites.org(name, *options, apps={}) for name in names]
        sites.connect(home, *partners)
        for partner in partners:
            partner.lidc("apps", "add", "command", "--yes")
            partner.lidc("allow", "uni-a", "--add-app", "command")
        eventually(lambda: sum(peer["takes_our_jobs"] is True for peer in home.json("peers")) >= len(names))
        eventually(lambda: home.json("apps"))
        yield home


class Project:
    def __init__(self, folder, home, files=None):
        self.folder, self.home = folder, home
        self.env = home.env | {
            "PYTHONPATH": str(ROOT),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "XDG_CACHE_HOME": str(home.dir.parent / "cache"),
            "CONDA_CHANNELS": "conda-forge",
        }
        self.write(files or {})

    def write(self, files):
        for name, text in files.items():
            (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text))
            path.chmod(0o755 if textwrap.dedent(text).startswith("#!") else 0o644)

    def start(self, *words):
        command = [sys.executable, "-m", "snakemake", *words]
        return subprocess.Popen(
            command,
            cwd=self.folder,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def snakemake(self, *words, status=0):
        with self.start(*words) as process:
            try:
                printed, _ = process.communicate(timeout=COMMAND_TIMEOUT_S)
            finally:
                process.kill()
        assert process.returncode == status, printed
        return printed

    def run(self, *words, status=0):
        return self.snakemake(*THROUGH_LIDC, *words, status=status)

    def files(self):
        """The content and mode of each file."""
        paths = (path for path in self.folder.rglob("*") if path.is_file())
        return {
            str(path.relative_to(self.folder)): (path.read_bytes(), path.stat().st_mode & 0o300)
            for path in paths
            if not {".snakemake", "__pycache__"} & set(path.parts)
        }

    def text(self, name):
        return (self.folder / name).read_text()

    def jobs(self):
        with Client(self.home.dir) as client:
            return client.jobs(labels={"snakemake": self.folder.name})
