"""Turns a supervisor's record of how a job ended into an `Exit`."""

import os
from dataclasses import replace
from pathlib import Path

from lidc_agent.backends import endings
from lidc_agent.backends.interface import Exit, Used
from lidc_agent.backends.local.records import Ending, JobSpec


def explain(spec: JobSpec, ending: Ending) -> Exit:
    ended = replace(_outcome(spec, ending), used=Used(ending.peak_memory_bytes, ending.cpu_seconds))
    return endings.in_sandbox(ended, Path(spec.log), spec.names_unseen_path) if spec.sandboxed else ended


def _outcome(spec: JobSpec, ending: Ending) -> Exit:
    match ending.cause:
        case "exited":
            return endings.exited(spec.program, ending.status, ending.detail)
        case "cancelled":
            return endings.CANCELLED
        case "memory":
            return endings.out_of_memory(spec.memory_mib)
        case "time":
            return endings.out_of_time(spec.runtime_s)
        case "setup":
            return endings.for_the_admin(endings.setup_failure(spec.program, ending.detail, ending.status))
        case "unstartable":
            return endings.for_the_admin(
                f"{os.path.basename(spec.program)} could not be started: {ending.detail}"
            )
    return Exit("lost", "stopped from outside, as when the machine shuts down")
