"""Puts a conda environment in the lake, unless it is there already. An unchanged one costs two calls."""

import asyncio
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lidc_agent.client import datasets
from lidc_agent.client.conda import locking, specs
from lidc_agent.client.conda.lock import Lock
from lidc_agent.client.conda.specs import Source
from lidc_agent.client.progress import Display
from lidc_agent.client.session import Session
from lidc_agent.errors import LidcError, Unreachable, UsageError
from lidc_agent.lake import files
from lidc_agent.lake.steps import stepwise
from lidc_agent.protocol import conda
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.data import UPLOADS, DataName
from lidc_agent.protocol.lake import Selection
from lidc_agent.protocol.overview import OVERVIEW, Overview
from lidc_agent.units import format_size

_FILE_TIME = 10**9
Sources = Source | Sequence[Source]


@dataclass(frozen=True)
class Environment:
    """A locked conda environment in the lake."""

    # What `--conda`, `conda=` and HTTP take: `lake:…`.
    name: str
    platform: str
    # The text of its lock.
    lock: str


def as_list(sources: Sources) -> list[Source]:
    return [sources] if isinstance(sources, str | os.PathLike) else list(sources)


async def reference_to(session: Session, sources: Sources, platform: str | None, has_gpu: bool) -> str:
    """The value of a job's parameter `conda`."""
    given = as_list(sources)
    in_lake = [source for source in given if isinstance(source, str) and DataName.is_reference(source)]
    if not in_lake:
        return (await put(session, given, platform, has_gpu)).name
    if len(given) > 1:
        raise UsageError(f"{in_lake[0]} is a whole environment; give no other --conda with it")
    _check_platform(platform, conda.platform_named_by(in_lake[0]), in_lake[0])
    return in_lake[0]


async def put(
    session: Session,
    sources: Sources,
    platform: str | None = None,
    has_gpu: bool = False,
    folder: DataName | None = None,
    refresh: bool = False,
) -> Environment:
    """Without a `folder`, it is one of the user's uploads, named by its lock's digest."""
    if folder:
        folder.check_fit_for(session.me.principal)
    # Jobs that are submitted together wait for the first, and then find its work done.
    async with session.environments:
        usual = commonest_platform(await session.call_shared(OVERVIEW, Nothing()))
        lock = await lock_of(sources, platform, has_gpu, refresh, session.display, usual)
        user = session.me.principal
        path = folder.path if folder else f"{UPLOADS}/{user.name}/{lock.digest[:32]}"
        name = DataName(user.org.name, f"{path}/{conda.feature_of(lock.platform)}")
        if folder or refresh or not await _is_in_lake(session, name):
            await _upload(session, lock, name)
    return Environment(f"lake:{name.short}", lock.platform, lock.text)


async def lock_of(
    sources: Sources,
    platform: str | None,
    has_gpu: bool,
    refresh: bool,
    display: Display,
    usual_platform: str = conda.PLATFORMS[0],
) -> Lock:
    if platform not in (None, *conda.PLATFORMS):
        raise UsageError(f"a platform is one of {', '.join(conda.PLATFORMS)}, and not {platform!r}")
    described = await asyncio.to_thread(specs.read, as_list(sources))
    if isinstance(described, Lock):
        _check_platform(platform, described.platform, "the lock")
    return await locking.locked(
        described, locking.target_of(platform or usual_platform, has_gpu), display, refresh
    )


def commonest_platform(seen: Overview) -> str:
    """That of most clusters which may take the job. If there is none, the job's refusal will say what to do."""
    counts = Counter(
        feature
        for cluster in seen.clusters
        if cluster.cluster == seen.agent or (cluster.send and not cluster.shut and cluster.state != "left")
        if any(offer.runs_commands for offer in cluster.apps)
        for feature in cluster.features
    )
    return max(conda.PLATFORMS, key=lambda platform: counts[conda.feature_of(platform)])


def _check_platform(asked: str | None, found: str, what: str) -> None:
    if asked not in (None, found):
        raise UsageError(f"{what} is for {found}, and not for {asked}")


async def _is_in_lake(session: Session, name: DataName) -> bool:
    try:
        await datasets.locate(session, name)
    except Unreachable:
        raise
    except LidcError:
        return False
    return True


async def _upload(session: Session, lock: Lock, name: DataName) -> None:
    """The agent asks only for the packages that this user has not sent before."""
    packages = await locking.downloaded(lock, session.display)
    with tempfile.TemporaryDirectory(dir=locking.cache_folder(), prefix="partial-") as temporary:
        folder = Path(temporary, "conda packages")
        await asyncio.to_thread(_assemble, folder, lock, packages)
        listing = await stepwise(files.list_path(folder, Selection(include=("*",))))
        size = format_size(listing.size_bytes)
        session.display.note(
            f"Putting {len(packages):,} packages ({size}) in the lake, except those that it has."
        )
        await datasets.put(session, folder, name, listing)


def _assemble(folder: Path, lock: Lock, packages: Mapping[str, Path]) -> None:
    (folder / conda.PACKAGES).mkdir(parents=True)
    (folder / conda.LOCK).write_text(lock.text, encoding="utf-8", newline="\n")
    for file_name, path in packages.items():
        target = folder / conda.PACKAGES / file_name
        with suppress(OSError):
            os.link(path, target)
        if not target.exists():
            shutil.copyfile(path, target)
    # A runner can link a file into a build only if all who use it agree on its time.
    for path in (folder / conda.LOCK, *(folder / conda.PACKAGES).iterdir()):
        os.utime(path, (_FILE_TIME, _FILE_TIME))
