"""A request to compute: its name in both forms, its parameters, and the job id that follows from it."""

import re
from base64 import b32encode
from collections.abc import Iterable, Mapping
from functools import lru_cache
from hashlib import sha256
from typing import Annotated
from urllib.parse import quote

from msgspec import Meta, structs

from lidc_agent.errors import UsageError
from lidc_agent.net.name import PARAMETERS_DIGEST, Name, generic, text_of, unescaped
from lidc_agent.protocol import conda
from lidc_agent.protocol.codec import Count, Model, Scalar, Text, Word
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.offer import AppName, AppVersion, Offer
from lidc_agent.protocol.resources import Resources
from lidc_agent.protocol.sets import Gang
from lidc_agent.protocol.versions import FEATURE_OF_FIELD, IMAGES, MAX_FEATURES, STEPS, Features
from lidc_agent.units import parse_duration, parse_mib

COMPUTE = generic("ndn", "k8s", "compute")
COMPUTE_URI = "/ndn/k8s/compute/"
STATUS = generic("ndn", "k8s", "status")
COMMAND_APP = "command"
# The text of `lidc exec --shell` follows these words.
BASH = ("bash", "-o", "errexit", "-o", "pipefail", "-c")
DEFAULT_RETRIES = 3
MAX_RETRIES = 100
DEFAULT_LEASE_S, LEAST_LEASE_S = 3600, 10
MAX_ALTERNATIVES = 7
MAX_REQUEST_BYTES = 512 * 2**10
MAX_INPUT_FILES = 2000
MAX_NODES = 1024
MAX_LABELS, MAX_NAME_CHARS = 32, 200
JOB_ID = r"[a-z2-7]{6}-[a-z2-7]{16}"
# The start of an id, or of the part after its dash. With fewer than four characters, a slip could mean a job.
ID_PREFIX = r"[a-z2-7]{4,16}|[a-z2-7]{6}-[a-z2-7]{0,16}"
LABEL_KEY = r"[A-Za-z0-9_][A-Za-z0-9._/-]{0,62}"
SETTINGS = ("cpu", "mem", "disk", "gpu", "time", "retries", "lease")
SETTING_FIELDS = {
    "mem": "memory_mib",
    "disk": "disk_mib",
    "time": "runtime_s",
    "lease": "lease_s",
    "max_mem": "max_memory_mib",
}

JobId = Annotated[str, Meta(pattern=rf"\A{JOB_ID}\Z")]
FrameworkId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{0,32}\Z")]
SeveralNodes = Annotated[int, Meta(ge=2, le=MAX_NODES)]
NodeCount = Annotated[int, Meta(ge=1, le=MAX_NODES)]
SampleName = Annotated[str, Meta(min_length=1, max_length=255)]
Values = Annotated[
    dict[Text, Annotated[tuple[Text, ...], Meta(max_length=MAX_INPUT_FILES)]], Meta(max_length=64)
]
Labels = Annotated[dict[Text, Text], Meta(max_length=MAX_LABELS)]
JobAttributes = Annotated[dict[Word, Scalar], Meta(max_length=64)]


class Alternative(Model, frozen=True):
    """Another size that the job could run in. An amount that is None is taken from the request."""

    cpu: Annotated[int, Meta(ge=1, le=2**53)] | None = None
    memory_mib: Annotated[int, Meta(ge=1, le=2**53)] | None = None
    disk_mib: Count | None = None
    gpu: Count | None = None
    runtime_s: Annotated[int, Meta(ge=1, le=2**32)] | None = None


Alternatives = Annotated[tuple[Alternative, ...], Meta(max_length=MAX_ALTERNATIVES)]


class SampleRef(Model, frozen=True):
    """Says which sample of which batch a job is for."""

    batch: JobId
    name: SampleName
    # The client's digest of the request. A rerun compares it to find the samples that are already done.
    mark: Annotated[bytes, Meta(max_length=64)] = b""
    # For `time` and `mem`, if the sheet set them: the column's header, which is named when that limit ends the job.
    columns: Annotated[dict[Word, Annotated[str, Meta(max_length=200)]], Meta(max_length=8)] = {}


