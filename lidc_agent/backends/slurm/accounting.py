"""Reads the agent's associations and the QOS from sacctmgr, with their limits on a single job."""

import os
import pwd
from collections.abc import Mapping
from dataclasses import dataclass, field

from lidc_agent.backends.slurm import commands
from lidc_agent.backends.slurm.commands import names, seconds
from lidc_agent.units import parse_mib

# By kind and TRES, as in ("MaxTRES", "cpu"). Memory is in MiB, and ("MaxWall", "") in seconds.
JobLimits = Mapping[tuple[str, str], int]
# Those for a user or a group also bound each single job.
PER_JOB = ("MaxTRES", "MaxTRESPerUser", "MaxTRESPerAccount", "GrpTRES")
_OF_ASSOCIATION = ("MaxWall", "MaxTRES", "MaxTRESPerNode", "GrpTRES")
_OF_QOS = (*_OF_ASSOCIATION, "MaxTRESPerUser", "MaxTRESPerAccount", "MinTRES")


@dataclass(frozen=True)
class Qos:
    limits: JobLimits = field(default_factory=dict)
    flags: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Association:
    qoses: frozenset[str] = frozenset()
    default_qos: str = ""
    limits: JobLimits = field(default_factory=dict)


@dataclass(frozen=True)
class Accounting:
    default_account: str
    # By account and partition. An empty partition stands for all.
    associations: Mapping[tuple[str, str], Association]
    qoses: Mapping[str, Qos]
    parents: Mapping[str, str]

    def lineage(self, account: str) -> frozenset[str]:
        """The account and all those above it."""
        found: set[str] = set()
        while account and account not in found:
            found.add(account)
            account = self.parents.get(account, "")
        return frozenset(found)


async def read(cluster: str) -> Accounting:
    user, here = pwd.getpwuid(os.getuid()).pw_name, f"cluster={cluster}"
    ours = await _show(
        "assoc", here, f"user={user}", columns=("Account", "Partition", "QOS", "DefaultQOS", *_OF_ASSOCIATION)
    )
    qoses = await _show("qos", columns=("Name", "Flags", *_OF_QOS))
    default = await _show("user", user, here, columns=("DefaultAccount",))
    accounts = await _show("assoc", here, "user=", columns=("Account", "ParentName"))
    return Accounting(
        default[0]["DefaultAccount"] if default else "",
        {
            (row["Account"], row["Partition"]): Association(
                names(row["QOS"]), row["DefaultQOS"], _limits(row)
            )
            for row in ours
        },
        {row["Name"]: Qos(_limits(row), names(row["Flags"])) for row in qoses},
        {row["Account"]: row["ParentName"] for row in accounts if row["ParentName"]},
    )


async def _show(*what: str, columns: tuple[str, ...]) -> list[dict[str, str]]:
    out = await commands.run(
        "sacctmgr", "--noheader", "--parsable2", "show", *what, f"format={','.join(columns)}"
    )
    rows = (line.lower().split("|") for line in out.splitlines())
    return [dict(zip(columns, row, strict=True)) for row in rows if len(row) == len(columns)]


def _limits(row: Mapping[str, str]) -> JobLimits:
    limits = {("MaxWall", ""): wall_s} if (wall_s := seconds(row["MaxWall"])) else {}
    for kind in _OF_QOS:
        for tres, _, amount in (item.partition("=") for item in row.get(kind, "").split(",")):
            if tres == "mem":
                limits[kind, tres] = int(amount) if amount.isdecimal() else parse_mib(amount)
            elif amount.isdecimal():
                limits[kind, tres] = int(amount)
    return limits
