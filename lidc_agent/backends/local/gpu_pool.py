"""Assigns this machine's GPUs to jobs.

An attempt's GPUs are listed in a file in its workspace, from before its launch until its processes are gone. The
files are the only record, so a restarted agent respects them even before it has taken its jobs up again.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from lidc_agent.backends.interface import Workspace

_HELD = "gpus"


class GpuPool:
    def __init__(self, most: int) -> None:
        """Takes the first `most` of the GPUs that the agent's own environment lets it see."""
        uuids = _nvidia_uuids() if most else []
        self._variables = _variables(has_nvidia=bool(uuids))
        listed = next((os.environ[name] for name in self._variables if name in os.environ), None)
        if listed is None:
            names = [str(index) for index in range(len(uuids) or most)]
        else:
            # As in CUDA, an entry that names no GPU ends the list.
            names = list(takewhile(bool, (_name_of(entry.strip(), uuids) for entry in listed.split(","))))
        self.names = tuple(dict.fromkeys(names))[:most]

    def assign(self, workspace: Workspace, count: int) -> Mapping[str, str] | None:
        """The variables that name the attempt's GPUs, or None if too few are free."""
        held: set[str] = set()
        for other in workspace.root.parent.iterdir():
            with suppress(FileNotFoundError, NotADirectoryError):
                held.update((other / _HELD).read_text().split(","))
        free = [name for name in self.names if name not in held]
        if len(free) < count:
            return None
        chosen = ",".join(free[:count])
        (workspace.root / _HELD).write_text(chosen)
        return dict.fromkeys(self._variables, chosen)

    def release(self, workspace: Workspace) -> None:
        # If this fails, the file goes with the workspace.
        with suppress(OSError):
            os.unlink(f"{workspace.root}/{_HELD}")


def _variables(has_nvidia: bool) -> tuple[str, ...]:
    """ROCm applies CUDA's variable to what its own has left, so the two must not both be set."""
    if has_nvidia:
        return ("CUDA_VISIBLE_DEVICES",)
    if not os.path.exists("/dev/kfd"):
        return "CUDA_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"
    choices = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
    return (next((name for name in choices if name in os.environ), choices[0]),)


def _name_of(entry: str, uuids: list[str]) -> str:
    """A GPU's index if it has one, so that it keeps its name however the agent's list spells it. Empty if unknown."""
    if entry.isdecimal():
        return str(int(entry)) if not uuids or int(entry) < len(uuids) else ""
    if uuids and entry.startswith("GPU-"):
        matches = [index for index, uuid in enumerate(uuids) if uuid.startswith(entry)]
        return str(matches[0]) if len(matches) == 1 else ""
    return entry if entry.startswith(("GPU-", "MIG-")) else ""


def _nvidia_uuids() -> list[str]:
    """Of the GPUs that this process may use, in the order in which gpus.sh numbers them."""
    uuids = []
    for path in sorted(Path("/proc/driver/nvidia/gpus").glob("*/information")):
        lines = (line.partition(":") for line in path.read_text(errors="replace").splitlines())
        facts = {key: value.strip() for key, _, value in lines}
        if facts.get("GPU Excluded") != "Yes" and os.access(
            f"/dev/nvidia{facts.get('Device Minor')}", os.R_OK
        ):
            uuids.append(facts.get("GPU UUID", ""))
    return uuids
