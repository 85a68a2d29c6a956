import os
import random
import signal
import subprocess
import sys
import time
from zipfile import ZipFile

import pytest
from harness import ROOT, STEPWATCH, every_python

SURROUNDINGS = """\
import os, pickle, random, sys, threading
class Mine: pass
main = sys.modules["__main__"]
print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__)
print(sorted(vars(main)), main.Mine is Mine, pickle.dumps(Mine()), sys.stdin.read(), sys.gettrace())
print("torch" in sys.modules, "numpy" in sys.modules, threading.active_count(), sys._getframe().f_back is None)
print("to stderr", file=sys.stderr)
sys.exit(3)
"""
ENDLESS = """\
import signal, sys, time
def on_signal(number, frame):
    print("got", number, flush=True)
signal.signal(signal.SIGUSR1, on_signal)
print("ready", flush=True)
while True:
    time.sleep(0.01)
"""


@every_python
@pytest.mark.parametrize("how", [["pkg/job.py"], ["-m", "pkg.job"], ["pkg"]])
def test_the_script_sees_what_it_would_without_stepwatch(space, python, how):
    space.write(SURROUNDINGS, "pkg/job.py", "")
    space.write(SURROUNDINGS, "pkg/__main__.py", "")
    words = [*how, "--json", "a b", "--", "-h"]
    plain = space.execute([python, *words], input="typed")
    watched = space.stepwatch("run", *[python] * (python != sys.executable), *words, input="typed")
    assert (watched.stdout, watched.returncode) == (plain.stdout, 3)
    assert watched.stderr.startswith("to stderr\n") and "Recorded in" in watched.stderr


def test_a_shell_script_that_sets_its_own_path_is_recorded(space):
    space.write("import time\ntime.sleep(0.3)", prelude="")
    space.write(f"PYTHONPATH=. {sys.executable} train.py", "job.sh", "")
    assert space.stepwatch("run", "--json", "report.json", "job.sh").returncode == 0
    assert space.read()["lines"][0]["true_s"] == pytest.approx(0.3, abs=0.1)


def test_the_users_own_sitecustomize_still_runs(space):
    space.write("print('customised')", "extra/sitecustomize.py", "")
    space.write("print('job')", prelude="")
    done = space.stepwatch("run", "env", sys.executable, "train.py", env={"PYTHONPATH": "extra"})
    assert done.stdout == "customised\ncustomised\njob\n"  # once for stepwatch itself


@every_python
def test_a_traceback_through_the_hooks_is_unchanged(space, python):
    space.write("""
        class Broken(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index): raise KeyError("no such sample")
        class Unreadable(torch.utils.data.IterableDataset):
            def __iter__(self): raise OSError("no such file")
        try: iter(DataLoader(Unreadable()))
        finally: next(iter(DataLoader(Broken())))
    """)
    plain, watched = space.execute([python, "train.py"]), space.stepwatch("run", python, "train.py")
    assert watched.returncode == 1
    assert watched.stderr.startswith(plain.stderr) and "ended with KeyError" in watched.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_signals_reach_the_job_once_and_leave_a_report(space, number, kill):
    space.write(ENDLESS, prelude="")
    default = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    job = space.start("run", "train.py", start_new_session=True, preexec_fn=default)
    assert job.stdout.readline() == "ready\n"
    time.sleep(1.5)
    kill(job.pid, signal.SIGUSR1)
    time.sleep(0.5)
    kill(job.pid, number)
    out, err = job.communicate(timeout=30)
    assert (out, job.returncode) == (f"got {signal.SIGUSR1:d}\n", -number)
    assert "time.sleep(0.01)" in err and "Recorded in" in err


def test_a_killed_job_loses_under_two_seconds(space):
    space.write(ENDLESS, prelude="")
    job = space.start("run", "train.py", start_new_session=True)
    job.stdout.readline()
    time.sleep(3.5)
    os.killpg(job.pid, signal.SIGKILL)
    job.communicate()
    done = space.stepwatch("report", "--json", "report.json")
    assert space.read()["wall_s"] > 1.5 and "was killed" in done.stdout


def test_steps_ends_the_job_without_its_clean_up(space):
    (space.folder / "best.pt").write_text("a week of training")
    source = """
        import atexit
        model, log = nn.Linear(4, 1), open("log.txt", "w")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        atexit.register(torch.save, model, "best.pt")
        try:
            for x in DataLoader(torch.ones(10**5, 4), num_workers=1):
                log.write(".")
                model(x).sum().backward()
                optimizer.step()
        finally:
            torch.save(model, "best.pt")
    """
    assert space.report(source, "--steps", "25")["steps"] == 25
    assert (space.folder / "best.pt").read_text() == "a week of training"
    assert (space.folder / "log.txt").read_text() == "." * 25


def test_an_existing_recording_is_never_overwritten(space):
    space.write("print('ran')", prelude="")
    space.stepwatch("run", "--out", "kept", "train.py")
    before = {file: file.read_bytes() for file in (space.folder / "kept").iterdir()}
    again = space.stepwatch("run", "--out", "kept", "train.py")
    assert (again.returncode, again.stdout) == (2, "") and "already holds" in again.stderr
    assert before and before == {file: file.read_bytes() for file in (space.folder / "kept").iterdir()}


def test_a_folder_that_cannot_be_made_costs_only_the_recording(space):
    space.write("print('ran')", prelude="")
    done = space.stepwatch("run", "--out", "train.py/below", "train.py")
    assert (done.returncode, done.stdout) == (0, "ran\n") and "The job runs without it" in done.stderr


