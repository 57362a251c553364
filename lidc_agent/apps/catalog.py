"""Choosing among versions of an app, and the apps that come with the package."""

import re
from collections.abc import Iterable
from pathlib import Path

from lidc_agent.protocol.offer import Offer

# The apps as the first release shipped them, by which its copies are recognised. They never change.
FIRST_RELEASE = Path(__file__).with_name("first_release")


def select(offers: Iterable[Offer], name: str, version: str | None) -> list[Offer]:
    """Return the offers that `name@version` means, newest first. `2.12` is "2.12", or else "2.12.x"."""
    named = [offer for offer in offers if offer.name.lower() == name.lower()]
    if version:
        exact = [offer for offer in named if offer.version == version]
        named = exact or [offer for offer in named if offer.version.startswith(f"{version}.")]
    return sorted(named, key=_natural_order, reverse=True)


def shipped() -> list[Path]:
    return sorted(Path(__file__).with_name("shipped").glob("*.toml"))


def _natural_order(offer: Offer) -> list[tuple[int, str]]:
    parts = re.findall(r"([0-9]+)|([a-z]+)", offer.version.lower())
    return [(int(number) if number else -1, word) for number, word in parts]
