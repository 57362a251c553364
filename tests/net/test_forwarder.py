import asyncio

from lidc_agent.net import forwarder as rules
from lidc_agent.net.face import Face, Scope
from lidc_agent.net.forwarder import Forwarder
from lidc_agent.net.name import generic
from lidc_agent.net.packet import Interest, Nack, Reason, make_data
from simulator.host import SimHost

NAME = generic("a", "b")
DATA = make_data(NAME, b"content")


class Probe(Face):
    congested = False

    def __init__(self, forwarder, scope=Scope.PEER, route=None, relayed=False):
        super().__init__()
        self.scope, self.sent, self.tokens = scope, [], []
        forwarder.attach(self)
        if route is not None:
            forwarder.fib.add(route, self, relayed)

    def send(self, packet, token=b""):
        self.sent.append(packet)
        self.tokens.append(token)

    def receive(self, packet, token=b""):
        self.on_packet(self, packet, token)

    @property
    def nacks(self):
        return [packet.reason for packet in self.sent if isinstance(packet, Nack)]


def line(scope=Scope.PEER):
    forwarder = Forwarder(SimHost("net"), region=generic("me"))
    return forwarder, Probe(forwarder, scope), Probe(forwarder, route=generic("a"))


async def test_an_interest_takes_the_longest_prefix_and_data_returns_once_with_the_token():
    forwarder, down, short = line()
    long = Probe(forwarder, route=NAME)
    down.receive(Interest(NAME, b"1111", hop_limit=5), b"token")
    long.receive(DATA)
    long.receive(DATA)
    assert (short.sent, [interest.hop_limit for interest in long.sent]) == ([], [4])
    assert (down.sent, down.tokens) == ([DATA], [b"token"])


async def test_the_same_name_from_two_faces_goes_upstream_once():
    forwarder, down, up = line()
    second = Probe(forwarder)
    down.receive(Interest(NAME, b"1111"))
    second.receive(Interest(NAME, b"2222"))
    up.receive(DATA)
    assert (len(up.sent), down.sent, second.sent) == (1, [DATA], [DATA])


async def test_only_can_be_prefix_is_satisfied_by_a_longer_name():
    forwarder, down, up = line()
    exact = Probe(forwarder)
    down.receive(Interest(generic("a"), b"1111", can_be_prefix=True))
    exact.receive(Interest(generic("a"), b"2222"))
    up.receive(DATA)
    assert (down.sent, exact.sent) == ([DATA], [])


async def test_data_that_nobody_asked_of_that_face_or_that_comes_late_is_dropped():
    forwarder, down, up = line()
    down.receive(Interest(NAME, b"1111", lifetime_ms=100))
    Probe(forwarder).receive(DATA)
    await asyncio.sleep(0.2)
    up.receive(DATA)
    assert down.sent == []


async def test_a_loop_a_spent_hop_limit_and_an_unknown_name_are_nacked():
    _, down, up = line()
    down.receive(Interest(NAME, b"1111"))
    up.receive(Interest(NAME, b"1111"))
    down.receive(Interest(generic("a", "c"), b"2222", hop_limit=1))
    down.receive(Interest(generic("a", "d"), b"3333", hop_limit=0))
    down.receive(Interest(generic("unknown"), b"4444"))
    assert (len(up.sent), up.nacks, down.nacks) == (2, [Reason.DUPLICATE], [Reason.NO_ROUTE] * 3)


async def test_a_nack_or_a_closed_face_moves_the_interest_to_the_next_hop():
    forwarder, down, last = line()
    closing, nacking = Probe(forwarder, route=generic("a")), Probe(forwarder, route=generic("a"))
    down.receive(Interest(NAME, b"1111"))
    nacking.receive(Nack(nacking.sent[0], Reason.NO_ROUTE))
    closing.close()
    assert (len(closing.sent), down.sent) == (1, [])
    last.receive(Nack(last.sent[0], Reason.CONGESTION))
    assert down.nacks == [Reason.CONGESTION]


async def test_a_hint_routes_an_interest_until_it_has_arrived():
    forwarder, down, by_name = line()
    by_hint = Probe(forwarder, route=generic("you"))
    down.receive(Interest(generic("a", "1"), b"1111", hint=generic("you")))
    down.receive(Interest(generic("a", "2"), b"2222", hint=generic("me")))
    assert [[interest.nonce for interest in face.sent] for face in (by_hint, by_name)] == [
        [b"1111"],
        [b"2222"],
    ]


