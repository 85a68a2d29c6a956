"""Numbers the DataLoaders and their iterators, and notes each loader's settings."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from stepwatch._record.variables import attributes
from stepwatch._record.writer import Writer

MAX_LOADERS = 2000
SETTINGS = ("batch_size", "num_workers", "persistent_workers", "pin_memory", "prefetch_factor")


class Loaders:
    def __init__(self, torch: Any, writer: Writer) -> None:
        self.have_workers = False
        self.passes = 0
        self._torch, self._writer = torch, writer
        self._count = 0
        self._loaders: dict[int, tuple[int, Any]] = {}
        self._iterators: dict[int, int] = {}

    def knows(self, loader: Any) -> bool:
        return id(loader) in self._loaders

    def begin_pass(self, loader: Any) -> int:
        """Returns the loader's number."""
        key = id(loader)
        if key not in self._loaders:
            self._count = min(self._count + 1, MAX_LOADERS)
            self._loaders[key] = (self._count, weakref.ref(loader, functools.partial(self._loaders.pop, key)))
            if self._count < MAX_LOADERS:
                self._describe(loader)
        self.passes += 1
        return self._loaders[key][0]

    def add_iterator(self, iterator: Any, number: int) -> None:
        if len(self._iterators) > MAX_LOADERS:
            del self._iterators[next(iter(self._iterators))]
        self._iterators.pop(id(iterator), None)
        self._iterators[id(iterator)] = number

    def number_behind(self, iterator: Any) -> int:
        return self._iterators.get(id(iterator), 0)

    def _describe(self, loader: Any) -> None:
        state = attributes(loader)
        found = {name: state.get(name) if type(state.get(name)) in (int, bool) else None for name in SETTINGS}
        kinds = type(state.get("dataset")).__mro__
        iterable = self._torch.utils.data.IterableDataset in kinds
        self.have_workers |= bool(found["num_workers"])
        self._writer.note("loader", id=self._count, dataset=kinds[0].__name__, iterable=iterable, **found)
