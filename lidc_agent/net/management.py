"""NFD's commands for registering a name prefix. The agent sends them to a site's NFD, and answers local programs.

python-ndn encodes them. It is imported only when a command is handled, because it adds 3 MB to the process.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager

from lidc_agent.errors import LidcError
from lidc_agent.host.clock import Host
from lidc_agent.net import name as names
from lidc_agent.net import tlv
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.face import Face
from lidc_agent.net.name import Name
from lidc_agent.net.packet import Signer, signed_interest

RIB = names.generic("localhost", "nfd", "rib")
REMOTE_RIB = names.generic("localhop", "nfd", "rib")
CONTROL_RESPONSE = 101


class NfdClient:
    def __init__(self, endpoint: Endpoint, signer: Signer, host: Host) -> None:
        self._endpoint = endpoint
        self._signer = signer
        self._host = host
        self._signed_at = 0.0

    async def command(self, face: Face, verb: str, prefix: Name, cost: int = 0) -> None:
        from ndn.app_support import nfd_mgmt

        parameters = nfd_mgmt.ControlParameters()
        parameters.cp = nfd_mgmt.ControlParametersValue()
        parameters.cp.name = list(prefix)
        parameters.cp.cost = cost if verb == "register" else None
        rib = REMOTE_RIB if face.is_remote_nfd else RIB
        name = (*rib, *names.generic(verb), tlv.element(names.GENERIC, bytes(parameters.encode())))
        # NFD accepts a command only if it is at least a millisecond later than the last one from the same key.
        self._signed_at = max(self._host.now(), self._signed_at + 0.002)
        interest = signed_interest(name, b"", self._signer, self._signed_at, self._host.secret(8))
        content = (await self._endpoint.express(interest, face)).content
        with _parsing("NFD's answer"):
            # Not `parse_response`, which fails on a refusal that has no body.
            answer = nfd_mgmt.ControlResponse.parse(tlv.fields(content).get(CONTROL_RESPONSE, b""))
        if answer.status_code != 200:
            text = (answer.status_text or "")[:200]
            raise LidcError(f"NFD would not {verb} {names.to_uri(prefix)}: {answer.status_code} {text}")


def read_command(name: Name) -> tuple[str, Name]:
    """Return a command's verb and prefix. In the older form, the signature follows in further components."""
    from ndn.app_support import nfd_mgmt

    if len(name) < len(RIB) + 2:
        raise tlv.BadPacket("a command needs a verb and parameters")
    verb, parameters = name[len(RIB) : len(RIB) + 2]
    wire = names.value_of(parameters)
    # python-ndn silently cuts short an element that overruns its container, which would register another prefix.
    for value in tlv.fields(wire).values():
        tlv.fields(value)
    with _parsing("the command"):
        given = nfd_mgmt.ControlParameters.parse(wire).cp
        components = b"".join(given.name or ()) if given else b""
    return names.text_of(verb), names.decode(components)


def response(code: int, text: str, prefix: Name, face_id: int) -> bytes:
    """Encode NFD's answer. It has a body even after an error, because python-ndn's client requires one."""
    from ndn.app_support import nfd_mgmt

    answer = nfd_mgmt.ControlResponse()
    answer.status_code = code
    answer.status_text = text.encode()  # python-ndn miscounts a `str` that is not ASCII.
    answer.body = body = nfd_mgmt.ControlParametersValue()
    body.name = list(prefix)
    body.face_id = face_id
    body.origin = body.cost = 0
    body.flags = nfd_mgmt.RouteFlags.CHILD_INHERIT
    return tlv.element(CONTROL_RESPONSE, bytes(answer.encode()))


@contextmanager
def _parsing(what: str) -> Iterator[None]:
    from ndn.encoding import DecodeError

    try:
        yield
    except (DecodeError, ValueError, IndexError, TypeError, struct.error):
        raise tlv.BadPacket(f"{what} is malformed") from None
