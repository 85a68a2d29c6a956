"""State in the model, its optimizer and its scheduler."""

from __future__ import annotations

import numpy as np

from stepwatch._analyse import roles
from stepwatch._analyse.growth import split_path
from stepwatch._analyse.run import Run
from stepwatch._analyse.trials import Trial, alike, drawn_afresh
from stepwatch._findings.carried_state import surveys
from stepwatch._model import NOTE, PROBLEM, Finding
from stepwatch._read.recording import Note
from stepwatch._words import count, listing


def _optimizer_path(run: Run, number: int) -> str | None:
    return surveys.path_of(run, lambda entry: entry.get("optimizer") == number)


def _made(run: Run, number: int) -> int:
    return next((note["node"] for note in run.notes["optimizer"] if note["id"] == number), 0)


def _step_of(run: Run, note: Note) -> int:
    return int(np.searchsorted(run.steps.ends, run.timeline.mark_before(note["t"]) - 1))


def stale_optimizer(run: Run) -> Finding | None:
    checks = run.notes["check"]
    for index, check in enumerate(checks):
        number = check["optimizer"]
        if check["trained"] != 0 or not check["own"]:
            continue
        own = [other for other in checks if other["optimizer"] == number]
        worked_before = any(other["trained"] for other in checks[:index] if other["optimizer"] == number)
        works_later = any(other["trained"] for other in checks[index:] if other["optimizer"] == number)
        # Some other optimizer may own what was trained, as in a GAN or with master weights.
        taken = any(set(other["own"]) & set(check["leaves"]) for other in checks if other["optimizer"] != number)
        if works_later or taken or not (worked_before or all(other["without_gradient"] for other in own)):
            continue
        name = surveys.name_of(_optimizer_path(run, number), "The optimizer")
        first = _step_of(run, check)
        return surveys.finding(
            "The optimizer holds another model's parameters, so this model does not learn",
            f"From step {first + 1:,} on, backward() reaches none of the parameters that {name} updates. "
            f"{count(len(run.steps) - first, 'step')} changed nothing in the model that computed the loss.",
            "Build a new optimizer each time you build or replace the model.",
            run.stacks.place(_made(run, number) or check["node"]),
            run.stacks.place(check["node"]),
        )
    return None


def stale_scheduler(run: Run) -> Finding | None:
    for number, trial in enumerate(run.trials[1:], 2):
        seen = surveys.during(run, "survey", trial)
        for path, entry in seen[0]["entries"].items() if seen and trial.steps else []:
            if entry.get("schedules") in (None, *trial.optimizers):
                continue
            later = [s for s in run.notes["survey"] if s["t"] >= seen[0]["t"] and s["entries"].get(path) == entry]
            counts = [s["entries"].get(f"{path}.last_epoch", {}).get("value") for s in later]
            if len(set(counts) - {None}) > 1:
                return surveys.finding(
                    "The scheduler belongs to an earlier trial's optimizer",
                    f"{surveys.name_of(path, '')} had taken {count(counts[0] or 0, 'step')} when trial {number} began. "
                    "It goes on stepping, but the learning rate that it sets is the old optimizer's.",
                    "Build a new scheduler each time you build the optimizer.",
                    surveys.made_at(run, path),
                )
    return _shared_optimizer(run)


def _shared_optimizer(run: Run) -> Finding | None:
    """The weights are put back between trials, while the optimizer's rate or its moments carry on."""
    trials = [trial for trial in run.trials if trial.steps]
    if len(trials) < 2 or not trials[0].optimizers or trials[0].optimizers != trials[1].optimizers:
        return None
    starts = [next((n for n in surveys.during(run, "weights", trial) if n.get("start")), None) for trial in trials[:2]]
    if not starts[0] or not starts[1] or not (starts[1].get("has_state") or starts[0]["rate"] != starts[1]["rate"]):
        return None
    if starts[0]["prints"] != starts[1]["prints"] and not drawn_afresh(starts[0], starts[1]):
        return None
    if not starts[1].get("has_state") and not any(
        e.get("schedules") for s in run.notes["survey"] for e in s["entries"].values()
    ):
        return None  # the script sets each trial's rate itself
    number = trials[0].optimizers[0]
    return surveys.finding(
        "Later trials inherit the first one's optimizer state",
        "The weights are reset for each trial, "
        f"but {surveys.name_of(_optimizer_path(run, number), 'the optimizer')} "
        f"keeps its state. Its learning rate at the start was {surveys.shown([s['rate'] for s in starts if s])}.",
        "Build a new optimizer, and a new scheduler, for each trial.",
        run.stacks.place(_made(run, number)),
    )


