"""Writes docs/reference.md from the commands: `python -m tests.docs.reference`."""

import re
from inspect import cleandoc
from pathlib import Path

import click

from lidc_agent.cli import lidc

PAGE = Path(__file__).parents[2] / "docs/reference.md"
HEAD = """# Reference

Every command and flag, written out from `lidc_agent/cli/`. `lidc COMMAND --help` prints the same. The files are
described elsewhere: [`lidc.toml`](admins.md#lidctoml), [apps](apps.md) and [policies](policies.md).

Results go to stdout, and progress and hints to stderr. The exit status is 0 for success, 1 for refused or failed, and 2
for wrong usage. A flag with `…` may be repeated.

| Flag of `lidc` | Meaning |
|---|---|
"""


def commands(group=lidc, words=("lidc",)):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield (*words, name), command
        if isinstance(command, click.Group):
            yield from commands(command, (*words, name))


def flags(command):
    for option in command.params:
        if isinstance(option, click.Option) and not option.hidden:
            spelling, meaning = option.get_help_record(click.Context(command))
            meaning = re.sub(r" \[\S*<=\S*\]$", "", " ".join(meaning.split())).replace("|", r"\|")
            yield spelling + "…" * option.multiple, meaning


def row(flag):
    return "| `{}` | {} |\n".format(flag[0].replace("|", r"\|"), flag[1])


def paragraph(lines):
    """click keeps the lines of one that begins with a backspace."""
    return f"```{lines[1:]}\n```" if lines.startswith("\b") else " ".join(lines.split())


def text():
    everywhere = list(flags(lidc))
    parts, explained = [HEAD + "".join(map(row, everywhere))], {}
    for words, command in commands():
        context = click.Context(command)
        if isinstance(command, click.Group) and not command.invoke_without_command:
            continue
        arguments = [piece for param in command.params for piece in param.get_usage_pieces(context)]
        parts.append(f"## `{' '.join((*words, *arguments))}`\n")
        parts += [f"{paragraph(lines)}\n" for lines in cleandoc(command.help).split("\n\n")]
        own = [flag for flag in flags(command) if flag not in everywhere]
        if new := [flag for flag in own if flag not in explained]:
            parts.append("| Flag | Meaning |\n|---|---|\n" + "".join(map(row, new)))
        shared = {}
        for flag in own:
            if (first := explained.setdefault(flag, words)) != words:
                shared.setdefault(
                    "" if flag[0] == "--json" else f" as for `{' '.join(first[1:])}`", []
                ).append(flag)
        lists = (
            ", ".join(f"`{flag[0].split()[0]}`" for flag in like) + where for where, like in shared.items()
        )
        parts += [f"Takes {'; '.join(lists)}.\n"] * bool(shared)
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(text())
