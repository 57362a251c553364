"""Tells a network file system from a disk of this machine."""

from pathlib import Path

_NETWORK_FILESYSTEMS = (
    "nfs",
    "cifs",
    "smb",
    "lustre",
    "gpfs",
    "beegfs",
    "ceph",
    "afs",
    "fuse.sshfs",
    "fuse.gluster",
)


def network_filesystem(path: Path) -> str | None:
    """The type of the file system that holds the path, or None if it is local."""
    import psutil

    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(mount.mountpoint)
    ]
    kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
    return kind if kind.startswith(_NETWORK_FILESYSTEMS) else None
