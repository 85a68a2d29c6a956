"""Inside the view, does by copying the renames that an overlay refuses and the real disk would not.

Those are a folder that was there before the run, and anything between two top-level folders such as /tmp and /home.
"""

from __future__ import annotations

import errno
import functools
import os
from collections.abc import Callable
from typing import Any


def allow_across_overlays() -> None:
    # A partial is not bound when a class keeps it, as Python 3.10's pathlib does.
    os.rename = functools.partial(_rename, os.rename)
    os.replace = functools.partial(_rename, os.replace)


def _rename(original: Callable[..., None], src: Any, dst: Any, **folders: Any) -> None:
    try:
        original(src, dst, **folders)
    except OSError as error:
        if error.errno != errno.EXDEV or any(folders.values()):
            raise
        _copy_and_delete(src, dst)


def _copy_and_delete(source: Any, target: Any) -> None:
    import shutil

    if os.path.isdir(source) and not os.path.islink(source):
        if os.path.lexists(target):
            os.rmdir(target)  # fails unless it is an empty folder, as a rename would
        shutil.copytree(source, target, symlinks=True)
        shutil.rmtree(source)
    else:
        if os.path.lexists(target):
            os.remove(target)
        shutil.copy2(source, target, follow_symlinks=False)
        os.remove(source)
