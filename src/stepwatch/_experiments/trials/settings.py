"""The caller's global settings, which a trial should run under too."""

from __future__ import annotations

import contextlib
import multiprocessing
import sys
from dataclasses import dataclass
from typing import Any


@dataclass
class TorchSettings:
    threads: int
    dtype: Any
    cudnn_benchmark: bool
    deterministic: bool
    matmul_precision: str | None

    @classmethod
    def of(cls, torch: Any) -> TorchSettings:
        precision = None
        with contextlib.suppress(RuntimeError):  # it has no one value once the backends have been set apart
            precision = torch.get_float32_matmul_precision()
        return cls(
            threads=torch.get_num_threads(),
            dtype=torch.get_default_dtype(),
            cudnn_benchmark=torch.backends.cudnn.benchmark,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            matmul_precision=precision,
        )

    def apply(self, torch: Any) -> None:
        """All but the threads, which must wait until after the fork."""
        torch.set_default_dtype(self.dtype)
        torch.backends.cudnn.benchmark = self.cudnn_benchmark
        if self.deterministic:
            torch.use_deterministic_algorithms(True)
        if self.matmul_precision is not None:
            torch.set_float32_matmul_precision(self.matmul_precision)


@dataclass
class Settings:
    start_method: str | None
    torch: TorchSettings | None

    @classmethod
    def of_this_process(cls) -> Settings:
        torch = sys.modules.get("torch")
        # Merely using multiprocessing fixes the default as the method, and a trial must stay free to choose another.
        method = multiprocessing.get_start_method(allow_none=True)
        is_default = method == multiprocessing.get_all_start_methods()[0]
        return cls(None if is_default else method, TorchSettings.of(torch) if torch else None)
