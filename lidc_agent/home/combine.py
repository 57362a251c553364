"""Combines the results of several jobs into one dataset, with a folder for each. No byte is copied."""

import asyncio
from collections.abc import Iterable
from contextlib import ExitStack

from msgspec.structs import replace

from lidc_agent.errors import LidcError
from lidc_agent.lake.service import Lake
from lidc_agent.lake.space import Account
from lidc_agent.matching.rules import all_of
from lidc_agent.protocol.data import MAX_FILES, Entry, Listing
from lidc_agent.protocol.identity import Principal


async def combine_results(
    lake: Lake, owner: Principal, results: Iterable[tuple[str, str]], path: str
) -> Listing:
    """`results` has each folder's name, with the path of what goes in it."""
    entries, empty_folders, requires = list[Entry](), list[str](), []
    with ExitStack() as held:
        for number, (folder, result) in enumerate(results, 1):
            if (version := lake.catalog.version(result)) is None:
                raise LidcError(f"the outputs of {folder} have been removed, or were damaged and dropped")
            held.enter_context(lake.cache.using(version.content))
            listing = (await lake.contents.load(version.content)).listing
            entries += (replace(entry, path=f"{folder}/{entry.path}") for entry in listing.entries)
            empty_folders += (f"{folder}/{inner}" for inner in listing.empty_folders)
            requires.append(version.access.require)
            if len(entries) + len(empty_folders) > MAX_FILES:
                raise LidcError(f"there are over {MAX_FILES:,} outputs, which is too many for one dataset")
            if not number % 50:
                await asyncio.sleep(0)
        try:
            listing = Listing(
                True, tuple(sorted(entries, key=lambda entry: entry.path)), tuple(sorted(empty_folders))
            )
        except ValueError as error:
            raise LidcError(f"the outputs cannot make one folder: {error}") from None
        lake.catalog.record(
            path, owner, await lake.contents.compose(Account.of(owner), listing), all_of(requires)
        )
    return listing
