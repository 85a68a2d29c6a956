"""The state behind the hooks' short cut, which leaves one bare mark for each step.

After a real step the interpreter's caches are cold, and a full set of marks costs 50 to 100 µs. Where steps take only
a few milliseconds, the hooks therefore return at once, and the one that ends a step only appends the time.
"""

from __future__ import annotations

from collections.abc import Callable


class Brief:
    __slots__ = ("append", "backward", "fetches", "on", "steps", "until", "updates")

    def __init__(self) -> None:
        self.on = False
        self.until = 0  # the session wants to be called again at this time
        self.append: Callable[[tuple[int, int, int]], None] = lambda row: None
        self.steps = 0
        # The codes to mark with. Only the signal by which steps are counted has any.
        self.updates: dict[int, int] = {}  # by the optimizer's id
        self.fetches: dict[int, int] = {}  # by the iterator's id
        self.backward = 0

    def end(self) -> None:
        self.on, self.until, self.backward = False, 0, 0
        self.updates.clear()
        self.fetches.clear()
