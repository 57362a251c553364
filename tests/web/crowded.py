"""A real agent whose database is filled directly: 200 clusters in 14 cities, 10,000 jobs, and two days of usage.

The other clusters' records are signed by real keys, and give no address, so the agent dials nobody.
"""

import math
import random
import time
from base64 import b32encode
from contextlib import closing

from msgspec.structs import replace

from lidc_agent.folder.layout import Folder
from lidc_agent.grouping.hierarchy import WITHIN_MS
from lidc_agent.grouping.methods import surveyed
from lidc_agent.home.job import JobRecord
from lidc_agent.host.clock import Host
from lidc_agent.overlay.layout import tag
from lidc_agent.overlay.records import Record, announce, introduce
from lidc_agent.protocol.codec import decode, encode
from lidc_agent.protocol.gossip import Position, Profile
from lidc_agent.protocol.offer import Offer
from lidc_agent.protocol.resources import Resources
from lidc_agent.protocol.versions import PROTOCOL_VERSION
from lidc_agent.trust.chain import Credential, verify_chain
from lidc_agent.trust.keys import PrivateKey
from lidc_agent.trust.keystore import Keystore
from simulator.disk import SimStorage

CLUSTERS, JOBS = 200, 10_000
# Where each lies, in milliseconds.
CITIES = {
    "zurich": (0, 0), "oslo": (8, 30), "madrid": (-26, -20), "athens": (32, -22), "boston": (-92, 14),
    "austin": (-125, -22), "seattle": (-160, 26), "santiago": (-105, -92), "cape-town": (20, -105),
    "pune": (92, -42), "seoul": (150, 22), "singapore": (138, -52), "sydney": (185, -100), "tartu": (38, 26),
}  # fmt: skip
KINDS = ("hpc", "gpu", "k8s", "bio", "lab")
APPS = ("BLAST", "compress", "bowtie2", "spades", "Magic-BLAST", "python")


def rtt_ms(one, other):
    return 2.5 + math.dist(*(CITIES[name.partition("/")[0]] for name in (one, other)))


def fill(site, spare):
    """`site` is the stopped agent of the org zurich, and has one ended job."""
    folder, chance = Folder(site.dir), random.Random(1)
    with closing(folder.database()) as database, database.transaction():
        for wire in _records(folder.keystore, spare, chance):
            database.execute("REPLACE INTO records VALUES (?, ?)", Record(wire).key.hex(), wire)
        job, now = decode(database.value("SELECT body FROM jobs"), JobRecord), time.time()
        for number in range(1, JOBS):
            state = "Failed" if number % 100 == 0 else "Completed"
            name = f"{job.id[:7]}{b32encode(chance.randbytes(10)).decode().lower()}"
            copy = replace(job, id=name, state=state, submitted_at=now - 17 * (JOBS - number))
            row = copy.id, job.owner.uid, state, encode(copy)
            database.execute("INSERT INTO jobs VALUES (NULL, ?, ?, 1, ?, 0, ?)", *row)
            [org] = chance.choices(list(CITIES), [1 / (1 + n) for n in range(len(CITIES))])
            cpu_s = chance.uniform(0, 2000) * (1.3 + math.sin(number / 800))
            row = (
                chance.choice(("given", "received")),
                copy.id,
                org,
                org,
                copy.submitted_at,
                cpu_s,
                4096 * cpu_s,
            )
            database.execute("INSERT INTO usage VALUES (?, ?, 1, ?, ?, '', '', 'sh', ?, ?, ?, 0, NULL)", *row)


def _records(ours, spare, chance):
    host, stores, wires, keys = Host(), {"zurich": ours}, [], []
    for city in list(CITIES)[1:]:
        stores[city] = Keystore(spare / city, SimStorage())
        stores[city].found_org(city, "main", "ada", host)
        wires.append(
            introduce(ours.credential("agent"), stores[city].identity("agent").principal.org, host.now())
        )
    for number in range(CLUSTERS - 1):
        [city], key = chance.choices(list(CITIES), [3, 1, 1, 1] * 3 + [1, 1]), PrivateKey.generate(host)
        certs = stores[city].certify("agent", f"{KINDS[number % 5]}{number // 5}", key.public, host.now())
        keys.append(Credential(verify_chain(certs), key))
    names = [str(key.principal) for key in keys]
    places = surveyed(
        [key.principal.uid for key in keys], lambda a, b: round(rtt_ms(names[a], names[b]), 1), WITHIN_MS
    ).places
    for key in keys:
        apps = tuple(Offer(app, "", bytes(32), {}, Resources(1, 1024)) for app in chance.sample(APPS, 3))
        place = places[tag(key.principal)]
        wires += [
            announce(key, Profile(apps=apps, protocol=PROTOCOL_VERSION), (1, 1)),
            announce(key, Position(dict(place.landmarks), dict(place.others)), (1, 2)),
        ]
    return wires
