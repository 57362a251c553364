from contextlib import suppress

import ndn.encoding as stock
import pytest
from Cryptodome.PublicKey import ECC
from hypothesis import given
from hypothesis import strategies as st
from ndn.security import DigestSha256Signer, verify_ecdsa

from lidc_agent.net import name as names
from lidc_agent.net import packet
from lidc_agent.net.packet import Interest, Nack, Reason
from lidc_agent.net.tlv import BadPacket, element
from tests.orgs import NOW, make_org

NAME = names.generic("ndn", "k8s", "compute", "app=BLAST", "v=1")


def test_python_ndn_reads_and_verifies_what_we_sign(tmp_path):
    user = make_org(tmp_path, "a").credential("user")
    key = ECC.import_key(user.key.public.der)
    interest = packet.signed_interest(NAME, b"x" * 300, user, NOW, b"12345678")

    name, _, parameters, signature = stock.parse_interest(interest.wire)
    assert (tuple(map(bytes, name)), bytes(parameters)) == (interest.name, b"x" * 300)
    assert signature.signature_info.signature_time == NOW * 1000
    assert verify_ecdsa(key, signature)
    assert stock.Name.to_str(name[:-1]) == names.to_uri(NAME) == "/ndn/k8s/compute/app%3DBLAST/v%3D1"
    _, _, content, signature = stock.parse_data(packet.make_data(NAME, b"content", user).wire)
    assert bytes(content) == b"content"
    assert verify_ecdsa(key, signature)


def test_we_read_what_python_ndn_writes():
    options = stock.InterestParam(True, True, 7, 1234, 5, ["/a/b"])
    interest = packet.parse_interest(
        bytes(stock.make_interest(list(NAME), options, b"body", DigestSha256Signer()))
    )
    assert interest == Interest(
        interest.name, (7).to_bytes(4), 1234, names.generic("a", "b"), 5, True, True, interest.tail
    )
    assert (interest.name[:-1], interest.parameters) == (NAME, b"body")
    data = packet.parse_data(
        bytes(stock.make_data(list(NAME), stock.MetaInfo(), b"content", DigestSha256Signer()))
    )
    assert (data.name, data.content) == (NAME, b"content")


def test_the_parameters_digest_may_stand_anywhere_in_an_unsigned_interests_name():
    name = [*NAME[:2], element(names.PARAMETERS_DIGEST, bytes(32)), *NAME[2:]]
    wire = stock.make_interest(name, stock.InterestParam(), b"body")
    interest = packet.parse_interest(bytes(wire))
    assert (interest.name[3:], interest.parameters) == (NAME[2:], b"body")


def test_a_signature_does_not_count_for_a_name_that_goes_on_after_the_digest(tmp_path):
    signed = packet.signed_interest(NAME, b"body", make_org(tmp_path, "a").credential("user"), NOW, b"nonce")
    extended = Interest((*signed.name, *names.generic("more")), tail=signed.tail)
    assert packet.parse_interest(extended.wire).signature is None


def test_nacks_and_pit_tokens_use_the_standard_link_protocol():
    interest = Interest(NAME, b"1234")
    ours = stock.parse_lp_packet_v2(packet.wrap(Nack(interest, Reason.CONGESTION), b"token"))
    assert (ours.nack.nack_reason, bytes(ours.pit_token), bytes(ours.fragment)) == (
        50,
        b"token",
        interest.wire,
    )
    assert packet.unwrap(bytes(stock.make_network_nack(interest.wire, 150))) == (Nack(interest, 150), b"")


@pytest.mark.parametrize(
    "value",
    [
        b"",
        element(7, b""),
        element(7, b"\x08\x09short"),
        names.encode(NAME) + element(10, b"123"),
        names.encode(NAME) + element(36, b"parameters with no digest"),
        names.encode((*NAME, element(2, bytes(32)))) + element(36, b"wrong digest"),
        names.encode(NAME) + element(31, b"unknown and critical"),
        names.encode(NAME) * 2,
        names.encode(names.generic(*"x" * 65)),
    ],
)
def test_a_malformed_interest_is_refused(value):
    with pytest.raises(BadPacket):
        packet.unwrap(element(5, value))


SAMPLES = [
    packet.wrap(Nack(Interest(NAME, b"1234", hint=NAME, hop_limit=3), 50), b"token"),
    packet.unsigned_interest(NAME, b"parameters").wire,
    packet.make_data(NAME, b"content").wire,
]


@given(st.sampled_from(SAMPLES), st.integers(0, 200), st.integers(0, 4), st.binary(max_size=4))
def test_damaged_bytes_give_a_packet_or_bad_packet_and_nothing_else(wire, at, removed, inserted):
    with suppress(BadPacket):
        found, _ = packet.unwrap(wire[:at] + inserted + wire[at + removed :])
        assert found is None or packet.unwrap(packet.wrap(found))[0] == found
