"""Run a job, then write a public file to stdout, with python-ndn's ndn.app.

NDN_CLIENT_TRANSPORT says where to connect. The signatures of answers are not checked: trust that forwarder.
"""

import sys

from common import User, arguments
from ndn.app import NDNApp
from ndn.app_support.segment_fetcher import segment_fetcher
from ndn.encoding import Name
from ndn.security import KeychainDigest

# Without a keychain, NDNApp may create pib.db in the working folder.
app = NDNApp(keychain=KeychainDigest())


async def send(name, parameters, signer):
    _, _, content = await app.express_interest(name, parameters, signer=signer, must_be_fresh=True)
    return content


async def fetch(file, out):
    _, _, metadata = await app.express_interest(f"{file}/32=metadata", can_be_prefix=True, must_be_fresh=True)
    async for content in segment_fetcher(app, Name.from_bytes(metadata)):
        out.write(content or b"")


async def main(args):
    await User(args.keys, send).run(args.home, args.app, args.params)
    await fetch(args.file, sys.stdout.buffer)
    app.shutdown()


if __name__ == "__main__":
    app.run_forever(main(arguments(__doc__)))
