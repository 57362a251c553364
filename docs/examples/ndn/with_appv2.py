"""Run a job, then write a public file to stdout, with python-ndn's ndn.appv2.

NDN_CLIENT_TRANSPORT says where to connect. The signatures of answers are not checked: trust that forwarder.
"""

import sys
from itertools import count

from common import User, arguments
from ndn.appv2 import NDNApp, pass_all
from ndn.encoding import Component, Name

app = NDNApp()


async def send(name, parameters, signer):
    _, content, _ = await app.express(name, pass_all, parameters, signer, must_be_fresh=True)
    return content


async def fetch(file, out):
    _, metadata, _ = await app.express(
        f"{file}/32=metadata", pass_all, can_be_prefix=True, must_be_fresh=True
    )
    versioned = Name.from_bytes(metadata)
    for segment in map(Component.from_segment, count()):
        _, content, context = await app.express([*versioned, segment], pass_all)
        out.write(content or b"")
        if context["meta_info"].final_block_id == segment:
            return


async def main(args):
    await User(args.keys, send).run(args.home, args.app, args.params)
    await fetch(args.file, sys.stdout.buffer)
    app.shutdown()


if __name__ == "__main__":
    app.run_forever(main(arguments(__doc__)))
