"""The keys/ folder: `<role>.key`, mode 0600, beside `<role>.cert`. See keys/README.md."""

from base64 import b64decode, b64encode
from datetime import UTC, datetime
from pathlib import Path

from lidc_agent.errors import LidcError
from lidc_agent.host.clock import Host
from lidc_agent.host.storage import Storage
from lidc_agent.protocol.identity import Chain, Org, Principal, Role
from lidc_agent.trust.certificate import issue
from lidc_agent.trust.chain import Credential, Identity, verify_chain
from lidc_agent.trust.keys import PrivateKey, PublicKey, Untrusted


def read_key(path: Path) -> PrivateKey:
    try:
        if path.stat().st_mode & 0o077:
            raise Untrusted("other accounts can read this private key; run `chmod 600` on it")
        return PrivateKey.from_pem(path.read_bytes())
    except (OSError, Untrusted) as error:
        raise LidcError(f"{path}: {getattr(error, 'strerror', error)}") from None


class Keystore:
    def __init__(self, folder: Path, storage: Storage) -> None:
        self.folder = folder
        self._storage = storage

    def has(self, role: Role) -> bool:
        return self.key_path(role).exists() and self._chain_path(role).exists()

    def key_path(self, role: Role) -> Path:
        return self.folder / f"{role}.key"

    def identity(self, role: Role) -> Identity:
        path = self._chain_path(role)
        try:
            return Identity.claimed(tuple(b64decode(line) for line in path.read_bytes().split()))
        except (OSError, ValueError, Untrusted) as error:
            raise LidcError(f"{path}: {getattr(error, 'strerror', error)}") from None

    def key(self, role: Role) -> PrivateKey:
        return read_key(self.key_path(role))

    def credential(self, role: Role) -> Credential:
        credential = Credential(self.identity(role), self.key(role))
        if credential.key.public.der != credential.identity.key.der:
            raise LidcError(f"{self._chain_path(role)} does not certify the key in {self.key_path(role)}")
        return credential

    def ensure_key(self, role: Role, host: Host) -> PrivateKey:
        """Returns the role's key, and makes it if needed. It is saved at once, so an interrupted join can be rerun."""
        if not self.key_path(role).exists():
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._storage.write(self.key_path(role), PrivateKey.generate(host).to_pem())
        return self.key(role)

    def save_chain(self, role: Role, certs: Chain) -> None:
        self._storage.write(self._chain_path(role), b"".join(b64encode(c) + b"\n" for c in certs), 0o644)

    def found_org(self, org: str, cluster: str, user: str, host: Host) -> None:
        """Make a new org's root, and under it this cluster's issuer, agent and first user."""
        root = self.ensure_key("root", host)
        principal = Principal(Org(org, root.public.fingerprint), "root", "root")
        self.save_chain("root", (issue(principal, root.public, root, None, host.now()),))
        holders: tuple[tuple[Role, str], ...] = (("issuer", cluster), ("agent", cluster), ("user", user))
        for role, name in holders:
            key = self.ensure_key(role, host).public
            mark = f"on={cluster}" if role == "user" else ""
            self.save_chain(role, self.certify(role, name, key, host.now(), mark=mark))

    def certify(
        self, role: Role, name: str, key: PublicKey, now: float, start: float | None = None, mark: str = ""
    ) -> Chain:
        by = self.credential("root" if role == "issuer" else "issuer")
        subject = Principal(by.principal.org, role, name)
        return issue(subject, key, by.key, by.identity.chain[0], now, start, mark), *by.identity.certs

    def acting_as(self, user: str, now: float, start: float) -> Credential:
        """Makes a credential for a user who has no key of their own here: a guest, or the holder of an HTTP token.

        A revocation covers the certificate or not by its `start`. A job's id depends on the user's key, so the key is
        the same each time, and a repeated request starts no second job.
        """
        cluster = self.identity("agent").principal
        if not self.has("issuer"):
            raise LidcError(f"{cluster} has no issuing key; its admin can run `lidc keys issue`")
        key = self.key("agent").derive(f"user {user}")
        return Credential(Identity.claimed(self.certify("user", user, key.public, now, start)), key)

    def renew(self, held: Identity, now: float) -> Chain:
        who, first = held.principal, held.chain[0]
        return self.certify(who.role, who.name, held.key, now, first.not_before, first.mark)

    def take_renewal(self, role: Role, certs: Chain) -> Identity:
        held, renewed = self.identity(role), verify_chain(certs)
        if renewed.key_name != held.key_name or renewed.key.der != held.key.der:
            raise Untrusted("the renewed certificate is not for our key")
        self.save_chain(role, certs)
        return renewed

    def write_tls_certificate(self, path: Path) -> None:
        """Wraps the agent's public key in the X.509 certificate that TLS needs. Diallers read only the key from it."""
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization

        key = self.key("agent").curve_key
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "lidc-agent")])
        period = datetime(2020, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
        certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *period).sign(
            key, hashes.SHA256()
        )
        self._storage.write(path, certificate.public_bytes(serialization.Encoding.PEM))

    def _chain_path(self, role: Role) -> Path:
        return self.folder / f"{role}.cert"
