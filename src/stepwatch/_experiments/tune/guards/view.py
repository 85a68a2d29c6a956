"""A copy-on-write view of all the machine's files, for one process and whatever it starts.

The view is built in an empty folder, which then becomes the root. So a real file can be reached only through an overlay
or a read-only mount, and what has been overlooked is missing, not unguarded. The mounts vanish with the last process.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import stat
from collections.abc import Sequence
from pathlib import Path

from stepwatch._experiments.tune.guards import mounts

KERNELS_OWN = ("/dev", "/proc", "/sys")  # GPUs are reached through these, and they hold nobody's files
DEVICE_SYSTEMS = {"devtmpfs", "devpts", "mqueue", "hugetlbfs"}
SHARED_MEMORY = "/dev/shm"
LARGEST_COPY_BYTES = 32 << 20
# "volatile" spares a sync of the whole disk at the end. Only a privileged mount can rename a folder without copying it.
PRIVILEGED_OPTIONS = "volatile,index=off,redirect_dir=on"
USER_OPTIONS = "volatile,userxattr"


def enter(layers: Path, likely_written: Sequence[str], passed_through: Sequence[Path], kept: dict[str, Path]) -> None:
    """Changes go to `layers`, but those in the folders `kept` to a place each, where a later view finds them again."""
    working_folder = os.getcwd()
    mounts.new_namespace()
    view = _View(layers, likely_written)
    view.show("/")
    if not view.overlays:
        raise OSError("no overlay could be mounted")
    view.show_kernels_own()
    view.show_sockets()
    for folder, changes in kept.items():
        with contextlib.suppress(OSError):  # then it is covered as any other folder is, and starts cold
            view.keep(folder, changes)
    for path in map(str, passed_through):
        os.makedirs(view.inside(path), exist_ok=True)
        mounts.bind(path, view.inside(path))
    os.chroot(view.inside("/"))
    os.chdir(working_folder)


class _View:
    def __init__(self, layers: Path, likely_written: Sequence[str]) -> None:
        self.overlays = 0
        self._layers = layers
        self._root = str(layers / "root")
        self._scratch = str(layers.parent)
        self._privileged = not mounts.in_user_namespace()
        self._mounts = mounts.table()
        self._numbers = itertools.count()
        paths = [Path(os.path.realpath(folder)) for folder in likely_written]
        self._likely_written = {str(each) for path in paths for each in (path, *path.parents) if each.is_dir()}
        os.makedirs(self._root)
        mounts.bind(self._root, self._root)  # programs expect the root to be a mount

    def inside(self, path: str) -> str:
        return self._root + path

    def show(self, path: str) -> None:
        """Put a file or a folder in its place, with everything that is mounted below it."""
        if path in (*KERNELS_OWN, self._scratch) or not os.path.exists(path):
            return
        below = self._mounts_below(path)
        if not os.path.isdir(path) or (not below and os.statvfs(path).f_flag & os.ST_RDONLY):
            mounts.bind_read_only(path, self.inside(path))
        elif self._overlay(path, self._new_layer(path)):
            for point in below:
                self.show(point)
        elif below or _is_below(self._scratch, path):
            self._show_by_entry(path, below)
        else:
            mounts.bind_read_only(path, self.inside(path))

    def show_kernels_own(self) -> None:
        for path in filter(os.path.isdir, KERNELS_OWN):
            mounts.bind(path, self.inside(path), with_mounts_below=True)
        for point in {SHARED_MEMORY, *self._mounts_below("/dev")}:
            if os.path.isdir(point) and not os.path.islink(point) and self._mounts.get(point) not in DEVICE_SYSTEMS:
                self.show(point)

    def show_sockets(self) -> None:
        """An overlay's copy of a socket leads nowhere. NVIDIA's daemons and the look-up of users listen on these."""
        for path in map(os.path.realpath, mounts.socket_files()):
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK(os.stat(path).st_mode):
                    mounts.bind(path, self.inside(path))

    def keep(self, folder: str, changes: Path) -> None:
        os.makedirs(self.inside(folder), exist_ok=True)
        (changes / "upper").mkdir(parents=True, exist_ok=True)
        if os.path.isdir(folder):
            self._overlay(folder, changes)
        else:
            mounts.bind(str(changes / "upper"), self.inside(folder))

    def _mounts_below(self, folder: str) -> list[str]:
        """The outermost ones."""
        points = {point for point in self._mounts if _is_below(point, folder)}
        return [point for point in points if points.isdisjoint(map(str, Path(point).parents))]

    def _new_layer(self, folder: str) -> Path:
        layer = self._layers / str(next(self._numbers))
        layer.mkdir()
        if folder == SHARED_MEMORY:
            # A loader's batches must stay in memory, and find as much room there as they would in a plain run.
            room = shutil.disk_usage(folder).free
            mounts.mount("tmpfs", str(layer), "tmpfs", options=f"size={max(room, 1)}")
        upper = layer / "upper"
        _make_like(folder, str(upper))
        if not self._privileged:
            # A user namespace cannot copy another user's folder, as a write anywhere below it would need.
            for path in sorted(path for path in self._likely_written if _is_below(path, folder)):
                _make_like(path, str(upper / os.path.relpath(path, folder)))
        return layer

    def _overlay(self, folder: str, layer: Path) -> bool:
        work = layer / f"work-{os.urandom(4).hex()}"  # a volatile mount's cannot be used again
        work.mkdir()
        options = PRIVILEGED_OPTIONS if self._privileged else USER_OPTIONS
        try:
            mounts.overlay(folder, str(layer / "upper"), str(work), self.inside(folder), options)
        except OSError:
            return False
        self.overlays += 1
        return True

    def _show_by_entry(self, folder: str, below: list[str]) -> None:
        """A user namespace may not overlay a folder with mounts below it, since that would reveal what they hide."""
        if not os.path.samefile(self.inside(folder), self._root):
            stand_in = self._layers / str(next(self._numbers))
            _make_like(folder, str(stand_in))
            mounts.bind(str(stand_in), self.inside(folder))
        try:
            names = set(os.listdir(folder))
        except OSError:  # as /home often is. The names that we know of can still be entered
            known = [path for path in (*below, *self._likely_written) if _is_below(path, folder)]
            names = {Path(path).relative_to(folder).parts[0] for path in known}
        for name in names:
            self._show_entry(os.path.join(folder, name))

    def _show_entry(self, path: str) -> None:
        try:
            status = os.lstat(path)
        except OSError:  # gone, or another user's private mount
            return
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(path), self.inside(path))
        elif stat.S_ISDIR(status.st_mode):
            os.mkdir(self.inside(path))
            if os.access(path, os.X_OK):
                self.show(path)
        elif self._is_worth_copying(path, status):
            shutil.copy2(path, self.inside(path))
        else:
            Path(self.inside(path)).touch()
            self.show(path)

    def _is_worth_copying(self, path: str, status: os.stat_result) -> bool:
        """A file cannot be overlaid by itself, so here it is either copied in advance or read-only."""
        is_small = stat.S_ISREG(status.st_mode) and status.st_size <= LARGEST_COPY_BYTES
        return is_small and os.path.dirname(path) in self._likely_written and os.access(path, os.R_OK | os.W_OK)


def _is_below(path: str, folder: str) -> bool:
    return path != folder and path.startswith(os.path.join(folder, ""))


def _make_like(real: str, new: str) -> None:
    os.mkdir(new)
    os.chmod(new, stat.S_IMODE(os.stat(real).st_mode) | stat.S_IRWXU)
