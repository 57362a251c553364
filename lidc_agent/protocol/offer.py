"""What a cluster announces about an app. Requests are checked against it."""

from typing import Annotated

from msgspec import Meta

from lidc_agent.protocol.codec import Count, Digest, Model, Text, Word
from lidc_agent.protocol.resources import Resources

AppName = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._+-]{0,63}\Z")]
AppVersion = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9._+-]{0,32}\Z")]
FILE_TYPES = ("file", "files", "dir", "paths")
ACCESSION = "{accession}"
MAX_REPLACED = 4
MAX_OUTPUTS, MAX_OUTPUT_CHARS = 16, 200
OutputPath = Annotated[str, Meta(max_length=MAX_OUTPUT_CHARS)]
Alternatives = Annotated[tuple[Word, ...], Meta(min_length=2, max_length=8)]


class Param(Model, frozen=True):
    # string, int, float, bool, file, files or dir; and in the app `command`, strings and paths. Plain text, so that a
    # type added by a later release makes one app unusable here, and not a whole profile unreadable.
    type: Text = "string"
    optional: bool = False
    default: Text | None = None
    min: float | None = None
    max: float | None = None
    pattern: Text | None = None
    choices: Annotated[tuple[Text, ...], Meta(max_length=256)] = ()
    check: Text | None = None
    allow_dash: bool = False
    help: Text = ""
    # For a file: the lake's names for an accession that is given in its place.
    accession: Annotated[tuple[Text, ...], Meta(max_length=8)] = ()


class Offer(Model, frozen=True):
    name: AppName
    version: AppVersion
    digest: Digest
    params: Annotated[dict[Word, Param], Meta(max_length=64)]
    resources: Resources
    runtime_s: Count | None = None
    description: Text = ""
    # It runs code or an image that the user supplies.
    user_code: bool = False
    # The same inputs give the same result.
    cache: bool = False
    # Groups of optional parameters. A request gives exactly one of each group.
    one_of: Annotated[tuple[Alternatives, ...], Meta(max_length=16)] = ()
    # For a shipped app: the digests that it had in earlier releases.
    replaces: Annotated[tuple[Digest, ...], Meta(max_length=MAX_REPLACED)] = ()
    # Paths that every job of it writes, so that `run` can tell beforehand that they would replace the user's files.
    outputs: Annotated[tuple[OutputPath, ...], Meta(max_length=MAX_OUTPUTS)] = ()
    # It is the app of `lidc exec`.
    runs_commands: bool = False

    @property
    def edition(self) -> str:
        """Identifies this exact definition, so that all the jobs of a batch run the same one. Any edit changes it."""
        return self.digest.hex()

    def serves(self, edition: str) -> bool:
        """Whether a job that asks for this edition may run here.

        Jobs that waited through an upgrade must still run: the first release stored an app's version as
        its edition, and a new release may have corrected a shipped app.
        """
        return edition in ("", self.edition, self.version, *(digest.hex() for digest in self.replaces))

    def __str__(self) -> str:
        return f"{self.name}@{self.version}" if self.version else self.name
