"""Checks of a folder by itself: its files, its keys and its disks."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing

from lidc_agent.agent.profile import base_profile
from lidc_agent.agent.watched import toml_files
from lidc_agent.backends.interface import Finding
from lidc_agent.backends.machine import free_disk_mib
from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder
from lidc_agent.matching.policyfile import read_policy
from lidc_agent.protocol.identity import Role
from lidc_agent.trust.chain import format_time, verify_chain
from lidc_agent.units import MIB, format_size

EXPIRY_WARNING_S = 30 * 86400
LITTLE_DISK_MIB = 1024
_ROLES: tuple[Role, ...] = ("agent", "user", "issuer", "root")


def settings(folder: Folder) -> Iterator[Finding]:
    base_profile(folder)
    problems = []
    for path in toml_files(folder.policies):
        try:
            read_policy(path, folder.keystore.identity("agent").principal.org)
        except LidcError as error:
            problems.append(Finding("policies", "problem", str(error)))
    yield from problems or [Finding("settings", "ok", "lidc.toml and the policies have no mistakes")]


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
        with closing(folder.database()) as database:
            if (verdict := database.value("PRAGMA quick_check")) != "ok":
                raise LidcError(f"the database in {folder.state} is damaged ({verdict}); restore it")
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
