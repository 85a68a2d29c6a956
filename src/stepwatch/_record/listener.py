"""What the hooks call."""

from __future__ import annotations

from types import FrameType
from typing import Any


class Session:
    """This base records nothing: it stands in where recording has ended or not begun."""

    def mark(self, kind: int, owner: int, frame: FrameType | None, node: int = -1, at: int = 0) -> int:
        return -1

    def begin_pass(self, loader: Any, frame: FrameType) -> tuple[int, int]:
        return 0, -1

    def pass_ready(self, begun: tuple[int, int], iterator: Any, frame: FrameType) -> None:
        return None

    def begin_fetch(self, iterator: Any, frame: FrameType | None) -> int:
        return -1

    def end_fetch(self, iterator: Any, frame: FrameType | None, node: int) -> None:
        return None

    def end_pass(self, iterator: Any, frame: FrameType | None, node: int, began: int) -> None:
        return None

    def fetcher_made(self, fetcher: Any) -> Any:
        return fetcher

    def begin_backward(self, outputs: Any, frame: FrameType) -> int:
        return -1

    def end_backward(self, frame: FrameType, node: int) -> None:
        return None

    def begin_update(self, optimizer: Any, frame: FrameType) -> None:
        return None

    def end_update(self, optimizer: Any, frame: FrameType) -> None:
        return None

    def step(self, frame: FrameType) -> None:
        return None

    def graph_replayed(self, frame: FrameType, graph: Any) -> None:
        return None

    def capture(self, graph: Any, change: int) -> None:
        return None

    def parameter_made(self, parameter: Any) -> None:
        return None

    def tell(self, event: str, frame: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        return None
