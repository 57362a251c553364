"""Tells a network file system from a disk of this machine. A type that is in neither list could be either."""

from pathlib import Path

NETWORK_FILESYSTEMS = (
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
LOCAL_FILESYSTEMS = ("ext", "xfs", "btrfs", "zfs", "f2fs", "overlay", "tmpfs")


def filesystem_of(path: Path) -> str:
    """The type of the file system that holds the path. Compare it by prefix, since NFS may be `nfs4`."""
    import psutil

    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(mount.mountpoint)
    ]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