def weights_not_reset(run: Run) -> Finding | None:
    for load in run.notes["load"]:
        step = _step_of(run, {"t": load["t"]})
        if load["aliased"] and run.timeline.seconds(load["t"]) > run.loop_span[0] and (step or len(run.steps) == 1):
            return surveys.finding(
                "load_state_dict() changes nothing here",
                "The saved state dict shares its memory with the model, so training has changed it too. "
                "The model keeps the weights that it had reached.",
                "Save a real copy: `copy.deepcopy(model.state_dict())`.",
                run.stacks.place(load["node"]),
            )
    for number, (before, trial) in enumerate(zip(run.trials, run.trials[1:], strict=False), 2):
        carried, reset = _compare_weights(run, before, trial)
        if not carried or not trial.optimizers or _made(run, trial.optimizers[0]) != _made(run, before.optimizers[0]):
            continue
        if any(check["trained"] == 0 for check in surveys.during(run, "check", trial)):
            return None  # these are the weights of a stale optimizer, and no trial uses them
        # Stages of one training keep all their weights on purpose. Folds differ in their data and in nothing else.
        checks = [next(iter(surveys.during(run, "check", t)), {}) for t in (before, trial)]
        unchanged = all(checks[0].get(name) == checks[1].get(name) for name in ("rate", "parameters"))
        other_data = (trial.loaders != before.loaders and (trial.epochs or 1) > 1) or _other_rows(run, before, trial)
        folds = unchanged and other_data and abs(trial.steps - before.steps) <= 0.1 * before.steps
        if not reset and not unchanged:
            return None
        what = f"{carried} of the {carried + reset} weight tensors looked at" if reset else "Its weights"
        return surveys.finding(
            f"Trial {number} starts from weights that the trial before it trained",
            f"{what} began where trial {number - 1} left them, so its result includes that training.",
            "Build the whole model inside the loop. If this is one training in stages, nothing is wrong.",
            run.stacks.place(_made(run, trial.optimizers[0])),
            level=PROBLEM if reset or folds else NOTE,
        )
    return None


def _other_rows(run: Run, before: Trial, trial: Trial) -> bool:
    """Whether a tensor that every step of a trial reads, and none sets, differs between the two."""
    loops = [statement.loops[0] for statement in run.step_stack if statement.loops][-1:]
    body = [statement for loop in loops for statement in (loop, *loop.inside())]
    fixed = {name for s in body for name in s.reads} - {name for s in body for name in s.writes}
    old, new = ((surveys.at_start(run, each) or {"entries": {}})["entries"] for each in (before, trial))
    return any(
        split_path(path)[2] in fixed and entry.get("print") != new.get(path, entry).get("print")
        for path, entry in old.items()
    )


def _compare_weights(run: Run, before: Trial, trial: Trial) -> tuple[int, int]:
    """How many tensors carry the earlier trial's training, and how many were set afresh."""
    earlier, later = surveys.during(run, "weights", before), surveys.during(run, "weights", trial)
    if len(earlier) < 2 or not later:
        return 0, 0
    carried = reset = 0
    for serial, values in later[0]["prints"].items():
        began, reached = earlier[0]["prints"].get(serial), earlier[-1]["prints"].get(serial)
        if not values or not began or not reached:
            reset += bool(values) and serial not in earlier[0]["prints"] and _is_new(run, int(serial), before)
            continue
        # Pruning sets some weights to zero, and keeps the others.
        similar = alike(values, [old if new else 0.0 for old, new in zip(reached, values, strict=False)])
        carried += bool(values != began and similar)
        reset += bool((values == began and began != reached) or not similar)
    return carried, reset


def _is_new(run: Run, serial: int, before: Trial) -> bool:
    """A layer that replaces another, and not one that has just been unfrozen."""
    old = set(map(int, surveys.during(run, "weights", before)[0]["prints"]))
    following = run.trials[run.trials.index(before) + 1]
    return serial > max(old, default=0) and bool(
        old - set(map(int, surveys.during(run, "weights", following)[0]["prints"]))
    )


def eval_mode(run: Run) -> Finding | None:
    checks = run.notes["check"]
    for index, check in enumerate(checks):
        mode = check["in_eval"]
        if not mode:
            continue
        trained_before = any(c["own"] == check["own"] and not c["in_eval"] and c["trained"] for c in checks[:index])
        calls = [note for note in run.notes["eval"] if note["module"] == mode["module"] and note["t"] < check["t"]]
        first = _step_of(run, check)
        return surveys.finding(
            "The model trains in eval mode",
            f"From step {first + 1:,} on, "
            f"{surveys.name_of(mode['path'], 'the model')} is updated while it is in eval mode, "
            f"so its {listing(mode['layers'])} layers do not act as they should in training.",
            "Call `.train()` on the model at the start of each epoch. If you froze these layers on purpose, leave it.",
            run.stacks.place(calls[-1]["node"] if calls else check["node"]),
            run.stacks.place(check["node"]),
            PROBLEM if trained_before or _evaluated_first(run, calls) else NOTE,
        )
    return None


def _evaluated_first(run: Run, calls: list[Note]) -> bool:
    """Whether the same line switches the mode again later, as a validation function does."""
    line = run.stacks.line(calls[-1]["node"]) if calls else None
    again = any(
        note["t"] > calls[-1]["t"] and run.stacks.line(note["node"]) == line for note in run.notes["eval"] if line
    )
    return again and (run.phases["evaluation_s"] > 0 or roles.EVALUATION in run.roles.role)
