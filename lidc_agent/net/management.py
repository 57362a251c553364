"""The commands by which a program registers a prefix at NFD: giving them, and answering them as NFD does."""

from lidc_agent.errors import LidcError
from lidc_agent.host.clock import Host
from lidc_agent.net import name as names
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.face import Face
from lidc_agent.net.name import Name
from lidc_agent.net.packet import Signer, signed_interest
from lidc_agent.net.tlv import BadPacket, element, fields, natural, read_natural

RIB = names.generic("localhost", "nfd", "rib")
REMOTE_RIB = names.generic("localhop", "nfd", "rib")
RESPONSE, STATUS_CODE, STATUS_TEXT, PARAMETERS, FACE_ID, COST, FLAGS, ORIGIN = (
    101,
    102,
    103,
    104,
    105,
    106,
    108,
    111,
)
CHILD_INHERIT = 1


class Commander:
    def __init__(self, endpoint: Endpoint, signer: Signer, host: Host) -> None:
        self._endpoint = endpoint
        self._signer = signer
        self._host = host
        self._signed_at = 0.0

    async def command(self, face: Face, verb: str, prefix: Name, cost: int = 0) -> None:
        # NFD takes a key's commands only if their times, in milliseconds, rise.
        self._signed_at = max(self._host.now(), self._signed_at + 0.002)
        parameters = names.encode(prefix) + element(COST, natural(cost)) * (verb == "register")
        name = (*RIB, *names.generic(verb), element(names.GENERIC, element(PARAMETERS, parameters)))
        interest = signed_interest(name, b"", self._signer, self._signed_at, self._host.secret(8))
        answer = fields(fields((await self._endpoint.express(interest, face)).content).get(RESPONSE, b""))
        if (code := read_natural(answer.get(STATUS_CODE, b""))) != 200:
            text = answer.get(STATUS_TEXT, b"")[:200].decode(errors="replace")
            raise LidcError(f"NFD would not {verb} {names.to_uri(prefix)}: {code} {text}")


def read_command(name: Name) -> tuple[str, Name]:
    """Its verb and prefix. The older form has its signature in further components."""
    if len(name) < len(RIB) + 2:
        raise BadPacket("a command needs a verb and parameters")
    verb, parameters = name[len(RIB) : len(RIB) + 2]
    given = fields(fields(names.value_of(parameters)).get(PARAMETERS, b""))
    return names.text_of(verb), names.decode(given.get(names.NAME, b""))


def response(code: int, text: str, prefix: Name, face_id: int) -> bytes:
    """python-ndn wants the body even with an error."""
    numbers = (FACE_ID, face_id), (ORIGIN, 0), (COST, 0), (FLAGS, CHILD_INHERIT)
    body = names.encode(prefix) + b"".join(element(kind, natural(number)) for kind, number in numbers)
    status = element(STATUS_CODE, natural(code)) + element(STATUS_TEXT, text.encode())
    return element(RESPONSE, status + element(PARAMETERS, body))
