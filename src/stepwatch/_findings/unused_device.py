from __future__ import annotations

from collections.abc import Iterator, Sequence

from stepwatch._analyse import roles
from stepwatch._analyse.run import Run
from stepwatch._findings import common
from stepwatch._model import NOTE, PROBLEM, Finding
from stepwatch._words import count, duration

KIND = "unused-device"
EXPLANATION = """\
This machine has a GPU, and the model runs on the CPU.

Common causes: the model is never moved, a test asks for a GPU number that does not exist, or torch is a CPU-only build.

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = model.to(device)        # and each batch: x = x.to(device)

stepwatch gives no saving, since it has not run your model on the GPU. For steps of a few milliseconds the GPU may be no
faster, and this is only a note. To hide the GPU on purpose, set `CUDA_VISIBLE_DEVICES=""`.
"""

WORTH_A_GPU_S = 5e-3


def in_run(run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
    idle = run.recording.last("idle_gpus")
    compute = run.roles.compute | (run.roles.role == roles.EVALUATION)
    seconds = float(run.true[compute].sum())
    on_gpu = any(e.get("device", "cpu") != "cpu" for survey in run.notes["survey"] for e in survey["entries"].values())
    if not idle.get("count") or run.settings.get("device") != "cpu" or on_gpu or not common.worth_saying(run, seconds):
        return
    each = seconds / (run.step_count or 1)
    large = each > WORTH_A_GPU_S and common.severity(run, seconds, 0.2) == PROBLEM
    evidence = f"Its weights are on the CPU, where it takes {duration(each)} for each step. "
    evidence += f"The machine has {count(idle['count'], 'GPU')}."
    fix = 'Move the model and each batch with `.to("cuda")`, and check the test that picks the device: '
    fix += "the only GPU is cuda:0." if idle["usable"] == 1 else f"the GPUs are cuda:0 to cuda:{idle['usable'] - 1}."
    if not idle["cuda_build"]:
        fix = f'torch {run.settings.get("torch")} is a CPU-only build. Install a CUDA build, then use `.to("cuda")`.'
    elif not idle["usable"]:
        fix = "CUDA_VISIBLE_DEVICES names no GPU of this machine, so torch sees none. Unset it, or set it to 0."
    elif common.framework(run):
        fix = (
            'Set `accelerator="gpu"` in the Trainer.'
            if common.framework(run) == "lightning"
            else "Drop `use_cpu=True`."
        )
    if not large:
        fix += " With steps this short, the GPU may be no faster."
    place = run.place(run.top_line(run.roles.role == roles.FORWARD) or run.top_line(compute))
    yield Finding(
        KIND,
        PROBLEM if large else NOTE,
        "The model runs on the CPU, though there is a GPU",
        evidence,
        fix,
        place,
        cost_s=seconds,
    )
