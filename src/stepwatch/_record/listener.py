"""What the hooks call."""

from __future__ import annotations

from types import FrameType
from typing import Any


class Session:
    """This base records nothing: it stands in where recording has ended or not begun."""

    def begin_pass(self, loader: Any, frame: FrameType | None) -> tuple[int, int]:
        return 0, -1

    def pass_ready(self, begun: tuple[int, int], iterator: Any, frame: FrameType | None) -> None:
        return None

    def begin_fetch(self, iterator: Any, frame: FrameType | None) -> int:
        return -1

    def end_fetch(self, iterator: Any, frame: FrameType | None, node: int) -> None:
        return None

    def end_pass(self, iterator: Any, frame: FrameType | None, node: int, began: int) -> None:
        return None

    def fetcher_made(self, fetcher: Any) -> None:
        return None

    def begin_backward(self, outputs: Any, frame: FrameType | None) -> int:
        return -1

    def end_backward(self, frame: FrameType | None, node: int) -> None:
        return None

    def begin_update(self, optimizer: Any, frame: FrameType | None) -> None:
        return None

    def end_update(self, optimizer: Any, frame: FrameType | None) -> None:
        return None

    def replayed(self, graph: Any, frame: FrameType | None) -> None:
        return None

    def capture(self, graph: Any, begins: bool) -> None:
        return None

    def parameter_made(self, parameter: Any) -> None:
        return None

    def tell(self, event: str, frame: FrameType | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        return None
