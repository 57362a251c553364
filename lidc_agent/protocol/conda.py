"""How a conda environment travels: as a folder dataset with its lock, and its packages under packages/.

The dataset's last name, such as `conda-linux-64`, says which platform it was solved for. That is also the feature that
a runner must have, so the job goes only to clusters that can run it.
"""

import re
from collections.abc import Mapping

from lidc_agent.errors import UsageError

# The parameter of the app `command` that names the dataset.
PARAM = "conda"
LOCK, PACKAGES = "lidc-conda.lock", "packages"
# conda's name for each platform, by the `Arch` of a Linux cluster.
_PLATFORM_OF_ARCH = {"X86_64": "linux-64", "aarch64": "linux-aarch64", "ppc64le": "linux-ppc64le"}
PLATFORMS = tuple(_PLATFORM_OF_ARCH.values())


def feature_of(platform: str) -> str:
    return f"conda-{platform}"


def platform_of_cluster(attributes: Mapping[str, str]) -> str | None:
    return _PLATFORM_OF_ARCH.get(attributes.get("Arch", "")) if attributes.get("OpSys") == "LINUX" else None


def platform_of_dataset(reference: str) -> str | None:
    """None unless this is the name of an environment, in any of the forms in which a dataset can be named."""
    found = re.search(r"/conda-([a-z0-9-]+)(@[0-9]+|/v=[0-9]+)?/*\Z", reference)
    return found[1] if found and found[1] in PLATFORMS else None


def platform_named_by(reference: str) -> str:
    """Like `platform_of_dataset`, but raises."""
    if platform := platform_of_dataset(reference):
        return platform
    raise UsageError(
        f"{reference[:200]!r} is not a conda environment in the lake; `lidc conda put` makes one, and prints its name"
    )
