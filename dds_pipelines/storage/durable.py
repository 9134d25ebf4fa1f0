"""Makes files survive a power cut."""

import errno
import os
from pathlib import Path


def sync(path: Path) -> None:
    """Write a file's content to the disk or, for a folder, the names in it."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # A drop folder may be closed to reading, and some network file systems sync no folder.
        if error.errno not in (errno.EACCES, errno.EINVAL) or not path.is_dir():
            raise


def put_in_place(draft: Path, path: Path) -> None:
    """Move a finished file to its place, durably.

    A crash leaves the old file or the whole new one, and after the return only the new one.
    """
    sync(draft)
    draft.replace(path)
    sync(path.parent)
