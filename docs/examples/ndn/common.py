"""What with_app.py and with_appv2.py share: the arguments, the user's key, and the requests of a job."""

import argparse
import asyncio
import base64
import os
import sys
import time
from pathlib import Path

import msgpack
from ndn.encoding import Component, Name, parse_data
from ndn.security import Sha256WithEcdsaSigner
from ndn.types import InterestTimeout

TRIES = 5


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("keys", type=Path, help="the folder that has user.key and user.cert")
    parser.add_argument("home", help="the agent that keeps the job: ORG/FINGERPRINT/agent/CLUSTER")
    parser.add_argument("file", help="a public file, as in /ndn/k8s/data/uni-a/refs/ecoli.fa")
    parser.add_argument("app")
    parser.add_argument("params", nargs="*", metavar="KEY=VALUE")
    return parser.parse_args()


class User:
    """`send(name, parameters, signer)` expresses a signed Interest and returns the content of its Data."""

    def __init__(self, keys, send):
        self.send = send
        self.certs = [base64.b64decode(line) for line in (keys / "user.cert").read_text().split()]
        certificate_name, *_ = parse_data(self.certs[0])
        self.signer = Sha256WithEcdsaSigner(certificate_name, (keys / "user.key").read_text())

    async def request(self, name, **fields):
        # python-ndn's signer adds no SignatureTime, so expires_at is needed.
        fields |= {"id": os.urandom(16), "expires_at": int(time.time()) + 60, "certs": self.certs}
        for _ in range(TRIES):
            try:
                answer = msgpack.unpackb(await self.send(name, msgpack.packb(fields), self.signer))
            except InterestTimeout:
                continue  # With the same id, a submission whose answer was lost is the same job.
            if "error" not in answer:
                return answer
            if answer.get("code") != "again":
                raise RuntimeError(answer["error"])
            fields["id"] = os.urandom(16)
            await asyncio.sleep(1)
        raise RuntimeError(f"gave up on {Name.to_str(name)}")

    async def run(self, home, app, pairs):
        """Submit a job, and follow it until it is Completed."""
        params = {}
        for pair in pairs:
            key, _, value = pair.partition("=")
            params.setdefault(key, []).append(value)
        # In a URI, "app=" would be read as a component's type.
        name = [*Name.from_str("/ndn/k8s/compute"), Component.from_bytes(f"app={app}".encode())]
        job = await self.request(name, home=home, params=params)
        while job["state"] in ("Pending", "Running"):
            # The agent holds its answer while these two stay the same, so the loop needs no pause.
            last = {"state": job["state"], "reason": job["reason"]}
            job = await self.request(f"/ndn/k8s/status/{job['id']}", **last)
        print(job["id"], job["state"], job["reason"], file=sys.stderr)
        if job["state"] != "Completed":
            raise RuntimeError("the job did not complete")
