"""The real network: TLS 1.3 over TCP between machines, and a Unix socket on this one."""

import asyncio
import errno
import os
import socket
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import cast

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.net.address import is_path, split_address
from lidc_agent.net.face import Face, Scope
from lidc_agent.net.stream import StreamFace

HANDSHAKE_S = 5.0


class TlsNetwork:
    """X.509 only carries the listener's key here. The link handshake proves whose key that is."""

    def __init__(self, certificate: Path | None = None, key: Path | None = None) -> None:
        self._certificate, self._key = certificate, key
        self._dialling = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._dialling.minimum_version = ssl.TLSVersion.TLSv1_3
        self._dialling.check_hostname = False
        self._dialling.verify_mode = ssl.CERT_NONE

    async def dial(self, address: str) -> Face:
        from cryptography import x509
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

        host, port = split_address(address)
        try:
            async with asyncio.timeout(HANDSHAKE_S):
                transport, face = await asyncio.get_running_loop().create_connection(
                    lambda: StreamFace(Scope.STRANGER), host, port, ssl=self._dialling
                )
        except (OSError, UnicodeError) as error:
            raise Unreachable(f"{address}: {_cause(error)}") from None
        try:
            shown = transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
            key = x509.load_der_x509_certificate(shown).public_key()
        except (ValueError, AttributeError, UnsupportedAlgorithm, x509.InvalidVersion):
            face.close()
            raise Unreachable(f"{address}: not a lidc agent") from None
        face.tls_key = key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
        return face

    async def listen(self, address: str, accept: Callable[[Face], None]) -> Callable[[], None]:
        assert self._certificate and self._key
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.num_tickets = 0
        context.load_cert_chain(self._certificate, self._key)
        host, port = split_address(address)
        try:
            server = await asyncio.get_running_loop().create_server(
                lambda: StreamFace(Scope.STRANGER, accept),
                None if host == "::" else host,
                port,
                ssl=context,
                ssl_handshake_timeout=HANDSHAKE_S,
            )
        except OSError as error:
            raise LidcError(
                f"cannot listen on {address}: {_cause(error)}; change `listen` in lidc.toml"
            ) from None
        return server.close


class LoginNetwork(TlsNetwork):
    """For a user, whose agent may also be a socket's path. An agent never dials one, whatever a peer announces."""

    async def dial(self, address: str) -> Face:
        return await (dial_unix(Path(address)) if is_path(address) else super().dial(address))


async def dial_unix(path: Path) -> Face:
    try:
        _, face = await asyncio.get_running_loop().create_unix_connection(
            lambda: StreamFace(Scope.STRANGER), str(path)
        )
    except OSError as error:
        raise Unreachable(f"{path}: {_cause(error)}") from None
    return face


async def listen_unix(path: Path, accept: Callable[[Face], None], shared: bool = False) -> Callable[[], None]:
    """Unless `shared`, the socket's folder decides who may connect. No other agent may be using it."""

    def connected(face: Face) -> None:
        face.uid = cast(StreamFace, face).peer_uid() if shared else None
        accept(face)

    server = await asyncio.get_running_loop().create_unix_server(
        lambda: StreamFace(Scope.STRANGER if shared else Scope.LOCAL, connected), str(path)
    )
    if shared:
        path.chmod(0o666)

    def stop() -> None:
        server.close()
        path.unlink(missing_ok=True)

    return stop


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer"
    if isinstance(error, ssl.SSLError):
        return "it does not speak TLS 1.3, so it is not a lidc agent"
    if isinstance(error, socket.gaierror | UnicodeError):
        return "the host name is not known"
    number = getattr(error, "errno", 0)
    return os.strerror(number).lower() if number in errno.errorcode else "the connection failed"
