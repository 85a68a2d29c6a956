"""An allowance for work that can be left out, as a share of the wall time."""

from __future__ import annotations

NEVER = 2**63
# The share falls as the run goes on: a long run needs no more samples, and its file must stay small.
HALF_LIFE_NS = 30_000_000_000


class Budget:
    def __init__(self, now: int, share: float, least_share: float, reserve_ns: int) -> None:
        self.credit_ns = float(reserve_ns)
        self._share, self._least_share, self._reserve_ns = share, least_share, reserve_ns
        self._started = self._updated = now

    def available(self, now: int) -> float:
        self.credit_ns = min(self.credit_ns + (now - self._updated) * self._rate(now), self._reserve_ns)
        self._updated = now
        return self.credit_ns

    def when(self, now: int, wanted_ns: float) -> int:
        """The time at which the credit will have reached `wanted_ns`."""
        return now + int(max(wanted_ns - self.available(now), 0) / self._rate(now))

    def _rate(self, now: int) -> float:
        return max(self._share * HALF_LIFE_NS / (HALF_LIFE_NS + now - self._started), self._least_share)
