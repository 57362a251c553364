"""The names of orgs, and of the agents and users that they certify."""

import re
from functools import lru_cache
from typing import Annotated, Literal, cast

from msgspec import Meta

from lidc_agent.errors import UsageError
from lidc_agent.net.name import Name, generic
from lidc_agent.protocol.codec import Model

ORGS = generic("ndn", "k8s", "org")
# A user name with this prefix stands for anonymous guests. No person is certified under such a name.
GUEST = "guest-"
LABEL = r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}"

Label = Annotated[str, Meta(pattern=rf"\A{LABEL}\Z")]
Fingerprint = Annotated[str, Meta(pattern=r"\Asha256:[0-9a-f]{64}\Z")]
Role = Literal["root", "issuer", "agent", "user"]
# The holder's certificate, its issuer's, and up to five roots. Two chains must fit in one packet.
MAX_CHAIN = 7
# Certificates from the holder's own up to the org's first root.
Chain = Annotated[tuple[Annotated[bytes, Meta(max_length=1024)], ...], Meta(max_length=MAX_CHAIN)]


class Org(Model, frozen=True, cache_hash=True):
    name: Label
    key: Fingerprint

    @property
    def prefix(self) -> Name:
        """Two orgs may take the same name, so the fingerprint is part of every prefix."""
        return ORGS + generic(self.name, self.key.removeprefix("sha256:"))


class Principal(Model, frozen=True, cache_hash=True):
    org: Org
    role: Role
    name: Label

    @property
    def prefix(self) -> Name:
        return _prefix_of(self)

    @property
    def is_guest(self) -> bool:
        return self.role == "user" and self.name.lower().startswith(GUEST)

    @property
    def uid(self) -> str:
        return f"{self.org.name}/{self.org.key.removeprefix('sha256:')}/{self.role}/{self.name}"

    @staticmethod
    def of_uid(uid: str) -> "Principal":
        org, key, role, name = uid.split("/")
        return Principal(Org(org, f"sha256:{key}"), cast(Role, role), name)

    def __str__(self) -> str:
        return f"{self.name}@{self.org.name}" if self.role == "user" else f"{self.org.name}/{self.name}"


@lru_cache(maxsize=256)
def _prefix_of(who: Principal) -> Name:
    return who.org.prefix + (() if who.role == "root" else generic(who.role, who.name))


def check_not_guest(user: Principal) -> None:
    if user.is_guest:
        raise UsageError(f"names that begin with {GUEST!r} are kept for guests; choose another")


def check_label(text: str, what: str) -> str:
    if not re.fullmatch(LABEL, text):
        raise UsageError(
            f"{text!r} cannot be the name of {what}: use up to 63 letters, digits, '.', '_' and '-', "
            "beginning with a letter or digit"
        )
    return text
