"""`lidc data`."""

from pathlib import Path

import click

from lidc_agent.cli.connect import in_session
from lidc_agent.cli.output import dir_option, json_option, show, show_json, show_table, tell
from lidc_agent.client import datasets
from lidc_agent.protocol.data import REMOVE, DataName, Manifest, Named
from lidc_agent.units import format_size

_name = click.argument("name", callback=lambda context, param, text: DataName.parse(text))


@click.group()
def data() -> None:
    """Your datasets in the lake. NAME is ORG/PATH[@VERSION] or the full NDN name."""


def _describe(manifest: Manifest) -> dict[str, object]:
    return {
        "name": str(manifest.name),
        "version": manifest.version,
        "size": manifest.size_bytes,
        "folder": manifest.folder,
    }


@data.command()
@click.argument("path", type=click.Path(path_type=Path))
@_name
@json_option
@dir_option
def put(path: Path, name: DataName, as_json: bool) -> None:
    """Store a file or folder, for you alone to read. Changed content makes a new version."""
    manifest = in_session(lambda session: datasets.put(session, path, name))
    if as_json:
        show_json(_describe(manifest))
    else:
        show(manifest.name)


@data.command()
@_name
@click.argument("path", type=click.Path(path_type=Path))
@dir_option
def get(name: DataName, path: Path) -> None:
    """Write a dataset, or one file of it, to PATH."""
    for written in in_session(lambda session: datasets.get(session, name, path)):
        show(written)


@data.command()
@json_option
@dir_option
def ls(as_json: bool) -> None:
    """List your datasets, with your jobs' inputs, outputs and logs."""
    found = in_session(datasets.listed)
    if as_json:
        show_json([_describe(manifest) for manifest in found])
    elif found:
        rows = [
            (f"{m.name.org}/{m.path}{'/' * m.folder}", m.version, format_size(m.size_bytes)) for m in found
        ]
        show_table([("NAME", "VERSION", "SIZE"), *rows])
    else:
        tell("You have no datasets; store one with `lidc data put PATH ORG/NAME`.")


@data.command()
@_name
@dir_option
def rm(name: DataName) -> None:
    """Remove a dataset with all its versions."""
    in_session(lambda session: session.call(REMOVE, Named(str(name))))
