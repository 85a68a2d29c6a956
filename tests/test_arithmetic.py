import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import Machine
from pytest import approx

from stepwatch._analyse.clocks import lags
from stepwatch._analyse.steady import find_steady
from stepwatch._analyse.steps import _last_of_each_round
from stepwatch._report.from_run import build


def true_by_line(report):
    return {line.line: line.true_s for line in report.lines}


def test_unmarked_steps_are_split_like_the_marked_ones(tmp_path):
    machine = Machine()
    for step in range(200):
        machine.step(fetch=3, traced=step < 20 or step == 199)
    lines = true_by_line(build(machine.run(tmp_path)))
    assert (lines[1], lines[2], lines[3]) == approx((0.6, 0.4, 0.8), rel=0.01)


def test_a_stall_in_unmarked_steps_gets_its_line_from_the_samples(tmp_path):
    machine = Machine()
    for step in range(200):
        machine.step(fetch=0.1, log=500 * (step % 50 == 40), traced=step < 20)
    report = build(machine.run(tmp_path))
    assert true_by_line(report)[5] == approx(2.0, rel=0.03)
    assert [(f.kind, f.place.line) for f in report.findings] == [("host-work", 5)]


@pytest.mark.parametrize("fetch, exposed", [(10, 0), (50, 23.5)])
def test_only_the_exposed_part_of_loading_can_be_won(tmp_path, fetch, exposed):
    machine = Machine(device=True)
    for _ in range(100):
        machine.step(fetch=fetch, forward=1, backward=2, work=(10, 20))
    report = build(machine.run(tmp_path))
    assert report.input.fetch_s == approx(fetch / 10, rel=0.011)
    assert report.input.exposed_s == approx(exposed / 10, abs=0.03)
    assert [f.kind for f in report.findings if f.severity == "problem"] == ["input-wait"] * bool(exposed)


def test_a_stall_saves_what_the_run_without_it_saves(tmp_path):
    walls = []
    for wait in (False, True):
        machine = Machine(device=True)
        for _ in range(100):
            machine.step(fetch=15, forward=1, backward=2, work=(10, 20), wait=wait)
        report = build(machine.run(tmp_path))
        walls.append(report.wall_s)
    [stall] = [f for f in report.findings if f.severity == "problem"]
    assert (stall.kind, stall.place.line) == ("sync-stall", 5)
    assert stall.saves_s == approx(walls[1] - walls[0], rel=0.02)


def test_a_wait_is_charged_to_the_work_that_was_queued(tmp_path):
    machine = Machine(device=True)
    for _ in range(50):
        machine.step(fetch=0.1, forward=1, backward=2, work=(10, 40), wait=True)
    [wait] = build(machine.run(tmp_path)).findings
    assert (wait.kind, wait.severity, wait.place.line, wait.cause.line) == ("misplaced-wait", "note", 5, 3)


times = st.floats(0.01, 50)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.tuples(times, times, times, times, st.booleans(), st.booleans()), min_size=1, max_size=40),
    st.booleans(),
)
def test_time_adds_up_whatever_happens(tmp_path_factory, steps, device):
    machine = Machine(device)
    for fetch, forward, log, work, wait, traced in steps:
        machine.step(fetch, forward, log=log, work=(work * device, 0), wait=wait, traced=traced or not machine.marks)
    report = build(machine.run(tmp_path_factory.mktemp("run")))
    assert report.steps == len(steps)
    assert sum(report.phases.values()) == approx(report.wall_s)
    assert sum(line.true_s for line in report.lines) == approx(report.wall_s, rel=0.01)
    assert sum(f.saves_s or 0 for f in report.findings) <= report.wall_s


@pytest.mark.parametrize("ppm", [-800, 0, 50, 800])
def test_lags_survive_drift(ppm):
    random = np.random.default_rng(0)
    host = np.cumsum(random.integers(20_000, 900_000, 20_000))
    lag = np.where(np.arange(len(host)) % 10 < 4, 0, random.integers(0, 15_000, len(host)) + 5_000_000)
    device = ((host + lag) * (1 + ppm * 1e-6)).astype(np.int64) - 123_456_789
    assert np.abs(lags(host, device) - lag).max() < 60_000


def test_a_queue_that_never_empties_is_not_taken_for_drift():
    host = np.arange(5000) * 20_000_000
    lag = np.append(0, 80_000_000 + np.random.default_rng(0).integers(0, 2_000_000, 4999))
    assert np.abs(lags(host, host + lag) - lag).max() < 1_000_000


def test_warm_up_is_found_from_the_data():
    steady = find_steady(np.array([9.0, 3.0, 2.0] + [1.0] * 50))
    assert (steady.warmup, steady.typical_s, steady.excess_s) == (3, 1.0, 11.0)
    assert find_steady(np.linspace(1, 3, 100)).typical_s is None


@pytest.mark.parametrize(
    "owners, steps",
    [([1, 1, 1], 3), ([1, 2] * 4, 4), ([1, 1, 2, 2], 4), ([1, 2, 1, 2, 3, 4, 3, 4], 4), ([1, 1, 2] * 3, 6)],
)
def test_optimizers_that_take_turns_make_one_step(owners, steps):
    assert _last_of_each_round(np.array(owners)).sum() == steps
