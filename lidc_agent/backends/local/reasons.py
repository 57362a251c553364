"""From a supervisor's record to an outcome, with a reason that a scientist can act on."""

import os
import signal

from lidc_agent.backends.interface import Exit
from lidc_agent.backends.local.records import SETUP_NO_PROGRAM, Ending, Plan
from lidc_agent.units import MIB, format_duration, format_size


def explain(plan: Plan, ending: Ending) -> Exit:
    name = os.path.basename(plan.program)
    match ending.cause:
        case "exited":
            return _explain_status(name, ending.status)
        case "cancelled":
            return Exit("cancelled", "cancelled on request")
        case "memory":
            limit = format_size(plan.memory_mib * MIB)
            return Exit(
                "failed", f"killed for using more than its {limit} of memory; ask for more with --mem"
            )
        case "time":
            limit = format_duration(plan.runtime_s or 0)
            return Exit(
                "failed", f"killed for running past its time limit of {limit}; ask for more with --time"
            )
        case "setup":
            return Exit(
                "lost", f"{setup_failure(name, ending.detail, ending.status)}; tell the cluster's admin"
            )
        case "unstartable":
            return Exit("lost", f"{name} could not be started: {ending.detail}; tell the cluster's admin")
    return Exit("lost", "stopped from outside, as when the machine shuts down")


def setup_failure(name: str, step: str, status: int) -> str:
    """The line itself is left out: it is the site's own, and users read this."""
    if step == SETUP_NO_PROGRAM:
        return f"the program {name!r} was not found, or could not be started, after the app's setup lines"
    if step:
        return f"the app's setup line {step} ended with status {status}"
    return f"the login shell ended with status {status} before the app's setup lines"


def _explain_status(name: str, status: int) -> Exit:
    if status == 0:
        return Exit("succeeded", f"{name} finished", 0)
    if status > 0:
        return Exit("failed", f"{name} exited with status {status}; its log may say why", status)
    known = {number.value: number.name for number in signal.Signals}
    reason = f"{name} was killed by {known.get(-status, f'signal {-status}')}"
    if -status == signal.SIGKILL:
        reason += ", perhaps because the machine ran out of memory"
    else:
        reason += f" ({signal.strsignal(-status)})"
    return Exit("failed", reason, 128 - status)
