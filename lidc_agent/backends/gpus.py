"""Holds a job to its own GPUs, for the local and Slurm backends.

Slurm chooses a job's GPUs only when it starts, and names them in variables such as CUDA_VISIBLE_DEVICES. The local
backend sets the same variables. gpus.sh then runs first on the job's node. It finds the device files of those GPUs,
adds them to the sandbox's command, and saves the variables so that they can be restored after the setup lines.
"""

from pathlib import Path
from typing import Literal

from lidc_agent.backends.environment import HOST_SHELL
from lidc_agent.backends.isolation import Mechanism

# Those by which CUDA, ROCm, OpenCL and oneAPI choose their devices. gpus.sh has the same list.
VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
)
# For a job that asked for no GPU.
NONE_VISIBLE = {"CUDA_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": ""}
# gpus.sh replaces this word of a bwrap command with the job's devices.
OWN_DEVICES = "--own-gpus"

_SCRIPT = Path(__file__).with_name("gpus.sh").read_text()
_RESTORE = 'eval "$LIDC_GPUS"'
_COVER_OTHERS = """\
[ -z "$LIDC_GPU_MOUNTS" ] || export APPTAINER_MOUNT="${APPTAINER_MOUNT:+$APPTAINER_MOUNT
}$LIDC_GPU_MOUNTS"
"""


def confining_words(mechanism: Mechanism | Literal["apptainer"], cover: str = "") -> list[str]:
    """The prefix of a GPU job's whole command, sandbox included."""
    return [HOST_SHELL, "-c", _SCRIPT, "lidc-gpus", mechanism, cover]


def restoring_lines(has_gpus: bool, in_apptainer: bool) -> str:
    """Shell lines that undo whatever a login profile, a setup line or an app's `env` did to the job's GPUs."""
    if has_gpus:
        return f"{_RESTORE}\n{_COVER_OTHERS}" if in_apptainer else _RESTORE
    prefixes = ("", "APPTAINERENV_") if in_apptainer else ("",)
    return "export " + " ".join(f"{prefix}{name}=" for prefix in prefixes for name in NONE_VISIBLE)


def every_device() -> list[str]:
    """The files of all this machine's GPUs."""
    patterns = ("nvidia*", "kfd", "dri", "dxg")
    return sorted(str(path) for pattern in patterns for path in Path("/dev").glob(pattern))
