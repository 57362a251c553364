"""Two orgs as real processes on loopback, for benchmarks."""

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


@contextmanager
def two_orgs(app: str, settings: dict[str, Any] | None = None) -> Iterator[tuple[Path, list[int]]]:
    """Yield the folder of a home that offers nothing, and the agents' process ids.

    Its partner offers `app`, and has these `settings`.
    """
    with ExitStack() as cleanup:
        root = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="lidc-bench-")))
        home, runner, pids = root / "home", root / "runner", []
        for folder in (home, runner):
            lidc(
                folder,
                "init",
                "--org",
                folder.name,
                "--cluster",
                "c",
                "--listen",
                "127.0.0.1:0",
                "--cpu",
                "8",
            )
            for shipped in (folder / "apps").iterdir():
                shipped.unlink()
        (runner / "apps" / "bench.toml").write_text(app)
        path = runner / "lidc.toml"
        path.write_text(tomlkit.dumps(tomlkit.parse(path.read_text()).unwrap() | (settings or {})))
        for folder in (home, runner):
            agent = subprocess.Popen([*LIDC, "--dir", folder, "agent"], stderr=subprocess.DEVNULL)
            cleanup.callback(agent.wait)
            cleanup.callback(agent.terminate)
            pids.append(agent.pid)
        lidc(runner, "join", lidc(home, "invite"))
        lidc(home, "allow", "runner")
        lidc(runner, "allow", "home")
        yield home, pids
