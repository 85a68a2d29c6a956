from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from stepwatch._analyse.run import Run
from stepwatch._analyse.trace.profile import Profile
from stepwatch._analyse.trace.spans import Spans
from stepwatch._findings import common
from stepwatch._model import NOTE, Finding
from stepwatch._words import duration, listing

KIND = "misplaced-wait"
EXPLANATION = """\
A line looks slow to a timer or a line profiler, but it only waits for work that earlier lines queued.

Python does not wait for the GPU: it queues the work and goes on. The first line that needs a result, or that copies
to or from the GPU, then waits for everything in the queue. stepwatch reads both clocks, and names the lines whose work
was running during the wait.

There is nothing to fix on the waiting line. To go faster, make the queued work smaller. This is always a note: if the
wait also leaves the GPU idle, `sync-stall` says so.
"""


def in_run(run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
    host, true = run.costs.host.sum(0), run.costs.true.sum(0) - run.one_offs.first_use
    stalls = {finding.place for finding in earlier if finding.kind == "sync-stall"}
    found = []
    for wait in run.waits:
        shown, own = float(host[wait.nodes].sum()), max(float(true[wait.nodes].sum()), 0.0)
        waited = shown - own - float(run.one_offs.first_use[wait.nodes].sum())
        statement = run.statement(wait.line)
        # Whoever writes `synchronize()` knows that it waits.
        if not wait.causes or run.place(wait.line) in stalls or (statement and "synchronize" in statement.methods):
            continue
        if waited < 0.1 * run.past_startup_s or waited < own:
            continue
        causes = [(line, share) for line, share in wait.causes.items() if share > 0.1][:3] or [*wait.causes.items()][:1]
        parts = [f"{duration(share * waited)} for {common.quote(run.place(line))}" for line, share in causes]
        found.append(
            Finding(
                KIND,
                NOTE,
                f"This line looks slow ({duration(shown)}), but it costs {duration(own)}",
                f"It waits for work that is already queued on the GPU: {listing(parts)}.",
                "Leave this line as it is. To go faster, make the work that it waits for smaller.",
                run.place(wait.line),
                run.place(causes[0][0]),
                waited,
            )
        )
    yield from found[:2]


def in_trace(profile: Profile, earlier: Sequence[Finding]) -> Iterator[Finding]:
    calls = profile.calls[profile.blocking]
    waited = profile.waited_ns
    operator = profile.costliest(profile.call_operator[profile.blocking], waited)
    if operator < 0 or common.has_problem(earlier, "sync-stall"):
        return
    alike = (
        np.append(profile.operators["name"], -1)[profile.call_operator[profile.blocking]]
        == profile.operators["name"][operator]
    )
    shown_s, waited_s = float((calls["end"] - calls["start"])[alike].sum()) * 1e-9, float(waited[alike].sum()) * 1e-9
    if waited_s < 0.05 * profile.past_startup_s or waited_s < shown_s / 2:
        return
    during = Spans.of_rows(calls[alike]).within(profile.work["start"], profile.work["end"])
    cause = profile.costliest(profile.work_operator, during)
    yield Finding(
        KIND,
        NOTE,
        f"{profile.name(profile.operators[operator])} looks slow ({duration(shown_s)}), "
        f"but it costs {duration(shown_s - waited_s)}",
        f"It waits {duration(waited_s)} for work that is already queued, most of all for {profile.describe(cause)}.",
        "Leave it as it is. To go faster, make the work that it waits for smaller.",
        profile.origins.place(operator),
        profile.origins.place(cause),
        waited_s,
    )
