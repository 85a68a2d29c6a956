"""The job cannot tell that a launcher stands between it and the world."""

import os
import resource
import signal
import subprocess
import sys
import time

import psutil
import pytest
from harness import STEPWATCH, wait_until

CATCHABLE = sorted(set(signal.valid_signals()) - {signal.SIGKILL, signal.SIGSTOP})
# SIGCONT and the stop signals discard one another while they wait, so those are sent apart.
TOGETHER = [number for number in CATCHABLE if number != signal.SIGCONT]
# The wake-up descriptor gets a byte for every delivery, even for two that Python would run one handler for.
COUNTING = """\
import os, signal, sys
for number in set(signal.valid_signals()) - {signal.SIGKILL, signal.SIGSTOP}:
    signal.signal(number, lambda *_: None)
log = os.open("signals", os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK)
signal.set_wakeup_fd(log)
print(os.getpid(), flush=True)
sys.stdin.read()
"""


def start(space, source, **options):
    space.write(source, prelude="")
    launcher = space.start("run", "train.py", stdin=subprocess.PIPE, **{"start_new_session": True, **options})
    job = psutil.Process(int(launcher.stdout.readline()))
    return launcher, job


def to_both(pid, number):
    """As `timeout` does."""
    os.kill(pid, number)
    os.killpg(pid, number)


def by_name(pid, number):
    """As `pkill -f train.py` does."""
    for process in [psutil.Process(pid), *psutil.Process(pid).children()]:
        if "train.py" in process.cmdline():
            process.send_signal(number)


def deliveries(space, launcher, send, numbers):
    log = space.folder / "signals"
    known = log.stat().st_size
    for number in numbers:
        send(launcher.pid, number)
    wait_until(lambda: log.stat().st_size >= known + len(numbers))
    time.sleep(0.6)  # for any second copy
    return sorted(log.read_bytes()[known:])


@pytest.mark.parametrize("send", [os.kill, os.killpg, to_both, by_name])
def test_every_signal_reaches_the_job_once(space, send):
    launcher, _ = start(space, COUNTING)
    assert deliveries(space, launcher, send, TOGETHER) == TOGETHER
    assert deliveries(space, launcher, send, [signal.SIGCONT]) == [signal.SIGCONT]
    assert deliveries(space, launcher, os.kill, [signal.SIGTERM]) == [signal.SIGTERM]
    assert "Recorded in" in launcher.communicate()[1] and launcher.returncode == 0


def test_a_job_that_has_left_the_group_still_gets_its_signals(space):
    launcher, _ = start(space, "import os\nos.setpgrp()\n" + COUNTING)
    assert deliveries(space, launcher, to_both, [signal.SIGINT]) == [signal.SIGINT]
    launcher.communicate()


def test_an_ignored_signal_stays_ignored_and_none_is_left_blocked(space):
    source = "import os, signal\nprint(os.getpid(), flush=True)\ninput()\nprint(signal.pthread_sigmask(0, []))"
    launcher, _ = start(space, source, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    os.kill(launcher.pid, signal.SIGHUP)
    time.sleep(0.5)
    assert (launcher.communicate("\n")[0], launcher.returncode) == ("set()\n", 0)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_ctrl_z_stops_both_and_fg_resumes_both(space, send):
    source = "import os\nprint(os.getpid(), flush=True)\ninput()"
    launcher, job = start(space, source, start_new_session=False, preexec_fn=os.setpgrp)
    both = [psutil.Process(launcher.pid), job]
    send(launcher.pid, signal.SIGTSTP)
    wait_until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in both))
    send(launcher.pid, signal.SIGCONT)
    wait_until(lambda: all(each.status() != psutil.STATUS_STOPPED for each in both))
    launcher.communicate("\n", timeout=30)
    assert launcher.returncode == 0


def test_the_exit_code_survives_an_ignored_sigchld(space):
    space.write("import signal\nraise SystemExit(3 + (signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN))", prelude="")
    ignoring = {"preexec_fn": lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN)}
    assert space.stepwatch("run", "train.py", **ignoring).returncode == 4


def test_a_crash_is_passed_on_without_a_core_of_the_launchers(space):
    most = resource.getrlimit(resource.RLIMIT_CORE)[1]
    if not most:
        pytest.skip("core dumps are forbidden here")
    space.write("import os, resource\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\nos.abort()", prelude="")
    launcher = space.start("run", "train.py", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CORE, (most, most)))
    status = os.waitpid(launcher.pid, 0)[1]
    assert os.WTERMSIG(status) == signal.SIGABRT and not os.WCOREDUMP(status)


def test_with_stderr_closed_nothing_of_ours_reaches_stdout_or_the_jobs_files(space):
    source = """
        import shutil, sys, time, stepwatch
        data = open("data", "w")
        time.sleep(0.3)
        shutil.rmtree("run")  # which stepwatch warns of
        time.sleep(1.5)
        stepwatch.sweep(abs, [1])
        print(sys.stderr, data.fileno())
    """
    space.write(source, prelude="")
    closed = ["sh", "-c", '"$@" 2>&-', "sh"]
    done = space.execute([*closed, *STEPWATCH, "run", "--out", "run", "train.py"])
    assert (done.returncode, done.stdout, (space.folder / "data").read_text()) == (0, "None 2\n", "")
    assert space.execute([*closed, *STEPWATCH, "run", "--no-such-option"]).stdout == ""
    space.write("import stepwatch, time\nwith stepwatch.record():\n    time.sleep(0.1)", prelude="")
    assert space.execute([*closed, sys.executable, "train.py"]).stdout == ""


def test_a_lost_stderr_changes_neither_the_exit_code_nor_the_files(space):
    space.write("import time\ntime.sleep(0.1)\nraise SystemExit(3)", prelude="")
    done = space.execute(["sh", "-c", '"$@" 2>/dev/full', "sh", *STEPWATCH, "run", "--json", "report.json", "train.py"])
    assert done.returncode == 3 and space.read()["wall_s"] > 0.1


def test_a_path_is_printed_as_text(space):
    space.write("import time\ntime.sleep(0.1)", prelude="")
    said = space.stepwatch("run", "--out", "a\x1b[2J\nb", "train.py").stderr
    assert "Recorded in a\\x1b[2J\\nb." in said and "\x1b" not in said
