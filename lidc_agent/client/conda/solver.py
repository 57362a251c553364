"""Solves an environment's conda packages for a platform that need not be this machine's. Only the worker imports it."""

import re
import textwrap
from collections.abc import Sequence
from pathlib import Path

import rattler
from rattler import exceptions

from lidc_agent.client.conda.messages import Target
from lidc_agent.client.conda.specs import Wanted
from lidc_agent.errors import LidcError

_DEFAULTS = ("https://repo.anaconda.com/pkgs/main", "https://repo.anaconda.com/pkgs/r")
# The kernel of the oldest systems that have glibc 2.28.
_LINUX = "4.18"
_MAX_REASON_LINES = 30


async def solve(
    wanted: Wanted, target: Target, cache: Path, client: rattler.Client
) -> list[rattler.RepoDataRecord]:
    """The packages in the order in which they are installed."""
    specs = [_spec(text) for text in (*wanted.specs, *(("python", "pip") if wanted.pip else ()))]
    first, further = _channels(wanted)
    gateway = rattler.Gateway(cache / "repodata", client=client)
    config = rattler.ChannelConfig(wanted.channel_alias) if wanted.channel_alias else rattler.ChannelConfig()
    # Like conda, take a package from a later channel only if the earlier ones cannot give a solution.
    trials = [(first, rattler.ChannelPriority.Strict)]
    if further:
        trials.append(([*first, *further], rattler.ChannelPriority.Strict))
    if len(first) + len(further) > 1:
        trials.append(([*first, *further], rattler.ChannelPriority.Disabled))
    refusal = ""
    for channels, priority in trials:
        try:
            records = await rattler.solve(
                [rattler.Channel(name, config) for name in channels],
                specs,
                gateway,
                [rattler.Subdir(target.platform), rattler.Subdir("noarch")],
                virtual_packages=_virtual_packages(target),
                channel_priority=priority,
                add_pip_as_python_dependency=True,
            )
        except exceptions.SolverError as error:
            refusal = _refusal(str(error), wanted, target, channels)
        except (exceptions.GatewayError, exceptions.InvalidChannelError) as error:
            raise LidcError(f"{refusal}\ncannot read a conda channel: {error}".strip()) from None
        else:
            by_name = {record.name.normalized: record for record in records}
            ordered = rattler.PackageRecord.sort_topologically([by_name[name] for name in sorted(by_name)])
            return [by_name[record.name.normalized] for record in ordered]
    raise LidcError(refusal)


def _spec(text: str) -> rattler.MatchSpec:
    try:
        return rattler.MatchSpec(text.removeprefix("defaults::"))
    except (exceptions.InvalidMatchSpecError, exceptions.PackageNameMatcherParseError) as error:
        raise LidcError(f"{text!r} is not a conda package, such as samtools=1.21: {error}") from None


def _channels(wanted: Wanted) -> tuple[list[str], list[str]]:
    """Those to solve with, and those that are read only if the first are not enough."""
    listed = [name for name in wanted.channels if name != "nodefaults"]
    in_specs = [re.sub(r"/(noarch|linux-\w+)\Z", "", s.partition("::")[0]) for s in wanted.specs if "::" in s]
    names = list(dict.fromkeys([*(listed or ["conda-forge"]), *in_specs]))
    further = [] if listed or "bioconda" in names else ["bioconda"]
    if len(names) > 1 and names[-1] == "defaults" and "defaults" not in in_specs:
        further += [names.pop()]

    def expanded(channels: list[str]) -> list[str]:
        return [url for name in channels for url in (_DEFAULTS if name == "defaults" else (name,))]

    return expanded(names), expanded(further)


def _virtual_packages(target: Target) -> list[rattler.GenericVirtualPackage]:
    """Nothing here comes from this machine, which may be a Mac."""

    given = [
        ("__unix", "0", "0"),
        ("__linux", _LINUX, "0"),
        ("__glibc", target.glibc, "0"),
        ("__cuda", target.cuda, "0"),
        ("__archspec", "1", target.processor),
    ]
    return [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString(build)
        )
        for name, version, build in given
        if version
    ]


def _refusal(reason: str, wanted: Wanted, target: Target, channels: Sequence[str]) -> str:
    lines = reason.removeprefix("Cannot solve the request because of:").strip().splitlines()
    if len(lines) > _MAX_REASON_LINES:
        lines[_MAX_REASON_LINES - 10 : -10] = ["..."]
    shown = [line if len(line) <= 300 else f"{line[:200]} ... {line[-95:]}" for line in lines]
    text = [f"the conda environment cannot be solved for {target.platform} from {', '.join(channels)}:"]
    text.append(textwrap.indent("\n".join(shown), "    "))
    if sum(bool(re.fullmatch(r"[^=]+=[^=]+=[^=]+", spec)) for spec in wanted.specs) > 2:
        text.append(
            "It names exact builds, which exist for one platform only. If it was exported on another, "
            "export it again with `conda env export --from-history`."
        )
    if "__glibc" in reason:
        text.append(
            f"We assume glibc {target.glibc}. If the cluster has a newer one, set CONDA_OVERRIDE_GLIBC."
        )
    if "__cuda" in reason:
        text.append(
            f"We assume a driver for CUDA {target.cuda}. If the cluster has another, set CONDA_OVERRIDE_CUDA."
            if target.cuda
            else "It needs CUDA, so ask for a GPU with --gpu 1."
        )
    return "\n".join(text)
