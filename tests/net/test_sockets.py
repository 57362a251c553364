"""A running agent's real sockets, given what no agent would send."""

import socket
import ssl

import pytest

from lidc_agent.net.name import generic
from lidc_agent.net.packet import Interest, Nack, Reason, unwrap


def tls(site, newest=ssl.TLSVersion.TLSv1_3):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode, context.maximum_version = False, ssl.CERT_NONE, newest
    return context.wrap_socket(
        socket.create_connection(("127.0.0.1", int(site.address.split(":")[1])), timeout=60)
    )


def unix(site):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(60)
    connection.connect(site.json("info")["socket"])
    return connection


def test_agents_speak_tls_1_3_and_nothing_older(partners):
    with tls(partners[0]) as connection:
        assert connection.version() == "TLSv1.3"
    with pytest.raises(OSError):
        tls(partners[0], ssl.TLSVersion.TLSv1_2)


@pytest.mark.parametrize("connect", [tls, unix])
def test_a_packet_is_read_however_it_is_split(partners, connect):
    interest = Interest(generic("nowhere", "x" * 300), b"1234" if connect is tls else b"5678")
    with connect(partners[0]) as connection:
        for byte in interest.wire:
            connection.sendall(bytes([byte]))
        assert unwrap(connection.recv(9000))[0] == Nack(interest, Reason.NO_ROUTE)


@pytest.mark.parametrize("connect", [tls, unix])
@pytest.mark.parametrize("junk", [b"\x05\xfe\x7f\xff\xff\xff", b"\x05\x04\x07\x09ab", b"\x63\x01x"])
def test_an_oversized_or_malformed_packet_closes_that_face_and_no_more(partners, connect, junk):
    with connect(partners[0]) as connection:
        connection.sendall(junk)
        assert connection.recv(100) == b""
    assert partners[0].json("run", "sh", "script=true")["state"] == "Completed"


def test_a_program_that_asks_and_never_reads_is_cut_off(partners):
    wire = Interest(generic("nowhere", "x" * 8000)).wire
    with unix(partners[0]) as connection, pytest.raises(ConnectionError):
        for _ in range(20_000):
            connection.sendall(wire)
    assert partners[0].sees(partners[1]) == "alive"
