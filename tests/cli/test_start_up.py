"""The commands that people type most load only what they use, which is most of their time."""

import os
import pkgutil
import re
import subprocess
import sys

from lidc_agent import cli


def imported(site, *words):
    """By the interpreter's own account. With -S, it leaves out what other packages' `.pth` files load."""
    command = [sys.executable, "-S", "-X", "importtime", "-m", "lidc_agent", *words]
    env = site.env | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    return set(re.findall(r"\| +(\S+)$", done.stderr, re.MULTILINE))


def among(modules, *packages):
    return {name for name in modules for package in packages if f"{name}.".startswith(f"{package}.")}


def test_help_loads_no_command(sites):
    modules = imported(sites.folder("none"), "--help")
    assert among(modules, "lidc_agent", "asyncio", "json") == {
        "lidc_agent",
        "lidc_agent.cli",
        "lidc_agent.cli.output",
        "lidc_agent.errors",
    }


def test_each_commands_module_can_be_the_first_that_is_imported():
    """Most tests fork from a process that has them all, which would hide a cycle of imports."""
    for module in pkgutil.iter_modules(cli.__path__):
        subprocess.run([sys.executable, "-c", f"import lidc_agent.cli.{module.name}"], check=True)


def test_status_loads_nothing_for_data_placement_or_completion(partners):
    a, _ = partners
    modules = imported(a, "status", a.lidc("submit", "sh", "script=true").stdout.strip())
    ours = ("lake", "client.datasets", "protocol.placement", "matching", "classad", "apps", "cli.completion")
    others = ("aiohttp", "ndn", "numpy", "psutil", "rich", "tempfile", "tomlkit", "click.shell_completion")
    assert "lidc_agent.client.jobs.queries" in modules
    assert among(modules, *(f"lidc_agent.{name}" for name in ours), *others) == set()
