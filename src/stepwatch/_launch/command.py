"""Turns what follows `stepwatch run` into a command and an environment."""

from __future__ import annotations

import os
import platform
import re
import shutil
import site
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from stepwatch._errors import InputError
from stepwatch._launch.folders import Part

SITE_FOLDER = Path(__file__).resolve().parent.parent / "_record" / "site"


@dataclass
class Command:
    argv: list[str]
    script: str | None = None

    @property
    def part(self) -> Part | None:
        """Which part of the job this is, if other copies of stepwatch start the rest and write to the same folder."""
        tasks = os.environ.get("SLURM_STEP_NUM_TASKS", "1")
        if int(tasks) > 1:
            return Part(os.environ.get("SLURM_PROCID") or platform.node(), tasks)
        nodes = re.search(r"--(?:nnodes|num.machines)[= ](\S+)", " ".join(self.argv))
        if nodes and nodes[1] != "1":
            return Part(self._node_rank or platform.node(), nodes[1])
        return None

    @property
    def prints_report(self) -> bool:
        """One copy speaks for the whole job."""
        return self.part is None or (self._node_rank or os.environ.get("SLURM_PROCID", "0")) == "0"

    @property
    def _node_rank(self) -> str | None:
        found = re.search(r"--(?:node|machine).rank[= ](\d+)", " ".join(self.argv))
        return found[1] if found else None

    def environment(self, folder: Path, steps: int | None = None, ops: bool = False) -> dict[str, str]:
        found = {name: value for name, value in os.environ.items() if not name.startswith("STEPWATCH_")}
        wanted: dict[str, object] = {"RUN": folder.resolve(), "SCRIPT": self.script, "STEPS": steps, "OPS": ops}
        found.update({f"STEPWATCH_{name}": str(value) for name, value in wanted.items() if value})
        if self.argv[0] != sys.executable or not _start_hook_installed():
            found["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE_FOLDER), found.get("PYTHONPATH")]))
        return found


def parse(words: list[str]) -> Command:
    if not words or words == ["-m"]:
        raise InputError("nothing to run. Give a script, -m MODULE, or a command: stepwatch run train.py")
    first = Path(words[0])
    if words[0] == "-m":
        return Command([_python(), *words])
    if _is_python_script(first):
        return Command([_python(), *words], os.path.join(os.getcwd(), words[0]))
    if first.is_file() and not os.access(first, os.X_OK) and first.suffix == ".sh":
        return Command(["bash", *words])
    if shutil.which(words[0]):
        return Command(words)
    if first.is_file():
        return Command([str(first.resolve()), *words[1:]] if os.access(first, os.X_OK) else [_python(), *words])
    raise InputError(f"cannot run {words[0]}: there is no such file or command.")


def _is_python_script(path: Path) -> bool:
    if path.suffix == ".ipynb":
        raise InputError(f"{path} is a notebook. Inside it, use %load_ext stepwatch and then %%stepwatch.")
    return (path.suffix in (".py", ".pyz", ".pyc") and path.exists()) or (path / "__main__.py").is_file()


def _python() -> str:
    """Ours, unless stepwatch was installed apart from torch, as pipx does."""
    return sys.executable if find_spec("torch") else shutil.which("python") or sys.executable


def _start_hook_installed() -> bool:
    return any(Path(folder, "stepwatch.pth").exists() for folder in site.getsitepackages())
