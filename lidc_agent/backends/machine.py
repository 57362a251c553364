"""Reads the architecture, system and free disk of the agent's own machine."""

import platform
import shutil
from pathlib import Path

from lidc_agent.units import MIB

_ARCH = {"x86_64": "X86_64", "amd64": "X86_64", "arm64": "aarch64", "i686": "INTEL"}


def attributes(machine: str = platform.machine(), system: str = platform.system()) -> dict[str, str]:
    return {"Arch": _ARCH.get(machine, machine), "OpSys": "MACOS" if system == "Darwin" else system.upper()}


def free_disk_mib(folder: Path) -> int:
    """The free space on the folder's disk. The folder need not exist yet."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return shutil.disk_usage(existing).free // MIB
