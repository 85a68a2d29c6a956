from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from stepwatch import _format as fmt
from stepwatch._analyse import roles
from stepwatch._analyse.run import Run
from stepwatch._analyse.stacks import Line
from stepwatch._analyse.trace.profile import STEP, Profile
from stepwatch._analyse.trace.spans import Spans
from stepwatch._findings import common
from stepwatch._model import NOTE, Finding
from stepwatch._words import count, duration, percent

KIND = "host-work"
EXPLANATION = """\
Python spends real time outside the model: logging, saving, plotting, computing metrics, or waiting.

stepwatch counts every run of the line, so a cost that falls on one step in fifty, or between epochs, shows in full.
On a GPU it counts only the time in which the GPU had nothing to do.

Do it less often, or hand it to a background thread:

    if step % 1000 == 0:
        torch.save(model.state_dict(), "checkpoint.pt")

The saving is what the line cost. Tensor arithmetic outside the model, such as an average of the weights, is often
part of the method, so it has to take a far larger share before it counts as a problem. Work that turns the model's
output into its next input, as a simulated environment does, is only ever a note.
"""

TENSOR_WORK_SHARE = 0.35
SHORT_ROUND_S = 200e-6
HOST_BUILTINS = {"print", "open", "sorted", "str", "repr"}
HOST_METHODS = {"write", "flush", "tolist", "numpy", "writerow", "dump", "dumps"}
HOST_TORCH = ("torch.serialization", "torch.utils.tensorboard", "torch.distributed.checkpoint", "torch._tensor_str")


