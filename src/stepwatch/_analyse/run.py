"""Everything that is measured about one process, worked out when it is first asked for."""

from __future__ import annotations

from collections import Counter
from functools import cached_property

import numpy as np

from stepwatch import _format as fmt
from stepwatch._analyse import roles
from stepwatch._analyse.costs import Costs, attribute
from stepwatch._analyse.one_offs import OneOffs, find_one_offs
from stepwatch._analyse.source import Statement
from stepwatch._analyse.stacks import Line, Stacks
from stepwatch._analyse.steady import Steady, find_steady
from stepwatch._analyse.steps import AFTER, EVALUATION, LOOP, STARTUP, find_steps
from stepwatch._analyse.timeline import NO_LAG_S, Timeline
from stepwatch._analyse.trace.windows import join_windows
from stepwatch._analyse.trials import Trial, find_trials
from stepwatch._analyse.waits import Wait, find_waits
from stepwatch._model import Place
from stepwatch._nvml import throttle_names
from stepwatch._read.recording import Note, Recording


class Run:
    def __init__(self, recording: Recording, workers: list[Recording] | None = None) -> None:
        self.recording = recording
        self.notes = recording.notes
        self.process = recording.last("process")
        self.settings = recording.last("settings")
        self.stacks = Stacks(recording)
        self.timeline = Timeline(recording, self.stacks)
        self.steps = find_steps(self.timeline, self.stacks)
        self.trials: list[Trial] = find_trials(recording, self.timeline, self.steps)
        self.profile = join_windows(recording, self.timeline, self.stacks)
        self.workers = [Run(worker) for worker in workers or []]
        self.wall_s = self.timeline.wall_s

    @cached_property
    def costs(self) -> Costs:
        return attribute(self.timeline, self.stacks, self.steps.zone)

    @cached_property
    def roles(self) -> roles.Roles:
        trains = self.steps.signal in ("optimizer", "backward")
        return roles.assign(self.stacks, self.costs.hits.sum(0), len(self.steps), trains)

    @cached_property
    def one_offs(self) -> OneOffs:
        return find_one_offs(self.recording, self.timeline, self.stacks, self.steps)

    @cached_property
    def waits(self) -> list[Wait]:
        return find_waits(self.timeline, self.stacks)

    @cached_property
    def true(self) -> np.ndarray:
        """Each node's true time in the loop and in evaluation, without one-off costs."""
        return np.maximum(self._in_loop(self.costs.true) - self.one_offs.in_loop, 0)

    @cached_property
    def host(self) -> np.ndarray:
        return self._in_loop(self.costs.host)

    @cached_property
    def hits(self) -> np.ndarray:
        return self._in_loop(self.costs.hits)

    def _in_loop(self, values: np.ndarray) -> np.ndarray:
        # The loop's body goes on after its last step.
        looping = self.costs.host[LOOP] + self.costs.host[EVALUATION] > 0
        return values[LOOP] + values[EVALUATION] + values[AFTER] * looping

    @cached_property
    def startup_s(self) -> float:
        return float(self.costs.true[STARTUP].sum())

    @property
    def past_startup_s(self) -> float:
        return max(self.wall_s - self.startup_s, 1e-9)

    @cached_property
    def step_count(self) -> int | None:
        if self.steps.signal == "loop":
            return round(self.costs.hits[:, self.steps.loop_node].sum()) - self.steps.loop_exits
        return len(self.steps) or None

    @cached_property
    def step_times(self) -> np.ndarray:
        """True time of each step, without the evaluation inside it."""
        spent = np.append(0, np.cumsum(np.where(self.steps.zone == EVALUATION, 0, self.timeline.true)))
        return spent[self.steps.ends] - spent[self.steps.begins]

    def steady_in(self, trial: Trial) -> Steady:
        own = slice(trial.first, trial.stop)
        return find_steady(self.step_times[own][~self.profiled[own]])

    @cached_property
    def longest_trial(self) -> Trial | None:
        return max(self.trials, key=lambda trial: trial.steps, default=None)

    @cached_property
    def steady(self) -> Steady | None:
        return self.steady_in(self.longest_trial) if self.longest_trial else None

    @cached_property
    def steady_intervals(self) -> np.ndarray:
        """The marked intervals of the loop, past its warm-up."""
        # Steps 3 and 12 are always marked, so the warm-up that is left out ends before them at the latest.
        known, warmup = self.timeline.known, self.steady_in(self.trials[0]).warmup if self.trials else 0
        skip = min(warmup, 11 if len(self.steps) > 14 and self.steps.signal != "loop" else 2)
        begin = self.steps.ends[min(max(skip - 1, 0), len(self.steps) - 1)] if len(self.steps) > 1 else 0
        return known[(known >= begin) & np.isin(self.steps.zone[known], (LOOP, EVALUATION))]

    @cached_property
    def phases(self) -> dict[str, float]:
        by_role = np.bincount(self.roles.role, self.costs.true[LOOP] + self.costs.true[AFTER], len(roles.ROLES))
        found = {
            "startup_s": self.startup_s,
            "input_s": by_role[roles.INPUT],
            "forward_s": by_role[roles.FORWARD],
            "backward_s": by_role[roles.BACKWARD],
            "optimizer_s": by_role[roles.OPTIMIZER],
            "evaluation_s": by_role[roles.EVALUATION] + self.costs.true[EVALUATION].sum(),
        }
        rest_s = max(float(self.wall_s - sum(found.values())), 0.0)
        return {**{name: float(s) for name, s in found.items()}, "other_s": rest_s}

    @cached_property
    def fetching(self) -> np.ndarray:
        return (self.roles.fetched_at > 0) | self.stacks.tagged(fmt.FETCH_TAG)

    def overhead_between(self, begin_s: float, end_s: float) -> float:
        at, sampler_ns = self.usage("own_ns", in_loop=False)
        sampler_s = np.diff(np.interp([begin_s, end_s], [0, *at], [0, *sampler_ns]))[0] * 1e-9
        marks = slice(*np.searchsorted(self.timeline.at, [begin_s, end_s]))
        traced, keeps_up = self.timeline.traced[marks], self.timeline.lag[marks] < NO_LAG_S
        windows_s = (traced[:-1] & ~traced[1:] & keeps_up[1:]).sum() * fmt.AFTER_WINDOW_NS * 1e-9
        return float(self.timeline.felt[marks].sum() + windows_s + sampler_s)

    @cached_property
    def worker_batch_s(self) -> float | None:
        """How long a loader's worker takes for one batch."""
        times = [worker.timeline.host[worker.timeline.of_kind(fmt.FETCH)] for worker in self.workers]
        return float(np.concatenate(times).mean()) if any(map(len, times)) else None

    @cached_property
    def profiled(self) -> np.ndarray:
        """Whether each step ran under `--ops`, which slows it."""
        found = np.zeros(len(self.steps), bool)
        for note in self.notes["ops"]:
            begin, end = self.timeline.seconds(np.array([note["start"], note["t"]]))
            found |= (self.timeline.at[self.steps.ends] > begin) & (self.timeline.at[self.steps.begins] < end)
        return found

    @property
    def on_device(self) -> bool:
        """Whether the model runs on an accelerator whose clock was read."""
        return self.timeline.has_device and self.settings.get("device") != "cpu"

    @property
    def rank(self) -> int | None:
        launch = self.process.get("launch", {})
        task = launch.get("SLURM_PROCID") if launch.get("SLURM_STEP_NUM_TASKS", 1) > 1 else None
        return self.settings.get("rank", launch.get("RANK", task))

    @cached_property
    def loop_span(self) -> tuple[float, float]:
        inside = self.steps.zone == LOOP
        if not inside.any():
            return 0.0, self.wall_s
        first, stop = inside.argmax(), len(inside) - inside[::-1].argmax()
        return float(self.timeline.at[first]), float(self.timeline.true_at[stop])

    def usage(self, name: str, in_loop: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The times and the values of one of the sampler's readings."""
        notes = [note for note in self.notes["usage"] if note.get(name) is not None]
        at = self.timeline.seconds(np.array([note["t"] for note in notes], np.int64))
        values = np.array([note[name] for note in notes], float)
        begin, end = self.loop_span if in_loop else (0, np.inf)
        return at[(at >= begin) & (at <= end)], values[(at >= begin) & (at <= end)]

    @cached_property
    def utilisation(self) -> float | None:
        """NVML's mean over the loop, in percent. A reading covers up to the second before it."""
        at, values = self.usage("utilisation")
        settled = values[at > self.loop_span[0] + min(1.0, (self.loop_span[1] - self.loop_span[0]) / 2)]
        return float(settled.mean()) if len(settled) >= 2 else None

    @cached_property
    def step_node(self) -> int:
        """The stack at which steps usually end."""
        if self.steps.signal == "loop" or not len(self.steps):
            return self.steps.loop_node
        return int(np.bincount(self.timeline.site[self.steps.ends]).argmax())

    @cached_property
    def step_stack(self) -> list[Statement]:
        """The statements on the way to a step, outermost first."""
        return [s for node in self.stacks.nodes[self.step_node].lines if (s := self.stacks.statement(node))]

    @cached_property
    def throttling(self) -> list[str]:
        """What held the GPU's clock down for a tenth of the loop or more."""
        readings = self.usage("throttle")[1].astype(int).tolist()
        seen = Counter(name for reading in readings for name in throttle_names(reading))
        return [name for name, times in seen.items() if times >= len(readings) / 10]

    def notes_during(self, kind: str, trial: Trial) -> list[Note]:
        begin, end = self.timeline.at[[trial.begin, min(trial.end + 1, len(self.timeline.at) - 1)]]
        return [note for note in self.notes[kind] if begin <= self.timeline.seconds(note["t"]) <= end]

    def place(self, line: Line | None) -> Place | None:
        return line and self.stacks.place_of(*line)

    def statement(self, line: Line) -> Statement | None:
        return self.stacks.source(line[0]).at(line[1])

    def top_line(self, nodes: np.ndarray, values: np.ndarray | None = None) -> Line | None:
        return next(iter(self.stacks.by_line((self.true if values is None else values) * nodes)), None)

    def library_functions(self, nodes: np.ndarray) -> Counter[tuple[str, str] | None]:
        """What the samples found these stacks calling: (module, function), or None for no Python function."""
        names = {note["id"]: (note["module"], note["name"]) for note in self.notes["function"]}
        numbers = self.timeline.sample_function[nodes[self.timeline.sample_node]]
        return Counter({names.get(number): count for number, count in Counter(numbers.tolist()).items()})

    def loader_at(self, nodes: np.ndarray) -> Note | None:
        """The settings of the DataLoader that these stacks fetch from."""
        fetches = self.timeline.of_kind(fmt.FETCH)
        owners = self.timeline.owner[fetches[nodes[self.timeline.node[fetches]]]]
        main = np.bincount(owners).argmax() if len(owners) else None
        return next((note for note in self.notes["loader"] if note["id"] == main), None)
