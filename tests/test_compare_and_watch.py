import psutil
import pytest
from harness import STEPWATCH
from made_up import Machine

import stepwatch


def record(folder, fetches, comment=""):
    for number, fetch in enumerate(fetches):
        machine = Machine()
        if comment:  # every line moves down by one
            machine.notes[1]["source"] = comment + machine.notes[1]["source"]
            for note in machine.notes[2:7]:
                note["line"] += 1
        for _ in range(100):
            machine.step(fetch=fetch)
        (folder / str(number)).mkdir(parents=True)
        machine.save(folder / str(number) / "main.stepwatch")


def test_a_regression_is_found_on_a_line_that_has_moved(space):
    record(space.folder / "old", [0.1, 0.12, 0.11])
    record(space.folder / "new", [3.1, 3.2, 3.0], "# a | `note` @someone\n")
    done = space.stepwatch("compare", "--fail-above", "10", "--json", "c.json", "--markdown", "c.md", "old", "new")
    result = space.read("c.json")
    assert (done.returncode, result["verdict"], result["findings_new"]) == (1, "slower", ["input-wait at train.py:2"])
    assert result["interval_pct"][0] < 100 * 2.99 / 6.61 < result["interval_pct"][1]
    assert [(line["name"], line["code"]) for line in result["lines"]] == [("train.py:2", "for x in batches():")]
    assert result["phases"][0]["name"] == "input_s" and "| train.py:2 |" in (space.folder / "c.md").read_text()
    assert space.stepwatch("compare", "--fail-above", "60", "old", "new").returncode == 0


@pytest.mark.parametrize("old, new", [([1.0], [1.4]), ([1, 3, 2], [3, 1.5, 3.5])])
def test_a_gap_within_the_spread_of_runs_is_inconclusive(space, old, new):
    record(space.folder / "old", old)
    record(space.folder / "new", new)
    done = space.stepwatch("compare", "--fail-above", "1", "old", "new")
    assert done.returncode == 0 and done.stdout.startswith("Inconclusive")


@pytest.mark.parametrize("loss", ["| true", ">&-", ">/dev/full", "--markdown /dev/stdout | true"])
def test_the_exit_code_does_not_depend_on_stdout(space, loss):
    record(space.folder / "old", [0.1])
    record(space.folder / "new", [30])
    shell = ["bash", "-c", f'set -o pipefail; "$@" {loss}', "bash", *STEPWATCH, "compare", "--fail-above", "5"]
    assert [space.execute([*shell, *sides]).returncode for sides in (["old", "new"], ["new", "old"])] == [1, 0]


@pytest.mark.parametrize(
    "ending, said",
    [("raise KeyError", "ended with KeyError"), ("sys.exit(3)", "exit code 3"), ("os.kill(os.getpid(), 9)", "killed")],
)
def test_a_side_that_did_not_finish_is_named_everywhere(space, ending, said):
    steps = "import os, sys, time, stepwatch\nfor _ in range(80):\n    time.sleep(0.01)\n    stepwatch.step()\n"
    for side, source in (("old", steps), ("new", steps + ending)):
        space.write(source, prelude="")
        space.stepwatch("run", "--out", side, "train.py")
    done = space.stepwatch("compare", "--fail-above", "50", "--json", "c.json", "--markdown", "c.md", "old", "new")
    [sentence] = space.read("c.json")["unfinished"]
    assert sentence.startswith("After: ")
    assert all(said in text for text in (sentence, done.stdout, done.stderr, (space.folder / "c.md").read_text()))


def test_a_rank_that_was_killed_is_named(space):
    for side in ("old", "new"):
        (space.folder / side).mkdir()
        for rank in range(2):
            machine = Machine(rank=(rank, 2))
            for _ in range(50 if side == "old" else 99):
                machine.step()
            machine.save(space.folder / side / f"main-{rank}.stepwatch", ended=(side, rank) != ("old", 1))
    said = space.stepwatch("compare", "old", "new").stdout
    assert "Before: Killed" in said and "After:" not in said and "after 50 steps, and the other after 99" in said


def test_metrics_are_flat_and_leave_out_the_unmeasured(tmp_path):
    record(tmp_path, [3])
    metrics = stepwatch.load(tmp_path / "0").metrics()
    assert metrics["phases/input_s"] == pytest.approx(0.3) and "device/busy_s" not in metrics


def test_watch_follows_a_recorded_job_without_a_gpu(space):
    space.write("""
        model = nn.Linear(2, 1)
        def batches():
            while True:
                time.sleep(0.02)
                yield torch.ones(2)
        for step, x in enumerate(batches()):
            model(x).sum().backward()
            if step == 100: print("going", flush=True)
    """)
    job = space.start("run", "train.py")
    job.stdout.readline()
    done = space.stepwatch("watch", "--seconds", "3", "--html", "watch.html", job.pid)
    job.terminate()
    job.communicate()
    assert "steps a second" in done.stdout and "[input-wait]" in done.stdout and (space.folder / "watch.html").exists()
    assert "unavailable" in done.stdout or "utilisation" in done.stdout


@pytest.mark.parametrize("refused, verdict", [("", "saturated"), ("nvmlDeviceGetUtilizationRates", "unavailable")])
def test_watch_gives_a_verdict_on_a_gpu(space, refused, verdict):
    space.write(f"""
        import subprocess
        torch.cuda.synchronize()
        torch.cuda._sleep(30 * 10**9)
        time.sleep(0.5)
        subprocess.run({[*STEPWATCH, "watch", "--seconds", "2"]})
        import os; os._exit(0)
    """)
    done = space.execute([STEPWATCH[0], "train.py"], "simulator", {"CUDASIM_NVML_UNSUPPORTED": refused})
    assert verdict in done.stdout and "1410 MHz" in done.stdout


def test_watch_refuses_a_process_that_is_not_there(space):
    pid = next(pid for pid in range(4_000_000, 0, -1) if not psutil.pid_exists(pid))
    assert space.stepwatch("watch", pid).returncode == 2