class Submission(Model, frozen=True):
    """The parameters of a user's compute Interest."""

    id: Annotated[bytes, Meta(max_length=32)] = b""
    expires_at: Count | None = None
    home: Text = ""
    params: Values = {}
    runtime_s: Annotated[int, Meta(ge=1, le=2**32)] | None = None
    retries: Annotated[int, Meta(ge=0, le=MAX_RETRIES)] | None = None
    require: Text = ""
    rank: Text = ""
    attrs: JobAttributes = {}
    alternatives: Alternatives = ()
    no_cache: bool = False
    edition: Text = ""
    sample: SampleRef | None = None
    lease_s: Annotated[int, Meta(ge=1, le=2**32)] | None = None
    retry_failed: bool = False
    # The home's epoch when the request was made. A restored home uses it, or else the clock, to refuse older requests.
    epoch: Count | None = None
    gang: Gang | None = None
    framework: FrameworkId = ""
    # Features that the runner must have, besides those that follow from the other fields.
    needs: Features = ()
    nodes: SeveralNodes | None = None
    name: Text = ""
    labels: Labels = {}
    max_memory_mib: Annotated[int, Meta(ge=1, le=2**53)] | None = None
    # The failed or cancelled job that this one replaces.
    retry_of: JobId | None = None


class Request(Model, frozen=True):
    """All that a user asked for. None leaves a choice to the app's defaults."""

    app: AppName
    version: AppVersion = ""
    params: Values = {}
    cpu: Count | None = None
    memory_mib: Count | None = None
    disk_mib: Count | None = None
    gpu: Count | None = None
    runtime_s: Count | None = None
    retries: Count | None = None
    require: Text = ""
    rank: Text = ""
    attrs: JobAttributes = {}
    alternatives: Alternatives = ()
    no_cache: bool = False
    # Only an offer of this edition will do.
    edition: Text = ""
    # How long a runner may be out of touch before the job is tried elsewhere.
    lease_s: Count | None = None
    # A failure of the program uses the retries too.
    retry_failed: bool = False
    gang: Gang | None = None
    # The job is an executor of this framework, which is offered each reservation before it is granted.
    framework: FrameworkId = ""
    needs: Features = ()
    # It runs on this many nodes of one cluster, and its size is for each of them. None means one.
    nodes: SeveralNodes | None = None
    # These two are for finding the job again. They bear on neither its placement nor its result.
    name: Text = ""
    labels: Labels = {}
    # After an out-of-memory kill it runs again with twice the memory, up to this.
    max_memory_mib: Count | None = None

    @property
    def unnamed(self) -> "Request":
        return structs.replace(self, name="", labels={})

    def allows(self, resources: Resources, runtime_s: int | None) -> bool:
        """Whether a grant of this size is one that the user asked for."""
        for option in self.options:
            asked = option.resources(resources)
            if asked.memory_mib < resources.memory_mib <= (self.max_memory_mib or 0):
                asked = structs.replace(asked, memory_mib=resources.memory_mib)
            if asked == resources and option.runtime_s in (None, runtime_s):
                return True
        return False

    @property
    def features(self) -> tuple[str, ...]:
        """The features that a runner must have: those that are listed, and those that the fields call for."""
        implied = [feature for field, feature in FEATURE_OF_FIELD.items() if getattr(self, field)]
        if self.uses_conda and (
            platform := conda.platform_of_dataset("".join(self._of_command(conda.PARAM)))
        ):
            implied.append(conda.feature_of(platform))
        implied += [IMAGES] if self.images else []
        implied += [STEPS] if self._of_command("steps") else []
        return tuple(sorted({*self.needs, *implied}))

    @property
    def images(self) -> tuple[str, ...]:
        """The container images that a user's own command is to run in, each once."""
        return tuple(dict.fromkeys(self._of_command("image")))

    @property
    def uses_conda(self) -> bool:
        return bool(self._of_command(conda.PARAM))

    def _of_command(self, param: str) -> list[str]:
        if self.app.lower() != COMMAND_APP:
            return []
        given = (values for key, values in self.params.items() if key.lower() == param)
        return [value for values in given for value in values if value]

    def needing(self, features: Iterable[str] = ()) -> "Request":
        """A copy that lists all its features in `needs`, and these too."""
        needs = tuple(sorted({*self.features, *features}))
        if len(needs) > MAX_FEATURES:
            raise UsageError(f"a request may need at most {MAX_FEATURES} features")
        return structs.replace(self, needs=needs)

    @property
    def is_plain(self) -> bool:
        """Whether it is neither a gang nor an executor, so that its inputs decide its result and run time."""
        return not (self.gang or self.framework)

    @property
    def options(self) -> list["Request"]:
        """The request in each of its sizes, the most wanted first."""
        given = (structs.asdict(other).items() for other in (Alternative(), *self.alternatives))
        return [structs.replace(self, **{key: n for key, n in items if n is not None}) for items in given]

    @property
    def app_label(self) -> str:
        return f"{self.app}@{self.version}" if self.version else self.app

    def resources(self, defaults: Resources) -> Resources:
        asked = {field: getattr(self, field) for field in Resources.__struct_fields__}
        return structs.replace(defaults, **{key: n for key, n in asked.items() if n is not None})

    def runtime(self, offer: Offer) -> int | None:
        return self.runtime_s or offer.runtime_s


