"""Checks of a folder by itself: its files, its keys, its disks and its port."""

import os
import socket
import tempfile
from collections.abc import Iterator

from lidc_agent.admin.membership import stored_view
from lidc_agent.agent import login
from lidc_agent.backends.interface import Finding
from lidc_agent.backends.machine import free_disk_mib
from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder
from lidc_agent.folder.profile import base_profile
from lidc_agent.folder.settings_changes import changed_keys, flattened, is_reloadable
from lidc_agent.folder.watched import toml_files
from lidc_agent.host.clock import Host
from lidc_agent.matching.policyfile import read_policy
from lidc_agent.net.address import split_address
from lidc_agent.protocol.identity import Role
from lidc_agent.trust.chain import format_time, verify_chain
from lidc_agent.units import MIB, format_size

EXPIRY_WARNING_S = 30 * 86400
LITTLE_DISK_MIB = 1024
_ROLES: tuple[Role, ...] = ("agent", "user", "issuer", "root")


def settings(folder: Folder) -> Iterator[Finding]:
    base_profile(folder)
    login.check_settings(folder)
    problems = []
    for path in toml_files(folder.policies):
        try:
            read_policy(path, folder.keystore.identity("agent").principal.org)
        except LidcError as error:
            problems.append(Finding("policies", "problem", str(error)))
    yield from problems or [Finding("settings", "ok", "lidc.toml and the policies have no mistakes")]
    in_force = folder.last_settings if folder.agent_is_running() else None
    if in_force and (keys := changed_keys(in_force, flattened(folder.settings))):
        step = (
            "reload it with SIGHUP or `systemctl reload`" if all(map(is_reloadable, keys)) else "restart it"
        )
        yield Finding("settings", "warning", f"not in force in the running agent: {', '.join(keys)}; {step}")


def certificates(folder: Folder, now: float) -> Iterator[Finding]:
    ends = []
    for role in filter(folder.keystore.has, _ROLES):
        try:
            identity = verify_chain(folder.keystore.credential(role).identity.certs)
            identity.check_valid(now)
            ends.append((identity.not_after, role))
        except LidcError as error:
            yield Finding("certificates", "problem", str(error))
            return
    if not ends:
        yield Finding(
            "certificates", "problem", f"{folder.keystore.folder} has no keys; restore it, or join again"
        )
        return
    end, role = min(ends)
    if end - now < EXPIRY_WARNING_S:
        yield Finding(
            "certificates",
            "warning",
            f"the {role}'s ends at {format_time(end)}; renewal is not working: see keys/README.md",
        )
    else:
        yield Finding("certificates", "ok", f"valid until {format_time(end)}, and the keys are private")


def storage(folder: Folder) -> Iterator[Finding]:
    found = []
    try:
        folder.database().close()
        folder.check_pages(thorough=True)
    except (LidcError, OSError) as error:
        found.append(Finding("storage", "problem", str(error)))
    for name, path in (("state", folder.state), ("lake", folder.lake), ("work", folder.work)):
        try:
            tempfile.TemporaryFile(dir=next(p for p in (path, *path.parents) if p.exists())).close()
        except OSError as error:
            advice = f"give it to this account, or move `{name}` under [folders]"
            found.append(Finding("storage", "problem", f"cannot write to {path}: {error.strerror}; {advice}"))
            continue
        if (free_mib := free_disk_mib(path)) < LITTLE_DISK_MIB:
            advice = f"free some, or move `{name}` under [folders]"
            found.append(
                Finding("storage", "warning", f"{path} has {format_size(free_mib * MIB)} free; {advice}")
            )
    if found:
        yield from found
    else:
        yield Finding(
            "storage",
            "ok",
            f"writable, with {format_size(free_disk_mib(folder.lake) * MIB)} free",
        )
    if os.getuid() == 0 and folder.settings.backend != "kubernetes":
        yield Finding(
            "rights", "warning", "the agent runs as root, and so do its jobs; give it an account of its own"
        )


def port(folder: Folder) -> Iterator[Finding]:
    """Check that a stopped agent's port is free. We bind but do not listen, so an agent can still start meanwhile."""
    if listen := folder.settings.listen:
        host, number = split_address(listen)
        try:
            with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind((host, number))
        except OSError as error:
            cause = str(error.strerror).lower()
            yield Finding(
                "port", "problem", f"cannot listen on {listen}: {cause}; change `listen` in lidc.toml"
            )


def standbys(folder: Folder, host: Host) -> Iterator[Finding]:
    """Check our standby, and this cluster as the standby of others. A standby needs an issuing key to take over."""
    view = stored_view(folder, host)
    ours = {p.name: c for p, c in view.clusters.items() if p.org == view.org and not view.has_gone(p)}
    others = sorted(ours.keys() - {view.me.name}, key=lambda name: (not ours[name].profile.issuer, name))
    for home in ours.values():
        # The choice is made with the first job.
        coming = others if home.principal == view.me and folder.settings.standby is True else []
        standby = ours.get(home.profile.standby or next(iter(coming), ""))
        if standby and not standby.profile.issuer and view.me in (home.principal, standby.principal):
            yield Finding(
                "standby",
                "warning",
                f"{standby.principal} has no issuing key, so it could not take over the jobs of {home.principal}; "
                "run `lidc keys issue --root FILE` there",
            )
