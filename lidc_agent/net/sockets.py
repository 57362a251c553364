"""The real network: TLS 1.3 between machines, a Unix socket on this one, and plain streams to other NDN software."""

import asyncio
import errno
import os
import socket
import ssl
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import cast

from lidc_agent.errors import LidcError, Unreachable
from lidc_agent.host.tasks import Tasks
from lidc_agent.net.address import is_on_ndn, is_path, plain_address, split_address
from lidc_agent.net.face import Face, Scope
from lidc_agent.net.fair_queue import oldest_of_the_largest
from lidc_agent.net.stream import NfdFace, StreamFace

HANDSHAKE_S = 5.0
# asyncio gives each handshake a buffer of 256 KiB before the first byte has come.
MAX_HANDSHAKES = 128
BACKLOG = 1024


class TlsNetwork:
    """X.509 only carries the listener's key here. The link handshake proves whose key that is."""

    def __init__(
        self, certificate: Path | None = None, key: Path | None = None, nfd: str | None = None
    ) -> None:
        self._certificate, self._key, self._nfd = certificate, key, nfd
        self._dialling = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._dialling.minimum_version = ssl.TLSVersion.TLSv1_3
        self._dialling.check_hostname = False
        self._dialling.verify_mode = ssl.CERT_NONE

    async def dial(self, address: str) -> Face:
        from cryptography import x509
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

        if is_on_ndn(address):
            if self._nfd is None:
                raise Unreachable(
                    "it is on an NDN network, and no NFD is set here (`nfd` under [ndn], or --nfd)"
                )
            return await dial_plain(self._nfd)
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
                asyncio.Protocol, None if host == "::" else host, port, start_serving=False
            )
            with closing(server):
                return _Listener([bound.dup() for bound in server.sockets], context, accept).close
        except OSError as error:
            raise LidcError(
                f"cannot listen on {address}: {_cause(error)}; change `listen` in lidc.toml"
            ) from None


class _Listener:
    """Accepts connections itself, because asyncio's server does not limit how many TLS handshakes are under way."""

    def __init__(
        self, sockets: list[socket.socket], context: ssl.SSLContext, accept: Callable[[Face], None]
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._sockets, self._context, self._accept = sockets, context, accept
        # With the address that each comes from.
        self._handshakes: dict[socket.socket, str] = {}
        self._tasks = Tasks()
        for listening in sockets:
            listening.listen(BACKLOG)
            self._watch(listening)

    def close(self) -> None:
        for listening in self._sockets:
            self._loop.remove_reader(listening)
            listening.close()
        for connection in list(self._handshakes):
            self._break_off(connection)

    def _watch(self, listening: socket.socket) -> None:
        if listening.fileno() >= 0:
            self._loop.add_reader(listening, self._take, listening)

    def _take(self, listening: socket.socket) -> None:
        for _ in range(MAX_HANDSHAKES // 8):
            try:
                connection, (source, *_) = listening.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # Out of descriptors, and the socket stays readable.
                self._loop.remove_reader(listening)
                self._loop.call_later(1, self._watch, listening)
                return
            if len(self._handshakes) >= MAX_HANDSHAKES:
                self._break_off(oldest_of_the_largest(self._handshakes))
            self._handshakes[connection] = source
            self._tasks.start(self._shake_hands(connection, source))

    def _break_off(self, connection: socket.socket) -> None:
        del self._handshakes[connection]
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    async def _shake_hands(self, connection: socket.socket, source: str) -> None:
        face = StreamFace(Scope.STRANGER, self._accept)
        face.party = source
        try:
            await self._loop.connect_accepted_socket(
                lambda: face, connection, ssl=self._context, ssl_handshake_timeout=HANDSHAKE_S
            )
        except OSError as error:
            # The error and its frames hold each other, and so the buffer, until a full collection.
            error.__traceback__ = None
        finally:
            self._handshakes.pop(connection, None)


class LoginNetwork(TlsNetwork):
    """Lets a user's program also dial a Unix socket. An agent never does, whatever address a peer announces."""

    async def dial(self, address: str) -> Face:
        return await (dial_unix(Path(address)) if is_path(address) else super().dial(address))


async def dial_plain(typed: str) -> Face:
    """Connect to NFD, without TLS."""
    if is_path(address := plain_address(typed)):
        return await dial_unix(Path(address), NfdFace)
    try:
        async with asyncio.timeout(HANDSHAKE_S):
            loop = asyncio.get_running_loop()
            return (await loop.create_connection(NfdFace, *split_address(address)))[1]
    except (OSError, UnicodeError) as error:
        raise Unreachable(f"{address}: {_cause(error)}") from None


async def listen_plain(address: str, accept: Callable[[StreamFace], None]) -> Callable[[], None]:
    """Listen without TLS, as NFD does, for any NDN program."""

    def connected(face: Face) -> None:
        stream = cast(StreamFace, face)
        stream.party = stream.peer_host() or stream.peer_uid()
        accept(stream)

    loop, make = asyncio.get_running_loop(), partial(StreamFace, Scope.OPEN, connected)
    try:
        if not is_path(address):
            return (await loop.create_server(make, *split_address(address))).close
        with suppress(Unreachable):  # asyncio would take the path from whoever listens there.
            (await dial_unix(Path(address))).close()
            raise OSError(errno.EADDRINUSE, "")
        server = await loop.create_unix_server(make, address)
        os.chmod(address, 0o666)
    except (OSError, UnicodeError) as error:
        raise LidcError(f"cannot listen on {address}: {_cause(error)}") from None
    return partial(_stop_unix, server, Path(address))


async def dial_unix(path: Path, make: Callable[[], StreamFace] = lambda: StreamFace(Scope.STRANGER)) -> Face:
    try:
        _, face = await asyncio.get_running_loop().create_unix_connection(make, str(path))
    except OSError as error:
        raise Unreachable(f"{path}: {_cause(error)}") from None
    return face


async def listen_unix(path: Path, accept: Callable[[Face], None], shared: bool = False) -> Callable[[], None]:
    """Unless `shared`, the socket's folder decides who may connect. No other agent may be using it."""

    def connected(face: Face) -> None:
        face.uid = cast(StreamFace, face).peer_uid() if shared else None
        face.party = face.uid if shared else face
        accept(face)

    server = await asyncio.get_running_loop().create_unix_server(
        lambda: StreamFace(Scope.STRANGER if shared else Scope.LOCAL, connected), str(path)
    )
    if shared:
        path.chmod(0o666)
    return partial(_stop_unix, server, path)


def _stop_unix(server: asyncio.Server, path: Path) -> None:
    server.close()
    path.unlink(missing_ok=True)


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer"
    if isinstance(error, ssl.SSLError):
        return "it does not speak TLS 1.3, so it is not a lidc agent"
    if isinstance(error, socket.gaierror | UnicodeError):
        return "the host name is not known"
    number = getattr(error, "errno", 0)
    return os.strerror(number).lower() if number in errno.errorcode else "the connection failed"
