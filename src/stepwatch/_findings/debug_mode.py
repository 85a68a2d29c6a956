from __future__ import annotations

from collections.abc import Iterator, Sequence

from stepwatch._analyse import roles
from stepwatch._analyse.run import Run
from stepwatch._findings import common
from stepwatch._model import PROBLEM, Finding, Place
from stepwatch._words import count, duration

KIND = "debug-mode"
EXPLANATION = """\
A switch for debugging is on, and it slows every step.

- `torch.autograd.set_detect_anomaly(True)` records a Python stack for every operation, and checks every gradient.
  A module that you import can switch it on too.
- `CUDA_LAUNCH_BLOCKING=1` makes Python wait for each kernel, so the host and the GPU never work at the same time.
- `PYTORCH_NO_CUDA_MEMORY_CACHING=1` asks the driver for every tensor's memory.

Switch them on to hunt a fault, and off again afterwards. For anomaly detection stepwatch measures the time spent on
stacks. For the variables it cannot tell what the run would take without them: `stepwatch tune` measures it.
"""

NAN_CHECK_S = 15e-6  # measured for each autograd node, on small tensors


def in_run(run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
    cost = run.recording.last("anomaly_cost")
    if cost.get("nodes"):
        backward = float(run.true[run.roles.role == roles.BACKWARD].sum())
        saves = cost["ns"] * 1e-9 + min(cost["nodes"] * NAN_CHECK_S, 0.7 * backward)
        if common.worth_saying(run, saves):
            yield Finding(
                KIND,
                common.severity(run, saves),
                "Anomaly detection is on",
                f"It recorded a Python stack for each of {count(cost['nodes'], 'operation')} "
                f"({duration(cost['ns'] * 1e-9)}), and checked every gradient for NaN.",
                "Remove `detect_anomaly=True` from the Trainer."
                if common.framework(run) == "lightning"
                else "Remove this line, or switch it on only while you hunt a NaN.",
                run.stacks.place(run.notes["anomaly_on"][0]["node"]),
                cost_s=saves,
                saves_s=saves,
                _nodes=run.roles.compute,
            )
    for name in run.settings.get("debug_variables", []) if run.on_device else []:
        place = _where_set(run, name)
        yield Finding(
            KIND,
            PROBLEM,
            f"{name} is set",
            "Every tensor's memory comes from the driver."
            if "CACHING" in name
            else "Python waits for every kernel, so the host and the GPU never work at the same time.",
            "Remove this line." if place else f"Unset it in your shell or job script: `unset {name}`.",
            place,
            _nodes=run.roles.compute,
        )


def _where_set(run: Run, name: str) -> Place | None:
    return run.stacks.first_place(
        lambda s: not s.body and name in (s.source.text(s.line) or "") and (s.writes or s.calls)
    )
