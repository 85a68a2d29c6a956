"""Where an operator came from: its module, and the user's code. A backward operator gets its forward one's."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from functools import cached_property

import numpy as np

from stepwatch._analyse.trace.spans import Nest
from stepwatch._model import Place
from stepwatch._read.trace import Trace

LOCATION = re.compile(r"(.{1,500}?)\((\d{1,9})\): (.*)")
# The profiler cuts sys.path off the front of a file's name, so a library can be known only by its package.
LIBRARIES = set(sys.stdlib_module_names) | {
    *(
        "torch",
        "torchvision",
        "torchaudio",
        "numpy",
        "scipy",
        "PIL",
        "pandas",
        "sklearn",
        "tqdm",
        "triton",
        "typing_extensions",
    ),
    *("transformers", "accelerate", "diffusers", "lightning", "pytorch_lightning", "timm", "vllm", "deepspeed"),
}


def parse_place(text: str) -> Place | None:
    match = LOCATION.match(text)
    return Place(match[1], int(match[2]), match[3]) if match else None


def users_place(text: str) -> Place | None:
    place = parse_place(text)
    if (
        place is None
        or place.file.startswith("<")
        or re.search(r"(site|dist)-packages|lib/python|torchinductor_", place.file)
    ):
        return None
    return None if re.split(r"[/\\.]", place.file)[0] in LIBRARIES else place


class Origins:
    def __init__(self, trace: Trace, nest: Nest, locate: Callable[[int], Place | None] | None) -> None:
        self._trace, self._nest, self._locate = trace, nest, locate
        self._places: list[Place | None] = [None] * len(trace.texts)
        for text in np.unique(trace.frames["name"]):
            self._places[text] = users_place(trace.texts[text])
        for text in np.unique(trace.operators["stack"]):
            self._places[text] = next(filter(None, map(users_place, trace.texts[text].split(";"))), None)

    def place(self, operator: int) -> Place | None:
        if operator < 0:
            return None
        if self._locate is not None:
            row = self._trace.operators[operator]
            return self._locate(int(row["start"] + row["end"]) // 2)
        return self.place_named(self.place_numbers[operator])

    def place_named(self, text: int) -> Place | None:
        return self._places[text]

    def module(self, operator: int) -> str | None:
        return self._trace.texts[self._modules[operator]].removeprefix("nn.Module: ") or None

    @cached_property
    def place_numbers(self) -> np.ndarray:
        """For each operator, the text that names its place, or 0."""
        placed = np.array([place is not None for place in self._places])
        stacks = self._trace.operators["stack"]
        return np.where(placed[stacks], stacks, self._frame_around(placed))[self._forward]

    @cached_property
    def _modules(self) -> np.ndarray:
        return self._frame_around(np.array([text.startswith("nn.Module: ") for text in self._trace.texts]))[
            self._forward
        ]

    def _frame_around(self, wanted: np.ndarray) -> np.ndarray:
        frames, operators = self._trace.frames[wanted[self._trace.frames["name"]]], self._trace.operators
        if not len(frames):
            return np.zeros(len(operators), np.int32)
        return np.append(frames["name"], 0)[Nest(frames).innermost(operators["thread"], operators["start"])]

    @cached_property
    def _forward(self) -> np.ndarray:
        """Each operator itself, or for one in the backward pass, the forward operator with its sequence number."""
        operators = self._trace.operators
        backward = np.array([bool(re.search(r"Backward\d*$", text[-40:])) for text in self._trace.texts])[
            operators["name"]
        ]
        node = self._nest.outermost(backward & (operators["sequence"] >= 0))
        forward = np.flatnonzero((node < 0) & (operators["sequence"] >= 0))
        found = np.arange(len(operators))
        if len(forward):
            forward = forward[np.argsort(operators["sequence"][forward], kind="stable")]
            inside = np.flatnonzero(node >= 0)
            wanted = operators["sequence"][node[inside]]
            match = forward[np.searchsorted(operators["sequence"][forward], wanted, "right") - 1]
            found[inside] = np.where(operators["sequence"][match] == wanted, match, inside)
        return found
