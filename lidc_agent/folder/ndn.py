"""The [ndn] table of lidc.toml. docs/ndn.md explains it."""

from typing import Annotated
from urllib.parse import unquote

from msgspec import Meta

from lidc_agent.backends.options import Table
from lidc_agent.net.address import plain_address
from lidc_agent.net.name import Name, generic
from lidc_agent.protocol.request import app_request
from lidc_agent.tomlfile import TomlFile
from lidc_agent.units import parse_mib

_OURS = generic("ndn", "k8s"), generic("localhost"), generic("localhop")


class Guest(Table, frozen=True):
    """The user that stands for clients of the paper's protocol on one listener or on NFD, and what they may run."""

    at: str
    # Its user is called this, after "guest-".
    name: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9._-]{1,50}\Z")]
    # From the names that the client gives, to ours.
    apps: Annotated[dict[str, str], Meta(min_length=1)]
    cpu: Annotated[int, Meta(ge=1)] = 4
    mem: str = "8GiB"
    jobs: Annotated[int, Meta(ge=1)] = 4
    # By default, our own org's clusters.
    require: str | None = None


class NdnOptions(Table, frozen=True):
    nfd: str | None = None
    listen: tuple[str, ...] = ()
    # Programs on this machine may register these, and names under them.
    register: tuple[str, ...] = ()
    guests: tuple[Guest, ...] = ()


def prefix_of(uri: str) -> Name:
    return generic(*map(unquote, filter(None, uri.strip().removeprefix("ndn:").split("/"))))


def check_ndn(options: NdnOptions, file: TomlFile) -> None:
    free = set()
    places: list[tuple[tuple[str | int, ...], str]] = [
        (("listen", index), address) for index, address in enumerate(options.listen)
    ]
    if options.nfd is not None:
        places.append((("nfd",), options.nfd))
    for place, address in places:
        with file.at("ndn", *place):
            free.add(plain_address(address))
    for index, prefix in enumerate(map(prefix_of, options.register)):
        if any(prefix[: len(ours)] == ours[: len(prefix)] for ours in _OURS):
            cause = "it overlaps /ndn/k8s, /localhost or /localhop, which are the agent's own"
            raise file.error(cause, "ndn", "register", index)
    for index, guest in enumerate(options.guests):
        with file.at("ndn", "guests", index, "at"):
            address = plain_address(guest.at)
        if address not in free:
            cause = "give `nfd` or one of `listen`; each can have one guest"
            raise file.error(cause, "ndn", "guests", index, "at")
        free.remove(address)
        with file.at("ndn", "guests", index, "mem"):
            parse_mib(guest.mem)
        for app in guest.apps.values():
            with file.at("ndn", "guests", index, "apps"):
                app_request(app)