def in_run(run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
    if not run.roles.compute.any():
        return  # with no model in sight, any line may be the real work
    stacks = run.stacks
    outside = (run.roles.role == roles.OTHER) | _sleeps(run)
    for tag in (fmt.IMPORT_TAG, fmt.COMPILE_TAG, fmt.COLLECTIVE_TAG):
        outside &= ~stacks.tagged(tag)
    outside &= ~common.explained(run, [f for f in earlier if f.kind != "sync-stall"])
    # What the GPU spends on a line's kernels is not the host's.
    cost = np.minimum(run.true, run.host) * outside
    rounds, found = stacks.by_line(run.hits), 0
    while found < 2 and (line := run.top_line(cost > 0, cost)):
        nodes = _whole_job(run, line, outside)
        seconds, cost = float(cost[nodes].sum()), cost * ~nodes
        if not common.worth_saying(run, seconds):
            return
        if rounds.get(line, 0) <= max(len(run.trials), 1) or _is_the_loop(run, line):
            continue
        on_host = _is_host_code(run, line, rounds[line])
        if not on_host and seconds < TENSOR_WORK_SHARE / 2 * run.past_startup_s:
            continue
        level = common.severity(run, seconds, common.PROBLEM_SHARE if on_host else TENSOR_WORK_SHARE)
        if (not on_host and _touches_weights(run, line)) or _in_feedback(run, line):
            level = NOTE
        if any(f.kind == "sync-stall" and f.severity != NOTE and (f.saves_s or 0) > 0.7 * seconds for f in earlier):
            continue
        found += 1
        yield _describe(run, line, nodes, seconds, rounds[line], level)


def _sleeps(run: Run) -> np.ndarray:
    """A sleep is never the model's own work, even inside its forward pass."""
    asleep = run.stacks.running(lambda statement: "time.sleep" in statement.calls)
    return asleep & (run.roles.role != roles.INPUT)


def _whole_job(run: Run, line: Line, outside: np.ndarray) -> np.ndarray:
    """The line, with the rest of its function or inner loop if that holds none of the model."""
    stacks = run.stacks
    nodes = stacks.on_line(line)
    for node in np.flatnonzero(nodes & outside):
        for caller in stacks.nodes[node].lines:
            family = stacks.below([caller])
            if not (family & (run.roles.role != roles.OTHER)).any():
                nodes |= family
                break
    statement = run.statement(line)
    for block in statement.enclosing() if statement else []:
        members = {block, *block.inside()}
        family = stacks.below(node for node in range(len(stacks)) if stacks.statement(node) in members)
        if (family & (run.roles.role != roles.OTHER)).any():
            break
        nodes |= family
    return nodes & outside


def _in_feedback(run: Run, line: Line) -> bool:
    return bool(run.roles.feedback[_costliest_node(run, line)])


def _costliest_node(run: Run, line: Line) -> int:
    return int(np.argmax(run.true * run.stacks.on_line(line)))


def _is_the_loop(run: Run, line: Line) -> bool:
    """A framework's own time is charged to the line that started it."""
    return line in {run.stacks.line(node) for node in run.stacks.nodes[run.step_node].lines}


def _is_host_code(run: Run, line: Line, rounds: float) -> bool:
    statement = run.statement(line)
    if statement and (statement.packages - {"torch"} or statement.calls & {*HOST_BUILTINS, "torch.save"}):
        return True
    if statement and statement.methods & HOST_METHODS:
        return True
    functions = run.library_functions(run.stacks.on_line(line))
    foreign = sum(
        n for f, n in functions.items() if f and (not f[0].startswith("torch") or f[0].startswith(HOST_TORCH))
    )
    each_s = run.host[run.stacks.on_line(line)].sum() / rounds
    python_loop = rounds > 50 * (run.step_count or 1) and each_s < 20e-6 and not _touches_weights(run, line)
    return foreign > functions.total() / 2 or python_loop


def _touches_weights(run: Run, line: Line) -> bool:
    statement = run.statement(line)
    if statement is None:
        return False
    in_place = any(m.endswith("_") for m in statement.methods) or type(statement.node).__name__ == "AugAssign"
    over_weights = any(loop.methods & {"parameters", "named_parameters", "state_dict"} for loop in statement.loops[:1])
    in_pairs = any("zip" in loop.calls for loop in statement.loops[:1])
    return in_place and (over_weights or in_pairs or any(name.endswith(".grad") for name in statement.reads))


def _describe(run: Run, line: Line, nodes: np.ndarray, seconds: float, rounds: float, level: str) -> Finding:
    steps = run.step_count or 1
    evidence = f"It took {duration(seconds)}, {percent(seconds / run.past_startup_s)} of the run past start-up"
    if rounds < steps / 2:
        evidence += (
            f": about {count(rounds, 'run')} of {duration(seconds / rounds)} each, which a typical step does not show."
        )
    else:
        evidence += f", or {duration(seconds / steps)} in each step."
    callers = run.stacks.nodes[_costliest_node(run, line)].lines[-2:-1]
    if callers and not _is_the_loop(run, run.stacks.line(callers[0]) or line):
        evidence += f" It is reached from {common.quote(run.stacks.place(callers[0]))}."
    saving = run.true[run.stacks.tagged(fmt.SAVE_TAG) & nodes].sum() > seconds / 2
    fix = f"{'Save' if saving else 'Do this'} less often, or move it to a background thread."
    if feedback := _in_feedback(run, line):
        fix = "It takes the model's output and makes its next input, so it cannot be left out. Make it cheaper."
    elif rounds > 20 * steps and seconds / rounds < SHORT_ROUND_S:
        fix = "Replace the Python loop by one tensor or numpy operation, or do this less often."
    elif common.framework(run) == "lightning":
        fix += " In Lightning, see `log_every_n_steps` and ModelCheckpoint's `every_n_train_steps`."
    elif common.framework(run) == "trainer":
        fix += " In TrainingArguments, see `logging_steps` and `save_steps`."
    title = "Saving takes time from training" if saving else "Work outside the model takes time from training"
    saves = None if feedback else seconds
    return Finding(KIND, level, title, evidence, fix, run.place(line), None, seconds, saves, nodes)


def in_trace(profile: Profile, earlier: Sequence[Finding]) -> Iterator[Finding]:
    stalls = sum(finding.saves_s or 0 for finding in earlier if finding.kind == "sync-stall")
    seconds = profile.idle_s("other_host_work_s") - stalls
    if seconds < 0.1 * profile.wall_s:
        return
    gaps, rows = profile.idle["other_host_work_s"] > 0, profile.operators
    late = Spans(profile.gaps[1].start[gaps], profile.gaps[1].end[gaps])
    totals = np.bincount(rows["name"], late.within(rows["start"], rows["end"]) * ~profile.named(rows, STEP)) * 1e-9
    heavy = sorted(np.flatnonzero(totals > seconds / 3), key=lambda name: totals[name])
    operator = int(np.argmax(rows["name"] == heavy[0])) if heavy else -1
    yield Finding(
        KIND,
        NOTE,  # a trace is too short to tell work in every step from set-up
        "The GPU waits while the host does something else",
        f"It idled for {duration(seconds)} in {count(gaps.sum(), 'long gap')}, with nothing launched. "
        + (
            f"{duration(totals[heavy[0]])} of that is in {profile.describe(operator)}."
            if heavy
            else "No operator accounts for much of it."
        ),
        "For the line that takes this time, use `stepwatch run` on the script.",
        profile.origins.place(operator),
        cost_s=seconds,
    )
