"""`lidc data`."""

import tempfile
from dataclasses import asdict
from pathlib import Path

import click

from lidc_agent.cli.connect import in_session
from lidc_agent.cli.output import (
    dir_option,
    json_option,
    overwrite_option,
    selection_options,
    show,
    show_json,
    show_table,
    tell,
)
from lidc_agent.client import datasets
from lidc_agent.client.dataset import dataset_of
from lidc_agent.client.jobs import submission
from lidc_agent.client.session import Session
from lidc_agent.errors import UsageError
from lidc_agent.lake.steps import stepwise
from lidc_agent.protocol.data import DataName, Manifest
from lidc_agent.protocol.lake import REMOVE, SHARE, Change, Described, Named, Selection
from lidc_agent.units import format_size

_name = click.argument("name", callback=lambda context, param, text: DataName.parse(text))
_require = click.option(
    "--require",
    metavar="EXPR",
    help="Jobs that read it run only where this holds: 'TARGET.Region == \"EU\"'.",
)


@click.group()
def data() -> None:
    """Datasets in the lake. NAME is ORG/PATH[@VERSION] or the full NDN name."""


def _manifest_json(manifest: Manifest) -> dict[str, object]:
    return {
        "name": str(manifest.name),
        "version": manifest.version,
        "size": manifest.size_bytes,
        "folder": manifest.folder,
    }


def _json(found: Described) -> dict[str, object]:
    return asdict(dataset_of(found))


def _notes(found: Described) -> str:
    access, readers = found.access, dataset_of(found).shared_with
    notes = {
        "public": access.public,
        f"shared with {', '.join(readers)}": readers,
        f"requires {access.require}": access.require,
        "a pinned copy" if found.copy else "pinned": access.pinned,
        f"in place at {found.root}": found.root,
    }
    return "; ".join(note for note, holds in notes.items() if holds)


async def _check_constraint(session: Session, require: str | None) -> None:
    if require and len(require) > 4096:
        raise UsageError("--require is longer than 4,096 characters")
    await submission.warn_of_mistakes(session, require or "", "", None)


@data.command()
@click.argument("source", metavar="PATH")
@_name
@click.option("--checksum", metavar="SUM", help="Needed with a URL: sha256:HEX, or md5, sha1 or sha512.")
@click.option("--in-place", is_flag=True, help="Leave the files where they are, on the agent's disk.")
@selection_options
@_require
@json_option
@dir_option
def put(
    source: str,
    name: DataName,
    checksum: str | None,
    in_place: bool,
    exclude: tuple[str, ...],
    include: tuple[str, ...],
    require: str | None,
    as_json: bool,
) -> None:
    """Store a file, a folder or what a URL has, for you alone to read. Changed content makes a new version."""
    from lidc_agent.client.url_download import download, is_url

    if in_place and is_url(source):
        raise UsageError("--in-place is for files that are on the agent's disk, and not for a URL")
    if checksum is not None and not is_url(source):
        raise UsageError("--checksum is for a URL; a file on your disk is checked as it is sent")

    async def work(session: Session) -> Manifest:
        await _check_constraint(session, require)
        if in_place:
            return await datasets.publish(session, Path(source), name, require, Selection(exclude, include))
        name.check_fit_for(session.me.principal)
        await session.agent()
        if not is_url(source):
            listing = await datasets.read_listing(session, Path(source), Selection(exclude, include))
            return await datasets.put(session, Path(source), name, listing, require)
        with tempfile.TemporaryDirectory(prefix="lidc-") as folder:
            with session.display.bar(f"downloading {name.base}") as bar:
                await stepwise(download(source, checksum, Path(folder, name.base), bar))
            return await datasets.put(session, Path(folder, name.base), name, require=require)

    manifest = in_session(work)
    show_json(_manifest_json(manifest)) if as_json else show(manifest.name)


@data.command()
@_name
@click.argument("path", type=click.Path(path_type=Path))
@overwrite_option
@dir_option
def get(name: DataName, path: Path, overwrite: bool) -> None:
    """Download a dataset, or one file or folder of it, to PATH. If interrupted, run it again to resume."""

    async def work(session: Session) -> list[Path]:
        return await datasets.get(
            session, name, path, policy=datasets.OtherVersions(session, name, overwrite)
        )

    for written in in_session(work):
        show(written)


@data.command()
@json_option
@dir_option
def ls(as_json: bool) -> None:
    """List your datasets, with your jobs' inputs, outputs and logs."""
    found = in_session(datasets.listed)
    if as_json:
        show_json(list(map(_json, found)))
    elif found:
        rows = [
            (
                f"{m.name.org}/{m.path}{'/' if m.folder else ''}",
                m.version,
                format_size(m.size_bytes),
                _notes(described),
            )
            for described in found
            for m in [described.manifest]
        ]
        show_table([("NAME", "VERSION", "SIZE", "NOTES"), *rows])
    else:
        tell("You have no datasets; store one with `lidc data put PATH ORG/NAME`.")


@data.command()
@_name
@click.option("--with", "add", metavar="WHO", multiple=True, help="A partner org, our own, or USER@ORG.")
@click.option("--public", is_flag=True, help="Everyone in the overlay.")
@click.option("--without", "remove", metavar="WHO", multiple=True, help="Take it back from this one.")
@click.option("--private", is_flag=True, help="Take it back from everyone.")
@_require
@json_option
@dir_option
def share(
    name: DataName,
    add: tuple[str, ...],
    public: bool,
    remove: tuple[str, ...],
    private: bool,
    require: str | None,
    as_json: bool,
) -> None:
    """Say who may read a dataset, and where it may go. It holds for all versions; --require '' lifts a constraint."""
    if not (add or remove or public or private or require is not None):
        raise UsageError("give --with ORG, --with USER@ORG, --public, --without, --private or --require")
    if public and private:
        raise UsageError("give --public or --private, not both")
    add, remove = (tuple(one for text in texts for one in text.split(",")) for texts in (add, remove))
    change = Change(str(name), add, remove, public or None, private, require)

    async def work(session: Session) -> Described:
        await _check_constraint(session, require)
        return await session.call(SHARE, change)

    found = in_session(work)
    show_json(_json(found)) if as_json else show(f"{name.short}: {_notes(found) or 'private'}")


@data.command()
@_name
@dir_option
def pin(name: DataName) -> None:
    """Keep a result from expiring, or keep a copy of another agent's dataset at ours."""
    show(in_session(lambda session: datasets.pin(session, name)).name)


@data.command()
@_name
@dir_option
def unpin(name: DataName) -> None:
    """Undo `pin`."""
    in_session(lambda session: datasets.pin(session, name, pinned=False))


@data.command()
@_name
@dir_option
def rm(name: DataName) -> None:
    """Remove a dataset with all its versions. Files that were published in place stay on their disk."""
    in_session(lambda session: session.call(REMOVE, Named(str(name))))
