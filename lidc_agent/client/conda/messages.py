"""The messages between the client and its worker process, each a line of JSON."""

from pathlib import Path

from msgspec import Struct

from lidc_agent.client.conda.lock import Lock, Package
from lidc_agent.client.conda.specs import Wanted


class Target(Struct, frozen=True):
    """What the solver may assume about the machine that runs the job."""

    platform: str
    glibc: str
    # Empty for a job without a GPU.
    cuda: str

    @property
    def processor(self) -> str:
        return "x86_64" if self.platform == "linux-64" else self.platform.removeprefix("linux-")


class Order(Struct, frozen=True):
    """Solve `wanted`, or take `lock` as it is. Then download what `cache` lacks."""

    cache: str
    target: Target
    wanted: Wanted | None = None
    lock: Lock | None = None


class Progress(Struct, frozen=True, tag=True):
    done_bytes: int
    total_bytes: int


class Done(Struct, frozen=True, tag=True):
    lock: Lock


class Failed(Struct, frozen=True, tag=True):
    reason: str


def cached_file(cache: Path, package: Package) -> Path:
    """Where the worker leaves a package."""
    return cache / "packages" / package.sha256 / package.file_name
