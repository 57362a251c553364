import asyncio
from dataclasses import dataclass

from lidc_agent.net.fair_queue import (
    MAX_UNREAD_BYTES_PER_PARTY,
    PACKETS_PER_PASS,
    FairQueue,
    oldest_of_the_largest,
)


@dataclass(eq=False)
class Transport:
    unread_bytes: int
    aborted: bool = False

    def get_write_buffer_size(self):
        return self.unread_bytes

    def is_closing(self):
        return self.aborted

    def abort(self):
        self.aborted = True


async def test_a_party_with_many_connections_is_read_no_more_than_one_with_few():
    fair_queue, read = FairQueue(), []

    def connection(party, packets):
        def go_on():
            while packets and fair_queue.take(party, go_on):
                read.append(packets.pop())

        go_on()

    for _ in range(10):
        connection("many", ["many"] * 100)
    connection("few", ["few"] * 100)
    await asyncio.sleep(1)
    assert len(read) == 1100
    assert "few" not in read[2 * (100 + PACKETS_PER_PASS) :]


def test_past_its_limit_of_unread_bytes_a_party_loses_its_fullest_connection():
    fair_queue, third = FairQueue(), MAX_UNREAD_BYTES_PER_PARTY // 3
    other, *theirs = (Transport(size) for size in (2 * third, third, third + 9, third))
    fair_queue.wrote("other", other)
    for transport in theirs:
        fair_queue.wrote("greedy", transport)
    assert [transport.aborted for transport in (other, *theirs)] == [False, False, True, False]


def test_the_party_with_most_connections_makes_way():
    assert oldest_of_the_largest({1: "few", 2: "many", 3: "many"}) == 2