async def test_a_relay_is_used_for_our_users_but_never_for_a_peer():
    forwarder, peer, _ = line()
    user, relay = Probe(forwarder, Scope.USER), Probe(forwarder, route=generic("far"), relayed=True)
    peer.receive(Interest(generic("far", "1"), b"1111"))
    user.receive(Interest(generic("far", "2"), b"2222"))
    assert (peer.nacks, [interest.nonce for interest in relay.sent]) == ([Reason.NO_ROUTE], [b"2222"])


async def test_a_stranger_reaches_only_the_handshake_which_is_never_forwarded():
    forwarder, stranger, up = line(Scope.STRANGER)
    listener, beyond = (
        Probe(forwarder, Scope.SELF, generic("localhop", "listener")),
        Probe(forwarder, route=rules.LOCALHOP),
    )
    stranger.receive(Interest(NAME, b"1111"))
    stranger.receive(Interest(generic("localhop", "listener"), b"2222", hint=NAME))
    stranger.receive(Interest(generic("localhop", "else"), b"3333"))
    stranger.receive(Interest(generic("localhop", "listener"), b"4444"))
    assert (up.sent, beyond.sent, len(listener.sent), len(stranger.nacks)) == ([], [], 1, 3)


async def test_a_face_past_its_quota_is_nacked_while_others_are_served_and_recovers_on_expiry():
    forwarder, greedy, up = line()
    up.scope, quota = Scope.SELF, rules.MAX_PENDING_PER_FACE[Scope.PEER]
    for number in range(quota + 10):
        greedy.receive(Interest(generic("a", str(number)), lifetime_ms=10**9))
    Probe(forwarder).receive(Interest(NAME))
    assert (len(up.sent), greedy.nacks) == (quota + 1, [Reason.CONGESTION] * 10)
    await asyncio.sleep(rules.MAX_LIFETIME_S + 1)
    greedy.receive(Interest(NAME))
    assert len(up.sent) == quota + 2


async def test_nothing_more_is_queued_for_or_taken_from_a_face_that_is_not_reading():
    _, down, up = line()
    for face in (up, down):
        up.congested, down.congested = face is up, face is down
        down.receive(Interest(NAME))
    assert (up.sent, down.nacks) == ([], [Reason.CONGESTION] * 2)


def ask_many(face, how_many):
    for number in range(how_many):
        face.receive(Interest(generic("a", f"{id(face)}-{number}")))


async def test_a_party_has_one_quota_for_all_its_faces_and_a_smaller_one_for_what_is_relayed():
    for scope, quota in (
        (Scope.SELF, rules.MAX_PENDING_PER_PARTY),
        (Scope.PEER, rules.MAX_RELAYED_PER_PARTY),
    ):
        forwarder, other, up = line()
        up.scope = scope
        for face in [Probe(forwarder) for _ in range(5)]:
            face.party = "greedy"
            ask_many(face, 1000)
        ask_many(other, 1)
        assert (len(up.sent), other.nacks) == (quota + 1, [])


async def test_a_crowded_table_is_kept_for_parties_that_have_few():
    forwarder, late, up = line()
    for _ in range(rules.CROWDED // 1024):
        ask_many(Probe(forwarder), 1024)
    ask_many(late, rules.FEW_PENDING + 1)
    assert (len(up.sent), late.nacks) == (rules.CROWDED + rules.FEW_PENDING, [Reason.CONGESTION])


async def test_an_interest_for_a_prefix_does_not_overhear_the_answer_to_another():
    forwarder, down, up = line()
    listener = Probe(forwarder)
    listener.receive(Interest(generic("a"), can_be_prefix=True))
    down.receive(Interest(NAME))
    up.receive(DATA)
    assert (down.sent, listener.sent) == ([DATA], [])


async def test_a_hint_cannot_divert_an_interest_that_another_face_waits_for():
    forwarder, down, up = line()
    thief, accomplice = Probe(forwarder), Probe(forwarder, route=generic("elsewhere"))
    down.receive(Interest(NAME))
    for _ in range(2):
        thief.receive(Interest(NAME, hint=generic("elsewhere")))
    up.receive(DATA)
    assert (accomplice.sent, down.sent) == ([], [DATA])


async def test_data_that_is_too_large_for_the_face_that_asked_becomes_a_nack():
    forwarder, narrow, up = line()
    wide, large = Probe(forwarder), make_data(NAME, bytes(20_000))
    wide.wide = True
    narrow.receive(Interest(NAME, b"1111"))
    wide.receive(Interest(NAME, b"2222"))
    up.receive(large)
    assert (narrow.nacks, len(narrow.sent), wide.sent) == ([Reason.NO_ROUTE], 1, [large])
