"""A dataset, as programs and `--json` see it."""

from dataclasses import dataclass

from lidc_agent.protocol.lake import Described


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """One version of a dataset. It can be the value of a file parameter."""

    name: str
    """Its NDN name, with the version."""
    version: int
    size: int
    """In bytes."""
    folder: bool
    public: bool
    shared_with: tuple[str, ...]
    require: str | None
    pinned: bool
    in_place: str | None
    """The folder on the agent's disk, if its files were left there."""
    copy: bool
    """True for a pinned copy of another agent's dataset."""


def dataset_of(found: Described) -> Dataset:
    manifest, access = found.manifest, found.access
    return Dataset(
        name=str(manifest.name),
        version=manifest.version,
        size=manifest.size_bytes,
        folder=manifest.folder,
        public=access.public,
        shared_with=(*(org.name for org in access.orgs), *map(str, access.users)),
        require=access.require or None,
        pinned=access.pinned,
        in_place=found.root or None,
        copy=found.copy,
    )
