"""lidc.toml. Every key is optional; docs/admins.md explains them."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from msgspec import Meta

from lidc_agent.backends.options import KubernetesOptions, SlurmOptions, Table
from lidc_agent.folder.http import HttpOptions, check_http
from lidc_agent.folder.ndn import NdnOptions, check_ndn
from lidc_agent.folder.tes import TesOptions, check_tes
from lidc_agent.host.formats import steps_after
from lidc_agent.net.address import is_path, split_address
from lidc_agent.protocol.codec import Count
from lidc_agent.protocol.gossip import Addresses
from lidc_agent.protocol.identity import Label
from lidc_agent.tomlfile import TomlFile
from lidc_agent.units import parse_duration, parse_mib, parse_size


def _sandbox_to_isolation(data: dict[str, Any]) -> None:
    """The first `init` wrote `sandbox = false` without being asked, so only `true` is a choice."""
    if (
        isinstance(data.get("sandbox"), bool)
        and data.pop("sandbox")
        and data.get("isolation", "auto") == "auto"
    ):
        data["isolation"] = "bubblewrap"


# Migrations change the settings as read, and never the admin's file. A file with no `format` has format 1.
MIGRATIONS: tuple[Callable[[dict[str, Any]], None], ...] = (lambda first: None, _sandbox_to_isolation)
FORMAT = len(MIGRATIONS)
SHORTEST_KEEP_JOBS_S = 3600
_WITH_UNITS = (
    *(("resources", key, parse_mib) for key in ("mem", "disk")),
    *(("resources", key, parse_duration) for key in ("time", "default_time")),
    ("lake", "cache", parse_mib),
    *(("lake", key, parse_duration) for key in ("keep_results", "keep_jobs")),
    ("slurm", "poll", parse_duration),
    *(("kubernetes", f"{step}_timeout", parse_duration) for step in ("schedule", "pull", "start")),
)


class Offered(Table, frozen=True):
    """What the cluster offers to the overlay. What is left out is taken from the backend."""

    cpu: Count | None = None
    mem: str | None = None
    disk: str | None = None
    gpu: Count | None = None
    time: str | None = None
    # For a job that names no time. By default `time`, or else whatever the batch system gives.
    default_time: str | None = None

    @property
    def amounts(self) -> dict[str, int]:
        """By the field names of Resources."""
        sizes = {
            "memory_mib": self.mem and parse_mib(self.mem),
            "disk_mib": self.disk and parse_mib(self.disk),
        }
        return {
            key: n for key, n in (sizes | {"cpu": self.cpu, "gpu": self.gpu}).items() if isinstance(n, int)
        }

    @property
    def max_runtime_s(self) -> int | None:
        return parse_duration(self.time) if self.time else None

    @property
    def default_runtime_s(self) -> int | None:
        return parse_duration(self.default_time) if self.default_time else None


class Folders(Table, frozen=True):
    state: str = "state"
    lake: str = "lake"
    work: str = "work"


class LakeOptions(Table, frozen=True):
    # For copies of other agents' data. By default, a quarter of the lake's disk.
    cache: str | None = None
    # How long jobs' uploads, outputs and logs stay after their last use. By default, until they are removed.
    keep_results: str | None = None
    # How long the records of ended jobs stay. By default, for ever.
    keep_jobs: str | None = None
    # A job may be answered with the cached result of another user of this agent.
    share_results: bool = False
    # Any of our users may publish what lies under these, and so read it.
    in_place: tuple[str, ...] = ()

    @property
    def cache_bytes(self) -> int | None:
        return parse_size(self.cache) if self.cache else None

    @property
    def keep_jobs_s(self) -> int | None:
        return parse_duration(self.keep_jobs) if self.keep_jobs else None


class Login(Table, frozen=True):
    """Accounts in these Unix groups may use the agent through this socket, each as a user of its own."""

    socket: Annotated[str, Meta(max_length=100)]
    groups: Annotated[tuple[str, ...], Meta(min_length=1)]


class Settings(Table, frozen=True):
    format: Annotated[int, Meta(ge=1)] = FORMAT
    # Without it, the agent only dials out.
    listen: str | None = None
    # Where peers can reach `listen`. By default, this machine's own addresses.
    addresses: Addresses | None = None
    # In a user's folder: the agents to try, in order.
    agents: tuple[str, ...] = ()
    backend: Literal["local", "kubernetes", "slurm"] = "local"
    isolation: Literal["auto", "bubblewrap", "none"] = "auto"
    kubernetes: KubernetesOptions = KubernetesOptions()
    slurm: SlurmOptions = SlurmOptions()
    resources: Offered = Offered()
    folders: Folders = Folders()
    lake: LakeOptions = LakeOptions()
    http: HttpOptions = HttpOptions()
    tes: TesOptions = TesOptions()
    attributes: dict[str, Any] = {}
    # Such as Europe/Berlin. By default, the machine's.
    timezone: str | None = None
    login: Login | None = None
    ndn: NdnOptions = NdnOptions()
    # The cluster of our org that gets copies of our jobs: by its name, any, or none.
    standby: Label | bool = True


def read_settings(file: TomlFile) -> Settings:
    if isinstance(written := file.data.get("format", 1), int) and written > 0:
        for _, step in steps_after(written, MIGRATIONS, file.path):
            step(file.data)
    _sandbox_to_isolation(file.data)  # A script may still add `sandbox = true` to a new file.
    if "sandbox" in file.data:
        raise file.error('write isolation = "auto", "bubblewrap" or "none" in its place', "sandbox")
    settings = file.convert(Settings)
    for name in settings.attributes:
        if name in (*Settings.__struct_fields__, "sandbox"):
            raise file.error("this is a setting; move it above the first [table]", "attributes", name)
    if settings.listen is not None:
        with file.at("listen"):
            split_address(settings.listen)
    for key in ("addresses", "agents"):
        for index, address in enumerate(getattr(settings, key) or ()):
            with file.at(key, index):
                if not (key == "agents" and is_path(address)):
                    split_address(address)
    check_ndn(settings.ndn, file)
    if settings.login and not is_path(settings.login.socket):
        raise file.error("give its full path", "login", "socket")
    check_http(settings.http, file)
    check_tes(settings.tes, file)
    for index, root in enumerate(settings.lake.in_place):
        if not is_path(root):
            raise file.error("give its full path", "lake", "in_place", index)
    for table, key, parse in _WITH_UNITS:
        if (text := getattr(getattr(settings, table), key)) is not None:
            with file.at(table, key):
                parse(text)
    offered = settings.resources
    if offered.max_runtime_s and (offered.default_runtime_s or 0) > offered.max_runtime_s:
        raise file.error(f"it is longer than `time`, the cap of {offered.time}", "resources", "default_time")
    if settings.lake.keep_jobs_s is not None and settings.lake.keep_jobs_s < SHORTEST_KEEP_JOBS_S:
        raise file.error("give at least 1h, so that users can see how their jobs ended", "lake", "keep_jobs")
    for index, size in enumerate(settings.kubernetes.scales_to):
        with file.at("kubernetes", "scales_to", index, "mem"):
            parse_mib(size.mem)
    if settings.kubernetes.scales_to and not settings.kubernetes.queue:
        raise file.error(
            "a node comes only for a pod that waits, so set `queue` too", "kubernetes", "scales_to"
        )
    return settings
