"""Signs and parses gossip records. A parsed record is the same for every reader, so simulated agents share it."""

from hashlib import sha256

from lidc_agent.net import name as names
from lidc_agent.net.packet import parse_data
from lidc_agent.protocol.calls import Signed
from lidc_agent.protocol.codec import decode
from lidc_agent.protocol.gossip import (
    BUCKETS,
    MAX_EXTENSION_BYTES,
    Absence,
    Capacity,
    Extension,
    Introduction,
    Position,
    Profile,
    Revocation,
    Rotation,
    Succession,
    Version,
)
from lidc_agent.protocol.identity import ORGS, Org, Principal
from lidc_agent.trust import signed
from lidc_agent.trust.chain import Credential, Identity
from lidc_agent.trust.keyring import Keyring
from lidc_agent.trust.keys import Untrusted

AGENT_PREFIX = len(ORGS) + 4
_ORG_PREFIX = len(ORGS) + 2

Announcement = Profile | Capacity | Position
Body = Announcement | Introduction | Revocation | Rotation | Succession | Absence | Extension
_KINDS: dict[bytes, type[Body]] = {names.generic(kind.KIND)[0]: kind for kind in Body.__args__}


def introduce(by: Credential, org: Org, now: float, in_return: bool = False) -> bytes:
    return signed.sign(by, Introduction(org, int(now), in_return), names.generic(org.name))


def announce(by: Credential, body: Announcement, version: Version) -> bytes:
    return signed.sign(by, body, _version_suffix(version), with_certs=isinstance(body, Profile))


def extend(by: Credential, kind: str, subject: str, payload: bytes, version: Version) -> bytes:
    """Signs a record of a kind that other agents may not know. It replaces older ones of that kind and subject."""
    suffix = names.generic(kind, subject) + _version_suffix(version)
    return signed.sign(by, Extension(payload), suffix, with_certs=False)


def _version_suffix(version: Version) -> names.Name:
    return names.numbered(names.VERSION, version[0]) + names.numbered(names.SEQUENCE, version[1])


def declare(issuer: Credential, body: Revocation | Rotation) -> bytes:
    suffix = (
        (body.role, body.name) if isinstance(body, Revocation) else (str(len(issuer.identity.certs) - 1),)
    )
    return signed.sign(issuer, body, names.generic(*suffix))


def succeed(by: Credential, home: Principal, after_epoch: int, now: float) -> bytes:
    # By the clock too, since a backup does not know of the epochs that came after it.
    body = Succession(home.name, max(after_epoch + 1, int(1000 * now)), int(now))
    return signed.sign(by, body, names.generic(home.name))


def report_absence(by: Credential, capacity: "Record") -> bytes:
    return signed.sign(by, Absence(capacity.wire), names.generic(capacity.key.hex()), with_certs=False)


def key_of(agent: Principal, kind: type[Announcement | Absence]) -> bytes:
    return _key(agent.prefix + names.generic(kind.KIND))


class Record:
    """Until `verify` has passed, all of it is only a claim."""

    __slots__ = (
        "_certs",
        "_data",
        "body",
        "bucket",
        "inner",
        "key",
        "mark",
        "prefix",
        "signer",
        "version",
        "wire",
    )

    def __init__(self, wire: bytes, kinds: dict[bytes, type[Body]] = _KINDS) -> None:
        self.wire, self._data = wire, parse_data(wire)
        name, content = self._data.name, decode(self._data.content, Signed)
        if len(name) <= AGENT_PREFIX or name[AGENT_PREFIX] not in kinds:
            raise Untrusted("a record is of no known kind")
        self.body: Body = decode(content.body, kinds[name[AGENT_PREFIX]])
        self._certs = content.certs
        # For an absence: the last announcement of the agent that is missed.
        self.inner: Record | None = None
        subject, self.version = self._subject(name)
        # Of the agent that it is about.
        self.prefix: names.Name = subject[:AGENT_PREFIX]
        # A newer version replaces the older one with the same key.
        self.key = _key(subject)
        self.mark = int.from_bytes(sha256(self.key + repr(self.version).encode()).digest()[:7])
        # The last bucket is for the records that stay within a zone.
        self.bucket = (
            BUCKETS - 1 if isinstance(self.body, Capacity | Absence) else self.key[0] % (BUCKETS - 1)
        )
        self.signer: Identity | None = None

    @property
    def origin(self) -> Principal:
        assert self.signer
        return self.signer.principal

    def verify(self, keyring: Keyring, now: float) -> Identity:
        if self.signer:
            keyring.admit(self.signer, now)
        else:
            self.signer = keyring.signer(self._data.name, self._data.signature, self._certs, now)
        return self.signer

    def _subject(self, name: names.Name) -> tuple[names.Name, Version]:
        of_org = name[:_ORG_PREFIX] + name[AGENT_PREFIX : AGENT_PREFIX + 1]
        match self.body:
            case Introduction(org):
                return of_org + org.prefix, (0, 0)
            case Revocation(role, holder, through):
                return of_org + names.generic(role, holder), (through, 0)
            case Rotation():
                return of_org, (len(self._certs), 0)
            case Succession(home, epoch):
                if name[-1:] != names.generic(home):
                    raise Untrusted("a succession is not named for its home")
                # A retirement stands, whatever backup is restored later.
                return of_org + name[-1:], (int(name[AGENT_PREFIX - 1] != name[-1]), epoch)
            case Absence(capacity):
                self.inner = Record(capacity, {names.generic(Capacity.KIND)[0]: Capacity})
                return self.inner.prefix + names.generic(Absence.KIND), self.inner.version
            case Extension() if len(self.wire) > MAX_EXTENSION_BYTES:
                raise Untrusted(f"an extension record is over the limit of {MAX_EXTENSION_BYTES // 1024} KiB")
        if len(name) != AGENT_PREFIX + (5 if isinstance(self.body, Extension) else 3):
            raise Untrusted("a record's name has no version")
        version = names.number_of(name[-2], names.VERSION), names.number_of(name[-1], names.SEQUENCE)
        if max(version) > 2**52:
            raise Untrusted("a record's version is out of range")
        return name[:-2], version


def _key(subject: names.Name) -> bytes:
    return sha256(b"".join(subject)).digest()[:12]
