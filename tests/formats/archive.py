"""Unpacks a release's recording or source."""

import tarfile


def unpack(archive, folder):
    with tarfile.open(archive) as tar:
        # Debian 12 has Python 3.11.2, which is from before extraction filters.
        tar.extraction_filter = getattr(tarfile, "tar_filter", None)
        tar.extractall(folder)