def app_request(app: str) -> Request:
    """Read `BLAST` or `BLAST@2.12`."""
    found = re.fullmatch(r"([A-Za-z0-9][A-Za-z0-9._+-]{0,63})(?:@([A-Za-z0-9._+-]{1,32}))?", app)
    if not found:
        raise UsageError(f"{app[:100]!r} is not the name of an app; `lidc apps` lists them")
    return Request(found[1], found[2] or "")


def with_setting(request: Request, key: str, text: str) -> Request:
    """Set one of SETTINGS, `nodes` or `max_mem`, from what was typed."""
    field = SETTING_FIELDS.get(key, key)
    try:
        if getattr(request, field) is not None:
            raise UsageError("it is given twice")
        if key in ("mem", "disk", "max_mem"):
            value = parse_mib(text)
        elif key in ("time", "lease"):
            value = parse_duration(text, LEAST_LEASE_S if key == "lease" else 1)
        elif re.fullmatch(r"[0-9]{1,9}", text.strip()):
            value = int(text.strip())
        else:
            raise UsageError(f"{text[:100]!r} is not a whole number")
        if value == 0 and key in ("cpu", "mem", "nodes", "max_mem"):
            raise UsageError("it cannot be zero")
        if key == "retries" and value > MAX_RETRIES:
            raise UsageError(f"the most is {MAX_RETRIES}")
        if key == "nodes" and value > MAX_NODES:
            raise UsageError(f"the most is {MAX_NODES:,}")
    except UsageError as error:
        raise UsageError(f"{key.replace('_', '-')}: {error}") from None
    return request if (key, value) == ("nodes", 1) else structs.replace(request, **{field: value})


def with_name(request: Request, name: str, labels: Mapping[str, str]) -> Request:
    check_name(name, labels)
    return structs.replace(request, name=name, labels=dict(labels))


def check_name(name: str, labels: Mapping[str, str]) -> None:
    """Names and labels are shown in many places, so they may hold only printable text."""
    if len(labels) > MAX_LABELS:
        raise UsageError(f"a job may have {MAX_LABELS} labels")
    for key in labels:
        if not re.fullmatch(LABEL_KEY, key):
            raise UsageError(
                f"{key[:100]!r} cannot be a label's key; use up to 63 letters, digits and the signs . _ / -"
            )
    for what, text in (("a job's name", name), *((f"the label {k}", v) for k, v in labels.items())):
        if len(text) > MAX_NAME_CHARS or not text.isprintable():
            raise UsageError(f"{what} must be one line of up to {MAX_NAME_CHARS} printable characters")


def check_max_memory(request: Request) -> None:
    if request.max_memory_mib and request.retries == 0:
        raise UsageError("--max-mem starts a job again, which --retries 0 forbids; leave one of them out")


def with_params(request: Request, pairs: Iterable[tuple[str, str]]) -> Request:
    params = dict(request.params)
    for key, value in pairs:
        params[key] = (*params.get(key, ()), value)
    return structs.replace(request, params=params)


def parse_components(components: Iterable[str]) -> Request:
    """Read what follows /ndn/k8s/compute, in the canonical form or the flat one."""
    pairs = []
    for item in filter(None, "&".join(components).split("&")):
        key, equals, value = item.partition("=")
        if not equals or not key:
            raise UsageError(
                f"{item[:100]!r} in the name is not KEY=VALUE; in a value, write '/' as %2F and '&' as %26"
            )
        pairs.append((unescaped(key), unescaped(value)))
    apps = [value for key, value in pairs if key.lower() == "app"]
    if len(apps) != 1:
        raise UsageError(f"the name must give app=NAME once, as in {COMPUTE_URI}mem=4&cpu=2&app=BLAST")
    request = app_request(apps[0])
    for key, value in pairs:
        if key.lower() in SETTINGS:
            in_gib = key.lower() == "mem" and re.fullmatch(r"[0-9.]+", value)
            request = with_setting(request, key.lower(), value + "GiB" if in_gib else value)
    return with_params(request, (pair for pair in pairs if pair[0].lower() not in ("app", *SETTINGS)))


