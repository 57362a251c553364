"""Finds out, by trying them, which ways to isolate a job work on this machine."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from lidc_agent.backends.interface import Finding
from lidc_agent.backends.local import landlock
from lidc_agent.protocol.identity import Principal

Setting = Literal["auto", "bubblewrap", "none"]
Mechanism = Literal["bubblewrap", "landlock", "none"]

TRIAL_TIMEOUT_S = 30.0
# Root needs no capability to change the kernel's settings, and some of them name programs that the kernel runs.
_KERNEL_SETTINGS = ("--ro-bind", "/proc/sys", "/proc/sys") if os.geteuid() == 0 else ()
PROC_AND_DEV = ("--proc", "/proc", *_KERNEL_SETTINGS, "--dev", "/dev")
_NOT_INSTALLED = "bubblewrap is not installed"
_NOTHING = ["/bin/sh", "-c", ":"]


@dataclass(frozen=True)
class Isolation:
    setting: Setting = "none"
    mechanism: Mechanism = "none"
    # Why bubblewrap does not work on this machine, if it was wanted.
    obstacle: str = ""
    # The user whose key is in the agent's folder. Her jobs need no isolation: she can read it all anyway.
    owner: Principal | None = None

    @property
    def is_owner_only(self) -> bool:
        return self.setting == "auto" and self.mechanism == "none"

    def describe(self) -> Finding:
        level: Literal["ok", "warning"] = "warning"
        if self.setting == "none":
            text = (
                "jobs are not isolated, and can read the agent's keys; "
                'to isolate them, set isolation = "auto" in lidc.toml'
            )
        elif self.is_owner_only:
            remedy = "install bubblewrap" if self.obstacle == _NOT_INSTALLED else "get bubblewrap to work"
            text = (
                f"jobs cannot be isolated ({self.obstacle}, and Landlock does not work), so "
                f"{f'only {self.owner}' if self.owner else 'nobody'} can run them; "
                f'{remedy} and restart the agent, or set isolation = "none" in lidc.toml'
            )
        elif self.mechanism == "landlock":
            level = "ok"
            text = f"jobs are isolated with Landlock; users' own code is not offered, because {self.obstacle}"
        elif self.obstacle:
            text = f"jobs run only where bubblewrap works, and on this machine {self.obstacle}"
        else:
            level, text = "ok", "jobs are isolated with bubblewrap"
        return Finding("isolation", level, text)


def detect(setting: Setting, owner: Principal | None = None) -> Isolation:
    """Blocks. Finding `bwrap` is not enough: many systems forbid the user namespaces that it needs."""
    if setting == "none":
        return Isolation(owner=owner)
    if not shutil.which("bwrap"):
        obstacle = _NOT_INSTALLED
    elif failure := _failure_of(trial("bubblewrap")):
        obstacle = f"bubblewrap fails with {failure!r}"
    else:
        obstacle = ""
    if setting == "bubblewrap" or not obstacle:
        return Isolation(setting, "bubblewrap", obstacle, owner)
    return Isolation(setting, "none" if _failure_of(trial("landlock")) else "landlock", obstacle, owner)


def trial(mechanism: Mechanism) -> list[str]:
    """A command that succeeds where the mechanism works."""
    if mechanism == "bubblewrap":
        return [*bubblewrap_words(network=False), "--ro-bind", "/", "/", *PROC_AND_DEV, *_NOTHING]
    if mechanism == "landlock":
        return [*landlock_words(landlock.Rules(readable=["/"])), *_NOTHING]
    return _NOTHING


def bubblewrap_words(network: bool) -> list[str]:
    # By its full path, since an app may set a PATH of its own.
    words = [shutil.which("bwrap") or "bwrap", "--unshare-all", "--cap-drop", "ALL", "--new-session"]
    return [*words, "--share-net"] if network else words


def landlock_words(rules: landlock.Rules) -> list[str]:
    """The prefix of a command that runs under Landlock. The program's path must be absolute."""
    binding = find_spec("landlockpy")
    assert binding and binding.origin
    libraries = str(Path(binding.origin).parent.parent)
    return [sys.executable, "-I", "-S", landlock.__file__, libraries, json.dumps(rules)]


def _failure_of(command: list[str]) -> str:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=TRIAL_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)[-200:]
    if done.returncode == 0:
        return ""
    last_line = "".join(done.stderr.strip().splitlines()[-1:])
    return last_line.partition(". ")[0][:200] or f"status {done.returncode}"
