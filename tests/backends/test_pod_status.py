"""Statuses that the test cluster's containerd does not give."""

import pytest

from lidc_agent.backends.kubernetes import images, pods
from lidc_agent.backends.kubernetes.objects import ContainerState, ContainerStatus, Phase, Pod, PodStatus

DIGEST = "@sha256:" + "0" * 64


@pytest.mark.parametrize("reason", ["ImageInspectError", "RegistryUnavailable", "SignatureValidationFailed"])
def test_cri_os_failures_are_failed_pulls(reason):
    state = ContainerState(waiting=Phase(reason, "its own words"))
    pod = Pod(status=PodStatus(container_statuses=[ContainerStatus("job", state)]))
    ended = pods.unstartable(pod, pods.PodRequest("true", "python:3", 128, None), "")
    assert "the image python:3 could not be pulled: its own words" in ended.reason


@pytest.mark.parametrize(
    ("name", "qualified"),
    [
        ("python:3.12-slim", "docker.io/library/python:3.12-slim"),
        ("ncbi/magicblast", "docker.io/ncbi/magicblast"),
        (f"python{DIGEST}", f"docker.io/library/python{DIGEST}"),
        ("quay.io/biocontainers/bwa:1", "quay.io/biocontainers/bwa:1"),
        ("registry:5000/tool", "registry:5000/tool"),
        ("localhost/tool", "localhost/tool"),
    ],
)
def test_only_a_name_with_no_registry_is_given_one(name, qualified):
    assert images.qualified(name) == qualified
