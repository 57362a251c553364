"""Confines this process, and all that it starts, with Landlock.

Landlock has rules for files on every kernel, but for TCP only since Linux 6.7, and for UDP and Unix sockets only
on the newest. A job that can reach the login socket or a systemd user bus can act as the agent's account. So a
seccomp filter refuses to create the sockets that Landlock does not govern on this kernel.

The supervisor calls `confine` between fork and exec. On a Slurm node, and for a job with GPUs, this
file is run as a program:

    python landlock.py LIBRARIES RULES PROGRAM [ARGUMENT...]
"""

import ctypes
import errno
import json
import os
import shutil
import signal
import socket
import stat
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple


class Rules(NamedTuple):
    """Each path stands for all that is beneath it. One that does not exist is skipped."""

    readable: Sequence[str] = ()
    writable: Sequence[str] = ()
    # Existing files that can be read and written, but not created or removed.
    devices: Sequence[str] = ()
    network: bool = False
    # The folder of the job's inputs, which must not be links to the lake's files.
    inputs: str = ""


class _Calls(NamedTuple):
    """A processor's AUDIT_ARCH, and its numbers of the system calls that the filter looks at."""

    architecture: int
    socket: int
    truncate: int


_CALLS = {"x86_64": _Calls(0xC000003E, 41, 76), "aarch64": _Calls(0xC00000B7, 198, 45)}
_IO_URING_SETUP, _FIRST_X32_CALL = 425, 0x40000000
_ABI_WITH_TRUNCATE, _ABI_WITH_UNIX_SOCKETS = 3, 9
_PR_SET_SECCOMP, _PR_CAPBSET_DROP, _PR_CAP_AMBIENT = 22, 24, 47
_SECCOMP_MODE_FILTER, _PR_CAP_AMBIENT_CLEAR_ALL = 2, 4
# Classic BPF over `struct seccomp_data`.
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000


def abi_version() -> int:
    """Raises OSError where Landlock cannot be used."""
    import landlockpy

    if os.uname().machine not in _CALLS:
        raise OSError(errno.ENOSYS, f"lidc does not use Landlock on {os.uname().machine}")
    return landlockpy.abi_version()


def confine(rules: Rules) -> None:
    """Raises OSError unless all of it has taken effect."""
    from landlockpy import AccessFS, AccessNet, Ruleset, Scope

    abi = abi_version()
    read = AccessFS.EXECUTE | AccessFS.READ_FILE | AccessFS.READ_DIR
    use = AccessFS.READ_FILE | AccessFS.WRITE_FILE | AccessFS.TRUNCATE | AccessFS.IOCTL_DEV
    network = AccessNet.NONE if rules.network else None
    with Ruleset(handled_net=network, scoped=Scope.ABSTRACT_UNIX_SOCKET | Scope.SIGNAL) as ruleset:
        write = ruleset.handled_fs & ~(AccessFS.MAKE_CHAR | AccessFS.MAKE_BLOCK)
        for paths, access in ((rules.readable, read), (rules.writable, write), (rules.devices, use)):
            of_file = access & (use | AccessFS.EXECUTE)
            for path in paths:
                with suppress(FileNotFoundError, PermissionError):
                    ruleset.allow_path(path, access if stat.S_ISDIR(os.stat(path).st_mode) else of_file)
        ruleset.restrict()
    _drop_capabilities()
    filter_calls(abi, rules.network)


def filter_calls(abi: int, network: bool) -> None:
    """Refuse what this version of Landlock has no rule for. Needs no_new_privs."""
    calls = _CALLS[os.uname().machine]
    families = [socket.AF_NETLINK]
    if abi >= _ABI_WITH_UNIX_SOCKETS:
        families.append(socket.AF_UNIX)
    if network:
        families += [socket.AF_INET, socket.AF_INET6]
    # io_uring can create sockets too, and so can the calls of another architecture.
    refused = {_IO_URING_SETUP: errno.ENOSYS}
    if abi < _ABI_WITH_TRUNCATE:
        refused[calls.truncate] = errno.EACCES
    # Each is (operation, how many to skip if true, how many if false, operand).
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_IF_EQUAL, 1, 0, calls.architecture),
        (_RETURN, 0, 0, _FAIL_WITH | errno.ENOSYS),
        (_LOAD, 0, 0, _NUMBER),
        (_IF_AT_LEAST, 0, 1, _FIRST_X32_CALL),
        (_RETURN, 0, 0, _FAIL_WITH | errno.ENOSYS),
    ]
    for number, error in refused.items():
        program += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _FAIL_WITH | error)]
    program += [(_IF_EQUAL, 1, 0, calls.socket), (_RETURN, 0, 0, _ALLOW), (_LOAD, 0, 0, _FIRST_ARGUMENT)]
    for family in families:
        program += [(_IF_EQUAL, 0, 1, family), (_RETURN, 0, 0, _ALLOW)]
    program.append((_RETURN, 0, 0, _FAIL_WITH | errno.EACCES))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(header))


def _drop_capabilities() -> None:
    """If the agent runs as root, the job would otherwise keep its capabilities, and could read /proc/kcore."""
    _prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_CLEAR_ALL)
    # It ends at the kernel's last capability, or at once for an ordinary account, which has none.
    with suppress(OSError):
        for capability in range(64):
            _prctl(_PR_CAPBSET_DROP, capability)


def _prctl(option: int, first: int, second: int = 0) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _copy_linked_inputs(inputs: str) -> None:
    """The agent hard-links inputs if it expects bubblewrap. Under Landlock, a job could `chmod` the lake's file."""
    for folder, _, names in os.walk(inputs):
        for path in (os.path.join(folder, name) for name in names):
            if os.lstat(path).st_nlink > 1:
                os.replace(shutil.copy2(path, f"{inputs}.copy"), path)


if __name__ == "__main__":
    sys.path.append(sys.argv[1])
    given = Rules(*json.loads(sys.argv[2]))
    # From gpus.sh, since a job's GPUs are known only on its node.
    given = given._replace(devices=[*given.devices, *os.environ.pop("LIDC_GPU_FILES", "").split()])
    try:
        _copy_linked_inputs(given.inputs)
        confine(given)
    except OSError as failure:
        sys.exit(failure.strerror)
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the program would too.
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(sys.argv[3], sys.argv[3:])
