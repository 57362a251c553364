"""The process that solves an environment and downloads its packages. It reads an order, and prints messages.

py-rattler is slow to import, and can crash an interpreter that is shutting down. So it gets a process of its own, which
never shuts down in the usual way, and the client goes by its last message and not by its exit status.
"""

import asyncio
import hashlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit
from urllib.request import url2pathname

import msgspec
import rattler
from rattler.package_streaming import download_to_writer

from lidc_agent.client.conda import solver
from lidc_agent.client.conda.lock import Lock, Package, without_secrets
from lidc_agent.client.conda.messages import Done, Failed, Order, Progress, cached_file
from lidc_agent.errors import LidcError
from lidc_agent.host.tasks import for_each

DOWNLOADS_AT_ONCE = 8
ABANDONED_AFTER_S = 7 * 86400
PROGRESS_EVERY_BYTES = 2**18


class Downloads:
    """Fills the cache, in which a file appears only once it is whole and has the right hash."""

    def __init__(self, cache: Path, client: rattler.Client) -> None:
        self._cache = cache
        self._client = client
        self._done_bytes = self._told_bytes = self._total_bytes = 0

    async def fetch(self, packages: Sequence[Package]) -> tuple[Package, ...]:
        """Returns the packages, each with its SHA-256."""
        found = {one: one for one in packages if one.sha256 and cached_file(self._cache, one).exists()}
        missing = [one for one in packages if one not in found]
        self._total_bytes += sum(one.size_bytes for one in missing)

        async def fetch_one(package: Package) -> None:
            try:
                found[package] = await self._download(package)
            except (OSError, RuntimeError, ValueError) as error:
                raise LidcError(f"cannot download {package.url}: {error}") from None

        await for_each(missing, fetch_one, DOWNLOADS_AT_ONCE)
        return tuple(found[one] for one in packages)

    async def _download(self, package: Package) -> Package:
        sha256, md5 = hashlib.sha256(), hashlib.md5(usedforsecurity=False)
        with tempfile.TemporaryDirectory(dir=self._cache, prefix="partial-") as folder:
            with open(partial_file := Path(folder, "file"), "wb") as file:

                def write(chunk: bytes) -> int:
                    sha256.update(chunk)
                    md5.update(chunk)
                    self._count(len(chunk), is_expected=package.size_bytes > 0)
                    return file.write(chunk)

                await self._read(package.url, write)
                file.flush()
                os.fsync(file.fileno())
            if package.sha256 not in ("", sha256.hexdigest()) or package.md5 not in ("", md5.hexdigest()):
                raise LidcError(
                    f"{package.url} does not have the hash that is listed for it, so it was not used"
                )
            fetched = Package(package.url, sha256.hexdigest())
            target = cached_file(self._cache, fetched)
            target.parent.mkdir(parents=True, exist_ok=True)
            partial_file.replace(target)
        return fetched

    async def _read(self, url: str, write: Callable[[bytes], int]) -> None:
        if not url.startswith("file:"):
            await download_to_writer(self._client, url, SimpleNamespace(write=write))
            return
        with open(url2pathname(urlsplit(url).path), "rb") as file:
            for chunk in iter(partial(file.read, 2**20), b""):
                write(chunk)

    def _count(self, size_bytes: int, is_expected: bool) -> None:
        self._done_bytes += size_bytes
        self._total_bytes += 0 if is_expected else size_bytes
        if not self._told_bytes or self._done_bytes - self._told_bytes >= PROGRESS_EVERY_BYTES:
            self._told_bytes = self._done_bytes
            _send(Progress(self._done_bytes, self._total_bytes))


async def carry_out(order: Order) -> Lock:
    cache, wanted, client = Path(order.cache), order.wanted, rattler.Client.default_client()
    _remove_abandoned(cache)
    downloads = Downloads(cache, client)
    if order.lock:
        lock = order.lock
        return Lock(
            lock.platform,
            await downloads.fetch(lock.packages),
            await downloads.fetch(lock.wheels),
            lock.variables,
        )
    assert wanted
    records = await solver.solve(wanted, order.target, cache, client)
    if not records:
        raise LidcError("--conda names no package that can be installed")
    packages = await downloads.fetch([_package_of(record) for record in records])
    if not wanted.pip:
        return Lock(order.target.platform, packages, (), wanted.variables)

    from lidc_agent.client.conda import wheels

    [python] = (record for record in records if record.name.normalized == "python")
    installed = [
        one for package in packages for one in await wheels.installed_by(cached_file(cache, package))
    ]
    free_threaded = str(python.build).endswith("t")
    chosen = wheels.resolve(wanted, order.target, str(python.version), free_threaded, installed, cache)
    return Lock(order.target.platform, packages, await downloads.fetch(chosen), wanted.variables)


def _remove_abandoned(cache: Path) -> None:
    """An interrupted download or upload leaves its folder."""
    for folder in cache.glob("partial-*"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > ABANDONED_AFTER_S:
                shutil.rmtree(folder)


def _package_of(record: rattler.RepoDataRecord) -> Package:
    sha256 = (record.sha256 or b"").hex()
    return Package(record.url, sha256, "" if sha256 else (record.md5 or b"").hex(), record.size or 0)


def _send(message: Progress | Done | Failed) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(message) + b"\n")
    sys.stdout.buffer.flush()


def main() -> None:
    order = msgspec.json.decode(sys.stdin.buffer.read(), type=Order)
    try:
        _send(Done(asyncio.run(carry_out(order))))
    except (LidcError, OSError) as error:
        _send(Failed(without_secrets(str(error))))
    os._exit(0)


if __name__ == "__main__":
    main()
