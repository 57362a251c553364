"""The `lidc` command. A command's module is imported only when it is run, so start-up stays quick."""

import atexit
import gc
import sys
from importlib import import_module
from typing import TYPE_CHECKING

import click

from lidc_agent.cli.output import dir_option, tell
from lidc_agent.errors import LidcError, ManyLines, UsageError, suggestion

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# Section, module, and each command's line in `lidc --help`.
_SECTIONS = {
    "Jobs": {
        "run": ("submit", "Submit a job or a sample sheet, follow it, and fetch the outputs."),
        "exec": ("exec", "Run your own command, with your own files and software."),
        "submit": ("submit", "Submit a job, and print its id."),
        "status": ("jobs", "Show a job."),
        "wait": ("jobs", "Wait until a job has ended."),
        "logs": ("jobs", "Print what a job's program has printed."),
        "fetch": ("jobs", "Fetch a completed job's outputs."),
        "cancel": ("jobs", "Cancel jobs."),
        "retry": ("retry", "Submit failed jobs again, in a new size if you like."),
        "why": ("jobs", "Explain why a job waits, or where it ran."),
        "jobs": ("jobs", "List your jobs, or with --here all that run on this cluster."),
        "conda": ("conda", "Lock a conda environment, or put one in the lake."),
        "data": ("data", "Put, get, share, list and remove datasets."),
    },
    "The overlay": {
        "apps": ("apps", "List the apps on offer, or add one."),
        "peers": ("overview", "List the other clusters."),
        "groups": ("groups", "Draw who is near whom, live or from a matrix."),
        "find": ("find", "Find a set of clusters, by their totals or their distances."),
        "info": ("overview", "Show who and where this agent is."),
        "dashboard": ("tokens", "Open a live page of the overlay, your jobs and usage."),
        "token": ("tokens", "Make, list and withdraw tokens for the HTTP API."),
        "completion": ("completion", "Print the script for a shell's tab key."),
        "demo": ("demo", "Run a job across three orgs on this machine."),
    },
    "Running a cluster": {
        "init": ("setup", "Set up a new org and its first cluster."),
        "agent": ("setup", "Run the agent."),
        "doctor": ("doctor", "Check this set-up, and say what to fix."),
        "invite": ("membership", "Print a one-time token for an org, a cluster or a user."),
        "join": ("membership", "Accept an invitation."),
        "pause": ("pause", "Start no job for a while, as for maintenance."),
        "resume": ("pause", "End a pause."),
        "leave": ("membership", "Finish the jobs here, and leave the overlay."),
        "allow": ("partners", "Share jobs with another org."),
        "deny": ("partners", "Stop sharing jobs with an org, or bar one of its users."),
        "policy": ("policy", "Check, try and publish policies."),
        "revoke": ("keys", "Take back a user's or a cluster's certificates."),
        "keys": ("keys", "Rotate the root key, make this agent an issuer, or export your key."),
        "backup": ("recovery", "Write this agent's keys, jobs and datasets to a file."),
        "restore": ("recovery", "Bring an agent back from a backup."),
        "retire": ("recovery", "Take over the jobs of a cluster that is lost for good."),
        "usage": ("accounting", "Hours given and received, by org, user and app."),
        "audit": ("accounting", "List accepts, refusals, grants and changes of trust."),
    },
}
_MODULES = {name: module for section in _SECTIONS.values() for name, (module, _) in section.items()}


class _Lidc(click.Group):
    """The root command, which imports each subcommand on first use."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            if ctx.resilient_parsing:
                return None
            ctx.fail(
                f"there is no command {cmd_name!r}.{suggestion(cmd_name, [*_MODULES, '--help', '--version'])}"
            )
        command: click.Command = getattr(import_module(f"lidc_agent.cli.{_MODULES[cmd_name]}"), cmd_name)
        if not gc.isenabled():
            gc.freeze()
            gc.enable()
        return command

    def shell_complete(self, ctx: click.Context, incomplete: str) -> "list[CompletionItem]":
        """Complete a command's name. Click's own method would import every command."""
        from click.shell_completion import CompletionItem

        lines = {name: line for section in _SECTIONS.values() for name, (_, line) in section.items()}
        named = [
            CompletionItem(name, help=line) for name, line in lines.items() if name.startswith(incomplete)
        ]
        return named + click.Command.shell_complete(self, ctx, incomplete)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(6), line) for name, (_, line) in commands.items()])


@click.group(cls=_Lidc, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="lidc-agent")
@dir_option
def lidc() -> None:
    """Run named computations on any partner's cluster, with no central controller."""


def main() -> None:
    # Garbage collection, during imports and at exit, would take a fifth of a short command's time.
    gc.disable()
    atexit.register(gc.freeze)
    try:
        lidc(prog_name="lidc")
    except LidcError as error:
        for line in error.lines if isinstance(error, ManyLines) else [str(error)]:
            tell(line if line.startswith("    ") else f"lidc: {line}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except UnicodeEncodeError as error:
        tell(f"lidc: this locale cannot write {error.object[:200]!a}; set LANG=C.UTF-8")
        sys.exit(1)
    except OSError as error:
        tell(f"lidc: {error.filename}: {error.strerror}" if error.filename else f"lidc: {error}")
        sys.exit(1)
