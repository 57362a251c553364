"""The calls that store, share, find and read datasets.

The *origin* of a dataset is the agent where it was put. Any agent with a copy is a *holder*, and serves it to whoever
shows the origin's permit, or a delegation of that permit.
"""

from typing import Annotated

from msgspec import Meta, field

from lidc_agent.protocol.calls import LARGE_BYTES, MEDIUM_BYTES, Call, Nonce, Nothing, Proof, Ticket
from lidc_agent.protocol.codec import Count, Digest, Model, Signable, Text
from lidc_agent.protocol.data import Listing, Manifest
from lidc_agent.protocol.identity import Chain, Org, Principal
from lidc_agent.protocol.request import MAX_INPUT_FILES, JobId
from lidc_agent.protocol.terms import Rule

MAX_HOLDERS = 8
MAX_READERS = 1000
MAX_WITHDRAWALS = 2000

Holders = Annotated[tuple[Principal, ...], Meta(max_length=MAX_HOLDERS)]
Tag = Annotated[bytes, Meta(max_length=16)]
Readers = Annotated[tuple[Text, ...], Meta(max_length=MAX_READERS)]


class Permit(Signable, frozen=True):
    """Signed by a dataset's origin. It lets `user` read the dataset through `agent`, which is of the user's org."""

    KIND = "permit"

    origin: Principal = field(name="keeper")
    manifest: bytes
    user: Principal
    agent: Principal
    # None in a permit that an origin gives itself.
    until: Count | None = None
    # For a part of a dataset: the digest of the whole, and the path inside it.
    whole: bytes = b""
    inner: Text = ""
    # A job that reads it runs only where these hold.
    rules: Annotated[tuple[Rule, ...], Meta(max_length=2)] = ()
    # For a job's outputs: that job's --require. A job that has none of its own inherits it.
    makers_require: Rule | None = None
    # The dataset's tag in its origin's list of withdrawals, and the number of the latest when this was signed.
    tag: Tag = b""
    withdrawals: Count = 0


class Delegation(Signable, frozen=True):
    """Signed by a permit's agent. It lets the user's own program, or the runner of one attempt, use the permit."""

    KIND = "loan"

    permit: Digest
    reader: Principal
    until: Count
    job: JobId | None = None
    attempt: Count = 0


class Read(Model, frozen=True):
    permit: bytes
    delegation: bytes = field(name="loan", default=b"")
    # The reader has just got a chunk that fails its hash, so an origin reads its files again.
    suspect: bool = False


class Opened(Model, frozen=True):
    listing: Listing
    # For the listed files, end to end.
    ticket: Ticket


class Reference(Model, frozen=True):
    name: Text
    # It is an app's default, or follows from an accession: the user did not name it.
    by_app: bool = False


class Find(Model, frozen=True):
    references: Annotated[tuple[Reference, ...], Meta(max_length=MAX_INPUT_FILES)]
    user: Principal
    # The user's own call that names them. Without it, only what the user's whole org may read is found.
    proof: Proof | None = None


class FoundDataset(Model, frozen=True):
    # Empty if the dataset does not exist, or if this user may not read it.
    permit: bytes = b""
    holders: Holders = ()


class FoundDatasets(Model, frozen=True):
    kept: Annotated[tuple[FoundDataset, ...], Meta(max_length=MAX_INPUT_FILES)]


class Withdrawal(Model, frozen=True, array_like=True):
    tag: Tag
    number: Count


class WithdrawnSince(Model, frozen=True):
    number: Count


class Withdrawn(Model, frozen=True):
    """An origin's withdrawals, in order of number. After a full page there may be more."""

    withdrawals: Annotated[tuple[Withdrawal, ...], Meta(max_length=MAX_WITHDRAWALS)]


class Renew(Model, frozen=True):
    """Asks whether a user who has pinned a copy may still read it. With her last permit, asks for a new one too."""

    user: Principal
    manifest: bytes
    permit: bytes = b""


class Renewed(Model, frozen=True):
    readable: bool = False
    permit: bytes = b""


class Named(Model, frozen=True):
    name: Text


class Located(Model, frozen=True):
    read: Read
    origin: Chain = field(name="keeper")
    # The nearest first. The agent has opened routes to them.
    holders: Annotated[tuple[Chain, ...], Meta(max_length=MAX_HOLDERS)]


class Change(Model, frozen=True):
    """Changes who may read a dataset, and where it may go. A reader is an org, a user or USER@ORG."""

    name: Text
    add: Readers = ()
    remove: Readers = ()
    public: bool | None = None
    # Remove all readers before the other changes are applied.
    private: bool = False
    require: Text | None = None


class Access(Model, frozen=True):
    public: bool = False
    orgs: tuple[Org, ...] = ()
    users: tuple[Principal, ...] = ()
    require: Text = ""
    pinned: bool = False


class Described(Model, frozen=True):
    manifest: Manifest
    access: Access = Access()
    # The folder on the origin's disk, if it is published in place.
    root: Text = ""
    # It is another agent's, and the user has pinned a copy here.
    copy: bool = False


class Selection(Model, frozen=True):
    """The globs of --exclude and --include, for a folder that is sent."""

    exclude: tuple[Text, ...] = ()
    include: tuple[Text, ...] = ()


WHOLE_FOLDER = Selection()


class Put(Model, frozen=True):
    # Identifies this put in later `await-put` calls.
    id: Nonce
    name: Text
    # Either the user's files, or a path on the agent's own disk.
    source: Opened | None = None
    in_place: Text = ""
    require: Text | None = None
    # For a folder that is published in place.
    selection: Selection = WHOLE_FOLDER


class Pin(Model, frozen=True):
    id: Nonce
    name: Text
    pinned: bool = True


class PutId(Model, frozen=True):
    id: Nonce


class Stored(Model, frozen=True):
    # None while the agent is still at work.
    manifest: Manifest | None = None
    done_bytes: Count = 0
    total_bytes: Count = 0


class Datasets(Model, frozen=True):
    datasets: tuple[Described, ...]
    # The path from which to go on.
    next: Text = ""


class After(Model, frozen=True):
    path: Text = ""


PUT = Call("put", "own user", Put, Stored, LARGE_BYTES)
PIN = Call("pin", "own user", Pin, Stored)
AWAIT_PUT = Call("await-put", "own user", PutId, Stored)
OPEN = Call("open", "own user", Named, Located, reply_bytes=MEDIUM_BYTES)
LIST = Call("list", "own user", After, Datasets, reply_bytes=LARGE_BYTES)
SHARE = Call("share", "own user", Change, Described, MEDIUM_BYTES, MEDIUM_BYTES)
REMOVE = Call("remove", "own user", Named, Nothing)
FIND = Call("find", "agent", Find, FoundDatasets, MEDIUM_BYTES, LARGE_BYTES)
WITHDRAWN = Call("withdrawn", "agent", WithdrawnSince, Withdrawn, reply_bytes=MEDIUM_BYTES)
RENEW_PERMIT = Call("renew-permit", "agent", Renew, Renewed, MEDIUM_BYTES, MEDIUM_BYTES)
# Refused unless the callee is that file's origin, and the file is public.
PUBLISHES = Call("publishes", "agent", Named, Nothing)
READ = Call("read", "agent", Read, Opened, MEDIUM_BYTES, LARGE_BYTES)
USER_READ = Call("read", "user", Read, Opened, MEDIUM_BYTES, LARGE_BYTES)
