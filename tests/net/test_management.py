import pytest
from ndn.app_support.nfd_mgmt import make_command_v2, parse_response

from lidc_agent.net import name as names
from lidc_agent.net.management import RIB, read_command, response
from lidc_agent.net.tlv import BadPacket, element

PREFIX = names.generic("lab", "sensor")


def command(parameters):
    return (*RIB, *names.generic("register"), element(names.GENERIC, parameters))


def test_a_stock_command_is_read():
    name = tuple(map(bytes, make_command_v2("rib", "register", name="/lab/sensor", cost=3)))
    assert read_command(name) == ("register", PREFIX)


@pytest.mark.parametrize("prefix", [PREFIX, ()])
def test_a_stock_client_reads_a_refusal_in_any_language(prefix):
    answer = parse_response(response(403, "refusé", prefix, 256))
    assert (answer["status_code"], answer["status_text"], answer["face_id"]) == (403, "refusé", 256)
    assert tuple(map(bytes, answer["name"])) == prefix


def test_a_command_that_is_cut_short_or_altered_is_read_whole_or_refused():
    wire = element(104, names.encode(PREFIX))
    for end in range(len(wire)):
        with pytest.raises(BadPacket):
            read_command(command(wire[:end]))
    for at in range(len(wire)):
        for byte in range(256):
            altered = wire[:at] + bytes([byte]) + wire[at + 1 :]
            try:
                _, prefix = read_command(command(altered))
            except BadPacket:
                continue
            assert names.encode(prefix) in altered
