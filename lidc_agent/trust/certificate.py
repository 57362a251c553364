"""NDN certificates (format 2.0): reading them, and issuing them."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from hashlib import sha256
from typing import Any

import msgspec

from lidc_agent.net import name as names
from lidc_agent.net import tlv
from lidc_agent.net.packet import SHA256_WITH_ECDSA, Signature, parse_data
from lidc_agent.protocol.identity import LABEL, ORGS, Principal
from lidc_agent.trust.keys import PrivateKey, PublicKey, Untrusted

VALIDITY, NOT_BEFORE, NOT_AFTER = 253, 254, 255
DAY_S = 86400
LIFETIME_S = {"root": 30 * 365 * DAY_S, "issuer": 10 * 365 * DAY_S, "agent": 365 * DAY_S, "user": 365 * DAY_S}
_KEY = names.generic("KEY")


@dataclass(frozen=True)
class Certificate:
    wire: bytes
    name: names.Name
    subject: Principal
    key: PublicKey
    signature: Signature
    not_before: float
    not_after: float

    @staticmethod
    def parse(wire: bytes) -> "Certificate":
        """Read a certificate's claims. Nothing is verified."""
        try:
            data = parse_data(wire)
            org, fingerprint, *holder = map(names.text_of, data.name[len(ORGS) : -4])
            role, name = holder or ("root", "root")
            claimed = {"org": {"name": org, "key": f"sha256:{fingerprint}"}, "role": role, "name": name}
            subject = msgspec.convert(claimed, Principal)
            validity = tlv.fields(data.signature.info[VALIDITY])
            period = _read_time(validity[NOT_BEFORE]), _read_time(validity[NOT_AFTER])
        except (tlv.BadPacket, ValueError, KeyError, msgspec.ValidationError):
            raise Untrusted("a certificate is malformed") from None
        key = PublicKey(data.content)
        if data.name[:-2] != key_name(subject, key):
            raise Untrusted("a certificate's name does not match its key")
        certificate = Certificate(wire, data.name, subject, key, data.signature, *period)
        if certificate.mark and not re.fullmatch(LABEL, certificate.mark.partition("=")[2]):
            raise Untrusted("a certificate's mark names no cluster")
        return certificate

    @property
    def mark(self) -> str:
        """Ties a user to a cluster: `on=CLUSTER` for its first user, `unix=CLUSTER` for an account that it enrolled."""
        text = names.text_of(self.name[-2])
        return text if self.subject.role == "user" and text.startswith(("on=", "unix=")) else ""

    @property
    def enrolled(self) -> bool:
        return self.mark.startswith("unix=")

    @cached_property
    def revocable_as(self) -> tuple[Principal, ...]:
        """The names whose revocation ends this certificate. Revoking a cluster ends every key on its machine."""
        subject = self.subject
        if self.mark:
            return subject, Principal(subject.org, "agent", self.mark.partition("=")[2])
        if subject.role == "user":
            return (subject,)
        return () if subject.role == "root" else (Principal(subject.org, "agent", subject.name),)


def key_name(subject: Principal, key: PublicKey) -> names.Name:
    return subject.prefix + _KEY + names.generic(sha256(key.der).hexdigest()[:16])


def issue(
    subject: Principal,
    key: PublicKey,
    by: PrivateKey,
    issuer: Certificate | None,
    now: float,
    start: float | None = None,
    mark: str = "",
) -> bytes:
    """Certifies a key. With no issuer, it makes a self-signed root.

    By default the certificate is backdated a day, so that a machine with a slow clock accepts it.
    """
    from ndn.app_support.security_v2 import new_cert

    name = key_name(subject, key)
    _, wire = new_cert(
        list(name),
        names.generic(mark or (issuer.subject.name if issuer else "self"))[0],
        key.der,
        _Signer(by, issuer.name if issuer else name),
        datetime.fromtimestamp(now - DAY_S if start is None else start, UTC),
        datetime.fromtimestamp(now + LIFETIME_S[subject.role], UTC),
    )
    return bytes(wire)


@dataclass
class _Signer:
    """python-ndn's signer interface, on `cryptography`."""

    key: PrivateKey
    locator: names.Name

    def write_signature_info(self, info: Any) -> None:
        from ndn.encoding import KeyLocator

        info.signature_type = SHA256_WITH_ECDSA
        info.key_locator = KeyLocator()
        info.key_locator.name = list(self.locator)

    def get_signature_value_size(self) -> int:
        return 72

    def write_signature_value(self, wire: memoryview, contents: list[memoryview]) -> int:
        signature = self.key.sign(b"".join(contents))
        wire[: len(signature)] = signature
        return len(signature)


def _read_time(text: bytes) -> float:
    return datetime.fromisoformat(text.decode()).replace(tzinfo=UTC).timestamp()
