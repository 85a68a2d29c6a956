"""The folder in which finished trials are kept: one pickled `Outcome` in each file. docs/formats.md describes it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from stepwatch._experiments.isolated import Outcome
from stepwatch._experiments.trials.identity import digest
from stepwatch._messages import say
from stepwatch._words import count

SUFFIX = ".trial"
TRUST_FILE = "trust-names"


class Key(NamedTuple):
    """One run of one config."""

    config: int
    repeat: int


class Resume:
    def __init__(
        self,
        folder: Path,
        function: Callable[..., Any],
        setup: Callable[[], Any] | None,
        configs: Sequence[Any],
        seeds: Sequence[int],
    ) -> None:
        self.folder = folder
        self._maker = digest((function, setup))[:16]
        self._function_name = getattr(function, "__qualname__", "")
        self._configs = configs
        self._seeds = seeds
        names = _names([digest(_in_fixed_order(config)) for config in configs], seeds, "")
        self._files = {key: folder / f"{self._maker}-{name}{SUFFIX}" for key, name in names}
        self._can_write = True
        folder.mkdir(parents=True, exist_ok=True)

    def finished(self) -> dict[Key, Outcome]:
        files = {**self._files, **self._adopt_version_1()}
        found = {}
        for key, file in files.items():
            if file.exists() and (outcome := _read(file)):
                found[key] = outcome
        others = [file for file in self.folder.glob(f"*-*{SUFFIX}") if not file.name.startswith(self._maker)]
        if others and len(found) < len(files):
            say(
                f"stepwatch: {self.folder} holds {count(len(others), 'result')} of another function, or from before "
                "a change to its code, its set-up or a value that they use. Those are kept, and not used."
            )
        return found

    def keep(self, key: Key, outcome: Outcome) -> None:
        part = self._files[key].with_suffix(f".{os.getpid()}.part")
        try:
            with part.open("wb") as file:
                cloudpickle.dump(outcome, file)
                file.flush()
                os.fsync(file.fileno())
            part.replace(self._files[key])
        except Exception as error:
            with contextlib.suppress(OSError):
                part.unlink()
            if self._can_write:
                say(f"stepwatch: cannot keep a result in {self.folder} ({error}). The sweep goes on.")
            self._can_write = False

    def _adopt_version_1(self) -> dict[Key, Path]:
        """Version 1 knew a function by its name alone. Its files are renamed, so that no second namesake gets them."""
        names = _names([_version_1_text(config) for config in self._configs], self._seeds, self._function_name)
        old = {key: self.folder / f"{name}{SUFFIX}" for key, name in names}
        old = {key: file for key, file in old.items() if file.exists() and not self._files[key].exists()}
        if not old:
            return {}
        held = f"stepwatch: {self.folder} holds {count(len(old), 'result')} from an earlier release"
        is_nameless = not self._function_name or self._function_name.endswith("<lambda>")
        if is_nameless and not (self.folder / TRUST_FILE).exists():
            say(
                f"{held}, which could not tell one lambda or partial from another. They are run again. If they are "
                f"this function's, stop, and make an empty file {self.folder / TRUST_FILE}."
            )
            return {}
        say(f"{held}, which knew a function by its name alone. They are taken as this function's.")
        for key, file in old.items():
            with contextlib.suppress(OSError):  # a folder that is read-only is read as it is
                old[key] = file.rename(self._files[key])
        return old


def _names(texts: Sequence[str], seeds: Sequence[int], prefix: str) -> Iterator[tuple[Key, str]]:
    """Names that stay the same when configs are added to the list. A config that stands twice is run twice."""
    seen: Counter[str] = Counter()
    for index, text in enumerate(texts):
        for repeat, seed in enumerate(seeds):
            identity = f"{prefix} {text} {seen[text]} {seed}"
            yield Key(index, repeat), hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:24]
        seen[text] += 1


def _version_1_text(config: Any) -> str:
    shown = sorted(config.items(), key=repr) if isinstance(config, dict) else config
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(shown))


def _in_fixed_order(config: Any) -> Any:
    return {key: config[key] for key in sorted(config, key=repr)} if type(config) is dict else config


def _read(file: Path) -> Outcome | None:
    try:
        outcome = pickle.loads(file.read_bytes())
        if not isinstance(outcome, Outcome):
            raise TypeError("it holds no result")
    except Exception as error:
        say(f"stepwatch: cannot read {file} ({type(error).__name__}: {error}). That trial is run again.")
        return None
    return outcome
