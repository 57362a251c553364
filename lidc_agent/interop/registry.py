"""Lets programs on this machine register name prefixes with the agent, as they would with NFD."""

from collections.abc import Callable, Sequence
from itertools import count

from lidc_agent.errors import LidcError
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.face import Face
from lidc_agent.net.management import REMOTE_RIB, RIB, read_command, response
from lidc_agent.net.name import Name
from lidc_agent.net.packet import Data, Interest, make_data

MAX_PREFIXES_PER_FACE = 256


class Registry:
    def __init__(self, endpoint: Endpoint, allowed: Sequence[Name], is_local: Callable[[Face], bool]) -> None:
        self._fib = endpoint.forwarder.fib
        self._allowed = allowed
        self._is_local = is_local
        self._numbers = count(256)
        self._faces: dict[Face, tuple[int, set[Name]]] = {}
        for prefix in (RIB, REMOTE_RIB):
            endpoint.serve(prefix, self._answer)

    async def _answer(self, interest: Interest, face: Face) -> Data | None:
        """The signature is not checked. The face shows that the program is local, and lidc.toml limits its prefixes."""
        if face.closed or not self._is_local(face):
            return None
        if face not in self._faces:
            self._faces[face] = next(self._numbers), set()
            face.on_close.append(self._faces.__delitem__)
        try:
            verb, prefix = read_command(interest.name)
            code, text = self._obey(verb, prefix, face)
        except LidcError as error:
            prefix, code, text = (), 400, str(error)
        return make_data(interest.name, response(code, text, prefix, self._faces[face][0]))

    def _obey(self, verb: str, prefix: Name, face: Face) -> tuple[int, str]:
        held = self._faces[face][1]
        if verb == "unregister":
            held.discard(prefix)
            self._fib.remove(prefix, face)
        elif verb != "register":
            return 501, "only register and unregister are supported"
        elif not any(prefix[: len(allowed)] == allowed for allowed in self._allowed):
            return 403, "the agent's owner has not listed that prefix in `register`, under [ndn] in lidc.toml"
        elif len(held | {prefix}) > MAX_PREFIXES_PER_FACE:
            return 403, f"a program may register {MAX_PREFIXES_PER_FACE} prefixes"
        else:
            held.add(prefix)
            self._fib.add(prefix, face)
        return 200, "OK"
