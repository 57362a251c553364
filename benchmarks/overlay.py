"""Orgs as real processes on loopback, for benchmarks."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import tomlkit

LIDC = (sys.executable, "-m", "lidc_agent")


def lidc(folder: Path, *words: str) -> str:
    return subprocess.run(
        [*LIDC, "--dir", folder, *words], check=True, capture_output=True, text=True
    ).stdout.strip()


class Overlay(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._root = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="lidc-bench-")))

    def org(self, name: str, app: str = "", settings: dict[str, Any] | None = None) -> Path:
        """One cluster of eight CPUs, which offers only that app."""
        lidc(
            folder := self._root / name,
            "init",
            "--org",
            name,
            "--cluster",
            "c",
            "--listen",
            "127.0.0.1:0",
            "--cpu",
            "8",
        )
        for shipped in (folder / "apps").iterdir():
            shipped.unlink()
        if app:
            (folder / "apps" / "bench.toml").write_text(app)
        path = folder / "lidc.toml"
        path.write_text(tomlkit.dumps(tomlkit.parse(path.read_text()).unwrap() | (settings or {})))
        return folder

    def start(self, folder: Path) -> subprocess.Popen[bytes]:
        agent = subprocess.Popen([*LIDC, "--dir", folder, "agent"], stderr=subprocess.DEVNULL)
        self.callback(self.stop, agent)
        return agent

    def stop(self, agent: subprocess.Popen[bytes]) -> None:
        agent.terminate()
        agent.wait()

    def connect(self, inviter: Path, guest: Path) -> None:
        lidc(guest, "join", lidc(inviter, "invite"))
        lidc(inviter, "allow", guest.name)
        lidc(guest, "allow", inviter.name)


@contextmanager
def two_orgs(app: str, settings: dict[str, Any] | None = None) -> Iterator[tuple[Path, list[int]]]:
    """Yield the folder of a home that offers nothing, and the agents' process ids.

    Its partner offers `app`, and has these `settings`.
    """
    with Overlay() as overlay:
        home, runner = overlay.org("home"), overlay.org("runner", app, settings)
        pids = [overlay.start(folder).pid for folder in (home, runner)]
        overlay.connect(home, runner)
        yield home, pids