def parse_uri(uri: str) -> Request:
    """Read a typed name. Other NDN tools write a whole component encoded: `app%3DBLAST`."""
    components: list[str] = []
    for part in uri.removeprefix(COMPUTE_URI).split("/"):
        if re.match(r"\w+=", part) or not components:
            components.append(part if "=" in part else unescaped(part))
        elif re.match(r"\w+%3[dD]", part):
            components.append(unescaped(part))
        elif part or components[-1].endswith("="):
            components[-1] += "/" + part  # A path that was typed with its slashes as they are.
    return parse_components(components)


def request_name(request: Request) -> Name:
    """The request's canonical NDN name. Relays can read it, so it has only the app and the size."""
    memory = request.memory_mib
    size = {
        "cpu": request.cpu,
        "disk": None if request.disk_mib is None else f"{request.disk_mib}MiB",
        "gpu": request.gpu,
        "mem": memory and (f"{memory}MiB" if memory % 1024 else memory // 1024),
    }
    sized = "&".join(f"{key}={value}" for key, value in size.items() if value is not None)
    return COMPUTE + generic(f"app={quote(request.app_label, safe='@')}", *filter(None, [sized]))


def demand_name(app: str, wanted: Resources) -> Name:
    sized = Request(app, "", {}, wanted.cpu, wanted.memory_mib, wanted.disk_mib or None, wanted.gpu or None)
    return request_name(sized)


def read_request(name: Name, body: Submission) -> Request:
    request = parse_components(text_of(part) for part in name[len(COMPUTE) :] if part[0] != PARAMETERS_DIGEST)
    if body.runtime_s is not None:
        request = with_setting(request, "time", f"{body.runtime_s}s")
    if body.retries is not None:
        request = with_setting(request, "retries", str(body.retries))
    if body.lease_s is not None:
        request = with_setting(request, "lease", f"{body.lease_s}s")
    request = with_params(request, ((key, v) for key, values in body.params.items() for v in values))
    if len(request.params) > 64 or any(
        len(values) > MAX_INPUT_FILES or max(map(len, (key, *values))) > 4096
        for key, values in request.params.items()
    ):
        raise UsageError(
            f"a request may have 64 parameters, each of {MAX_INPUT_FILES:,} values of 4,096 characters"
        )
    request = structs.replace(
        request,
        require=body.require,
        rank=body.rank,
        attrs=body.attrs,
        alternatives=body.alternatives,
        no_cache=body.no_cache,
        edition=body.edition,
        retry_failed=body.retry_failed,
        gang=body.gang,
        framework=body.framework,
        needs=body.needs,
        nodes=body.nodes,
        max_memory_mib=body.max_memory_mib,
    )
    request = with_name(request, body.name, body.labels)
    # The whole list is stored, because an older standby could not work it out from fields that it does not know.
    return request.needing()


@lru_cache(maxsize=256)
def home_tag(home: Principal) -> str:
    """The first part of the ids of this home's jobs. It tells any agent which home to ask about a job."""
    return _base32(home.uid.encode())[:6]


def job_id(home: Principal, user_key: bytes, request_id: bytes) -> str:
    return f"{home_tag(home)}-{_base32(home.uid.encode() + sha256(user_key).digest() + request_id)[:16]}"


def check_job_id(text: str) -> str:
    if not re.fullmatch(JOB_ID, text.strip().lower()):
        raise UsageError(f"{text[:100]!r} is not a job id; `lidc jobs` lists yours")
    return text.strip().lower()


def is_job_id(text: str) -> bool:
    return bool(re.fullmatch(JOB_ID, text))


def has_prefix(job_id: str, prefix: str) -> bool:
    """All ids of one home begin alike, so the start of the part after the dash counts too."""
    return job_id.startswith(prefix) or job_id.partition("-")[2].startswith(prefix)


def check_id_prefix(text: str) -> str:
    if not re.fullmatch(ID_PREFIX, text.strip().lower()):
        short = ", and a prefix has at least four characters" if 0 < len(text) < 4 else ""
        raise UsageError(f"{text[:100]!r} is not a job id{short}; `lidc jobs` lists yours")
    return text.strip().lower()


def _base32(content: bytes) -> str:
    return b32encode(sha256(content).digest()).decode().lower()


def request_id(submission: Submission, signed_bytes: bytes) -> bytes:
    """A stock client may leave the id out; then the same signed bytes are the same request."""
    return submission.id or sha256(signed_bytes).digest()
