"""Gets the lock of an environment, and its packages, from the user's cache or else from a worker process.

As with an environment that conda has created, a description keeps its versions until the user asks for a refresh. So
all the jobs of a workflow get the same software, however long it runs.
"""

import asyncio
import os
import re
import sys
import tempfile
from contextlib import ExitStack, suppress
from hashlib import sha256
from pathlib import Path

import msgspec
from platformdirs import user_cache_path

from lidc_agent.client.conda.lock import Lock, without_secrets
from lidc_agent.client.conda.messages import Done, Failed, Order, Progress, Target, cached_file
from lidc_agent.client.conda.specs import Wanted
from lidc_agent.client.progress import Display
from lidc_agent.errors import LidcError, ManyLines, UsageError
from lidc_agent.units import format_size

# That of RHEL 8 and Debian 10.
DEFAULT_GLIBC = "2.28"
# A driver for CUDA 12 runs what was built with any 12.x.
DEFAULT_CUDA = "12.9"
_MAX_MESSAGE_BYTES = 2**24


def cache_folder() -> Path:
    return user_cache_path("lidc") / "conda"


def target_of(platform: str, has_gpu: bool) -> Target:
    """The two variables are conda's own."""
    glibc = os.environ.get("CONDA_OVERRIDE_GLIBC") or DEFAULT_GLIBC
    cuda = os.environ.get("CONDA_OVERRIDE_CUDA", DEFAULT_CUDA if has_gpu else "")
    if not (re.fullmatch(r"2\.[0-9]{1,2}", glibc) and re.fullmatch(r"([0-9]+(\.[0-9]+)*)?", cuda)):
        raise UsageError(
            "CONDA_OVERRIDE_GLIBC and CONDA_OVERRIDE_CUDA must be versions, such as 2.17 and 12.4"
        )
    return Target(platform, glibc, cuda)


async def locked(described: Wanted | Lock, target: Target, display: Display, refresh: bool = False) -> Lock:
    if isinstance(described, Lock) and all(package.sha256 for package in described.files):
        return described
    stamps = [_stamp(path) for path in described.local_paths] if isinstance(described, Wanted) else []
    key = sha256(msgspec.json.encode((described, target, stamps))).hexdigest()
    remembered = cache_folder() / "locks" / f"{key}.json"
    if not refresh:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(remembered.read_bytes(), type=Lock)
    if isinstance(described, Lock):
        lock = await _ask_worker(Order(str(cache_folder()), target, lock=described), display)
    else:
        display.note(f"Solving the conda environment for {target.platform}.")
        lock = await _ask_worker(Order(str(cache_folder()), target, described), display)
    remembered.parent.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=remembered.parent, delete=False) as file:
        file.write(msgspec.json.encode(lock))
    os.replace(file.name, remembered)
    return lock


async def downloaded(lock: Lock, display: Display) -> dict[str, Path]:
    """Where each of the lock's files is on this machine, by its name."""
    paths = {package.file_name: cached_file(cache_folder(), package) for package in lock.files}
    if not all(path.exists() for path in paths.values()):
        await _ask_worker(Order(str(cache_folder()), Target(lock.platform, "", ""), lock=lock), display)
    return paths


def _stamp(path: str) -> tuple[int, int]:
    try:
        found = os.stat(path)
    except OSError:
        return 0, 0
    return found.st_size, found.st_mtime_ns


async def _ask_worker(order: Order, display: Display) -> Lock:
    # A remembered lock may have a private channel's token.
    Path(order.cache).mkdir(mode=0o700, parents=True, exist_ok=True)
    # The worker must find this very package, and no module from the user's current folder.
    search_path = [str(Path(__file__).parents[3]), *filter(None, [os.environ.get("PYTHONPATH")])]
    with tempfile.TemporaryFile() as errors:
        worker = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "lidc_agent.client.conda.worker"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=errors,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(search_path)},
            limit=_MAX_MESSAGE_BYTES,
        )
        try:
            assert worker.stdin and worker.stdout
            worker.stdin.write(msgspec.json.encode(order))
            worker.stdin.close()
            if lock := await _follow(worker.stdout, display):
                return lock
        except asyncio.CancelledError:
            with suppress(ProcessLookupError):
                worker.kill()
            raise
        finally:
            await worker.wait()
        errors.seek(0)
        last_words = errors.read().decode(errors="replace").strip().splitlines()[-1:]
    cause = without_secrets(last_words[0]) if last_words else f"it ended with status {worker.returncode}"
    raise LidcError(f"the conda solver failed: {cause}")


async def _follow(messages: asyncio.StreamReader, display: Display) -> Lock | None:
    with ExitStack() as bars:
        bar = None
        async for line in messages:
            match msgspec.json.decode(line, type=Progress | Done | Failed):
                case Progress(done_bytes, total_bytes):
                    if bar is None:
                        size = f" ({format_size(total_bytes)})" if total_bytes > done_bytes else ""
                        display.note(f"Downloading its packages{size}.")
                        bar = bars.enter_context(display.bar("downloading packages"))
                    bar.done, bar.total = done_bytes, total_bytes
                case Done(lock):
                    return lock
                case Failed(reason):
                    raise ManyLines(reason.splitlines())
    return None
