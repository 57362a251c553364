"""`lidc init`: sets up a folder for a new org, or for a cluster or a user that an org has invited."""

import getpass
import random
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import tomlkit

from lidc_agent.admin.shipped_apps import ShippedApps
from lidc_agent.apps.catalog import shipped
from lidc_agent.apps.definition import App, read_app
from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder
from lidc_agent.folder.settings import FORMAT
from lidc_agent.host.clock import Host
from lidc_agent.net.address import join_address, plain_address, split_address
from lidc_agent.protocol.identity import check_label
from lidc_agent.units import parse_mib

_CLUSTER_SETTINGS = """\
format = {format}
backend = {backend}
{isolation}
# Without `listen`, the agent only dials out. Behind NAT, say where peers can reach it:
# addresses = ["hpc.example.org:{port}"]
listen = {listen}

# What the overlay may use. What is left out is all that the backend has.
[resources]
{cpu}
{mem}
# time = "48h"

# Public facts for constraints, as in TARGET.Region == "EU".
[attributes]
# Region = "EU"
{table}"""
_ISOLATION = """\
# Keeps jobs from the agent's keys, each other and the network: "auto", "bubblewrap" or "none".
isolation = {}
"""
_TABLES = {
    "slurm": """
[slurm]
# partition = "compute"
# account = "overlay"
# qos = "normal"
# setup = ["module load blast"]
""",
    "kubernetes": """
[kubernetes]
# namespace = "lidc"
# Pods get their files through this claim, so its volume must be mounted here too, at the work folder.
claim = "lidc-lake"
""",
}


@dataclass(frozen=True)
class Choices:
    """What an admin may choose when a cluster's folder is made."""

    listen: str | None = None
    cpu: int | None = None
    mem: str | None = None
    backend: str = "local"
    isolation: str = "auto"
    nfd: str | None = None

    def settings_text(self) -> str:
        host, port = split_address(self.listen or "0.0.0.0:0")
        port = port or _free_port()
        if self.mem is not None:
            parse_mib(self.mem)
        return _CLUSTER_SETTINGS.format(
            format=FORMAT,
            backend=_toml(self.backend),
            isolation="" if self.backend == "kubernetes" else _ISOLATION.format(_toml(self.isolation)),
            table=_TABLES.get(self.backend, "")
            + (f"\n[ndn]\nnfd = {_toml(plain_address(self.nfd))}\n" if self.nfd else ""),
            port=port,
            listen=_toml(join_address(host, port)),
            cpu="# cpu = 16" if self.cpu is None else f"cpu = {self.cpu}",
            mem='# mem = "64GiB"' if self.mem is None else f"mem = {_toml(self.mem)}",
        )


def check_unused(folder: Folder) -> None:
    """Refuse a folder that has settings. They are written last, so an interrupted set-up can be run again."""
    if folder.settings_path.exists():
        raise LidcError(
            f"{folder.root} is already set up; for another agent or user, name a new folder with --dir"
        )


def account_name() -> str:
    """The first user is named after the account that sets the cluster up."""
    try:
        name = getpass.getuser()
    except (KeyError, OSError):
        name = ""
    return re.sub(r"[^A-Za-z0-9._-]", "-", name).lstrip("._-")[:63] or "admin"


def create_org(folder: Folder, org: str, cluster: str, user: str, choices: Choices, host: Host) -> None:
    check_unused(folder)
    check_label(org, "an org")
    check_label(cluster, "a cluster")
    settings = choices.settings_text()
    if folder.keystore.has("agent") and folder.keystore.identity("agent").principal.org.name != org:
        raise LidcError(
            f"{folder.keystore.folder} holds the keys of another org; name a new folder with --dir"
        )
    folder.keystore.found_org(org, cluster, user, host)
    write_cluster_settings(folder, settings)


def write_cluster_settings(folder: Folder, text: str) -> None:
    folder.apps.mkdir(exist_ok=True)
    folder.policies.mkdir(exist_ok=True)
    folder.storage.write(folder.settings_path, text.encode(), 0o644)


def write_user_settings(folder: Folder, agents: tuple[str, ...]) -> None:
    text = tomlkit.dumps({"format": FORMAT, "agents": list(agents)})
    folder.storage.write(folder.settings_path, text.encode(), 0o644)


def enable_shipped_apps(folder: Folder, why_not: Callable[[App], str | None]) -> dict[str, str | None]:
    """Copy in the shipped apps that can run here. Returns each app's name, with why not if it cannot."""
    found = {}
    for path in shipped():
        app = read_app(path)
        if app.offer.user_code:
            continue
        found[app.offer.name] = why_not(app)
        if found[app.offer.name] is None and not (folder.apps / path.name).exists():
            ShippedApps(folder).remember(app.offer.name)
            folder.storage.write(folder.apps / path.name, path.read_bytes(), 0o644)
    return found


def _toml(text: str) -> str:
    return tomlkit.string(text).as_string()


def _free_port() -> int:
    """Choose a port now, so that several agents can be set up on one machine before any of them starts.

    It is below Linux's range for outgoing connections, so none of those can take it in the meantime.
    """
    for port in random.sample(range(20000, 32000), 100):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("", port))
            return port
    raise LidcError("found no free port; choose one with --listen HOST:PORT")