@pytest.mark.parametrize(
    "harm",
    [
        "import shutil; shutil.rmtree('run')",
        "import glob, os; [(os.remove(f), os.symlink('/dev/full', f)) for f in glob.glob('run/*')]",
    ],
    ids=["folder removed", "disk full"],
)
def test_losing_the_disk_warns_once_and_spares_the_job(space, harm):
    space.write(f"import time\ntime.sleep(1.2)\n{harm}\ntime.sleep(2)\nprint('done')", prelude="")
    done = space.stepwatch("run", "--out", "run", "train.py")
    assert (done.returncode, done.stdout) == (0, "done\n")
    assert done.stderr.count("cannot write the recording") == 1 and "Traceback" not in done.stderr


def test_a_coverage_tool_keeps_its_lines(space):
    space.write("import time\nfor _ in range(30):\n    time.sleep(0.02)\nprint('end')", prelude="")
    done = space.stepwatch("run", "-m", "coverage", "run", "train.py")
    assert done.stderr.count("stepwatch: a debugger or coverage tool") == 1
    assert "100%" in space.execute([sys.executable, "-m", "coverage", "report", "train.py"]).stdout


@pytest.mark.parametrize(
    "words, cause",
    [
        (["run"], "nothing to run"),
        (["run", "missing.py"], "no such file"),
        (["run", "--json", "nowhere/report.json", "-m", "this"], "does not exist"),
        (["report"], "no recording"),
        (["report", "missing"], "missing"),
        (["explain", "slowness"], "input-wait"),
    ],
)
def test_bad_usage_gets_one_line_and_exit_code_2(space, words, cause):
    done = space.stepwatch(*words)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and cause in done.stderr


def test_the_wheel_holds_the_demo_and_the_start_hook_but_no_tests(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    wheel = ZipFile(next(tmp_path.glob("*.whl")))
    assert "stepwatch.pth" in wheel.namelist() and not any("sim" in name for name in wheel.namelist())
    wheel.extractall(tmp_path / "site")
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site"), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([*STEPWATCH, "demo"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "[input-wait]" in done.stdout and "[host-work]" in done.stdout


def test_steps_counts_training_steps_and_ends_the_whole_command(space):
    space.write("""
        from concurrent.futures import ProcessPoolExecutor
        pool, loader = ProcessPoolExecutor(1), DataLoader(torch.ones(50, 4))
        pool.submit(int).result()
        mean = sum(x for x in loader) / 50
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with torch.no_grad():
            row = model.weight[0]
        for x in loader:
            model(x).sum().backward()
            optimizer.step()
    """)
    done = space.stepwatch(
        "run", "--steps", "20", "--json", "report.json", "bash", "-c", f"{sys.executable} train.py; echo next"
    )
    assert (done.returncode, done.stdout, space.read()["steps"]) == (0, "", 20) and space.read()["phases"]["backward_s"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_killing_the_launcher_ends_the_job(space):
    space.write(ENDLESS, prelude="")
    job = space.start("run", "train.py")
    job.stdout.readline()
    job.kill()
    assert job.communicate(timeout=20) == ("", "")  # the pipes close only once the job has gone too


def test_a_report_is_never_written_over_a_trace(space):
    for name in ("0.json", "1.json"):
        (space.folder / name).write_text('{"traceEvents": []}')
    done = space.stepwatch("report", "--json", "0.json", "1.json")
    assert "will not write" in done.stderr and "traceEvents" in (space.folder / "0.json").read_text()


def test_a_kill_at_any_moment_leaves_a_report_or_a_refusal(space):
    space.write(
        "import stepwatch\nprint(flush=True)\nwhile True:\n    sum(range(2000))\n    stepwatch.step()", prelude=""
    )
    draw, steps = random.Random(0), []
    for number, moment in enumerate([0, *(draw.uniform(0, 1.5) for _ in range(3)), 2.2]):
        job = space.start("run", "--out", f"run{number}", "train.py", start_new_session=True)
        job.stdout.readline()
        time.sleep(moment)
        os.killpg(job.pid, signal.SIGKILL)
        job.communicate()
        done = space.stepwatch("report", "--json", "report.json", f"run{number}")
        assert done.returncode == 0 or (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
        steps.append(done.returncode == 0 and space.read()["steps"])
    assert steps[-1] > 100


def test_run_needs_nothing_that_only_linux_has(space):
    space.write(
        """
        import os, signal, sys, psutil, numpy, subprocess, ctypes, random, threading, rich.console
        for name in ("fork", "register_at_fork", "uname", "sched_getaffinity", "sysconf", "sysconf_names", "killpg", "setpgid"):
            delattr(os, name)
        for name in ("SIGKILL", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGSTOP"):
            delattr(signal, name)
        sys.platform = "other"
        import time, stepwatch
        from stepwatch._cli.main import main
        with stepwatch.record(show=False) as run:
            time.sleep(0.1)
        stepwatch.bench, stepwatch.sweep, stepwatch.timer
        sys.exit(main(["run", "job.py"]) + (run.report.wall_s < 0.1))
        """,
        prelude="",
    )
    space.write("print('ran')", "job.py", "")
    done = space.execute([sys.executable, "train.py"])
    assert (done.returncode, done.stdout) == (0, "ran\n") and "Recorded in" in done.stderr, done.stderr
