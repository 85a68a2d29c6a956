"""A sweep's trials end as Python programs do, cost one another nothing, and are resumed by the right function only."""

import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap

import pytest
from harness import ROOT, has_gone, wait_until

import stepwatch

FORMATS = ROOT / "tests" / "formats"


def printed(space, source, **options):
    space.write("import json, os, stepwatch, time\n" + textwrap.dedent(source), prelude="")
    space.output = done = space.execute([sys.executable, "train.py"], **options)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    return json.loads(done.stdout)


def results(trials):
    return [trial.value if trial.error is None else trial.error for trial in trials]


def test_a_trial_ends_as_a_program_does(space):
    source = """
        import atexit, ctypes, gzip, logging.handlers, threading
        def trial(n):
            global plain, packed
            plain = open(f"plain{n}", "w")
            plain.write("written")
            packed = gzip.open(f"packed{n}", "wt")
            packed.write("written")
            libc = ctypes.CDLL(None)
            libc.fopen.restype = ctypes.c_void_p
            libc.fputs(b"written", ctypes.c_void_p(libc.fopen(f"native{n}".encode(), b"w")))
            logging.root.addHandler(logging.handlers.MemoryHandler(9, target=logging.FileHandler(f"log{n}")))
            logging.warning("written")
            atexit.register(lambda: open(f"atexit{n}", "w").write("written"))
            threading.Timer(0.3, lambda: open(f"thread{n}", "w").write("written")).start()
        print(json.dumps([t.error for t in stepwatch.sweep(trial, [0, 1])]))
    """
    assert printed(space, source) == [None, None]
    for n in "01":
        for name in ("plain", "native", "log", "atexit", "thread"):
            assert (space.folder / f"{name}{n}").read_text().strip() == "written", name
        assert gzip.decompress((space.folder / f"packed{n}").read_bytes()) == b"written"


def test_the_set_up_is_run_and_cleaned_up_once_and_its_files_serve_every_trial(space):
    (space.folder / "data").write_text("header\n" + "row\n" * 50_000)
    source = """
        import atexit, logging.handlers, tempfile
        def setup():
            data, logs = open("data"), [open(mode, mode) for mode in ("w", "a", "w+")]
            data.readline()
            for log in logs: log.write("header ")
            logging.root.addHandler(logging.handlers.MemoryHandler(9, target=logging.FileHandler("logged")))
            logging.warning("once")
            atexit.register(lambda: open("ends", "a").write("."))
            return data, logs, tempfile.TemporaryDirectory(dir="."), tempfile.NamedTemporaryFile(dir=".")
        def trial(config, shared):
            data, logs, folder, file = shared
            for log in logs: log.write("row ")
            return [sum(1 for _ in data), os.path.exists(folder.name), os.path.exists(file.name)]
        print(json.dumps([t.value for t in stepwatch.sweep(trial, [0, 1, 2], setup=setup)]))
    """
    assert printed(space, source) == [[50_000, True, True]] * 3
    assert [(space.folder / mode).read_text() for mode in ("w", "a", "w+")] == ["header row row row "] * 3
    assert (space.folder / "logged").read_text() == "once\n"
    assert (space.folder / "ends").read_text() == "." and not list(space.folder.glob("tmp*"))


@pytest.mark.parametrize(
    "made, use, read",
    [
        ("gzip.open('out', 'at')", "made.write('x' * 99)", "len(gzip.open('out').read()) // 99"),
        ("h5py.File('out', 'a')", "made[str(n)] = n", "len(h5py.File('out'))"),
        ("zipfile.ZipFile('out', 'a')", "made.writestr(str(n), '')", "len(zipfile.ZipFile('out').namelist())"),
        ("started_pool()", "made.submit(lambda: open('out', 'a').write('x'))", "len(open('out').read())"),
    ],
    ids=["gzip", "hdf5", "zip", "thread"],
)
def test_a_set_up_that_a_fork_would_break_is_run_for_each_trial(space, made, use, read):
    source = f"""
        import concurrent.futures, gzip, h5py, zipfile
        def started_pool():
            pool = concurrent.futures.ThreadPoolExecutor(1)
            pool.submit(int).result()
            return pool
        def trial(n, made):
            {use}
        stepwatch.sweep(trial, [0, 1, 2], setup=lambda: {made})
        print({read})
    """
    assert printed(space, source) == 3 and "run again for each trial" in space.output.stderr


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_sweep(space, send, number):
    source = """
        import os, subprocess, time, stepwatch
        def trial(config):
            global log
            log = open("log", "w")
            log.write("written")
            helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
            print(os.getppid(), os.getpid(), helper.pid, flush=True)
            time.sleep(600)
        stepwatch.sweep(trial, [0])
    """
    space.write(source, prelude="")
    sweep = subprocess.Popen(
        [sys.executable, "train.py"],
        cwd=space.folder,
        env=space.environment(TMPDIR=str(space.folder)),
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    pids = [int(pid) for pid in sweep.stdout.readline().split()]
    send(sweep.pid, number)
    sweep.wait(30)
    wait_until(lambda: len(pids) == 3 and all(map(has_gone, pids)))
    if number == signal.SIGINT:
        assert (space.folder / "log").read_text() == "written"


def test_an_endless_helper_neither_holds_the_sweep_up_nor_costs_a_result(space):
    source = """
        import multiprocessing, threading
        def endless(kind):
            kind(target=time.sleep, args=(600,)).start()
        kinds = [threading.Thread, multiprocessing.Process]
        found = [stepwatch.sweep(lambda n, _: n, [5], setup=lambda: endless(kind))[0].value for kind in kinds]
        found.append(stepwatch.sweep(lambda n: endless(threading.Thread) or n, [5], timeout_s=2)[0].value)
        print(json.dumps(found))
    """
    assert printed(space, source) == [5, 5, 5] and "ran past timeout_s" in space.output.stderr


def test_a_bad_result_or_config_costs_only_its_trial(space):
    source = """
        import threading
        class Diverged(Exception):
            def __init__(self, step, loss): super().__init__(f"{step}: {loss}")
        class Shy:
            def __repr__(self): raise KeyError
        def trial(config):
            if config == "raises": raise ValueError("\\x1b[2J")
            return {"good": 1, "unreadable": Diverged(1, 2), "unsendable": threading.Lock(), "shy": Shy()}[config]
        configs = ["good", "shy", "unreadable", "unsendable", "raises", threading.Lock()]
        print(json.dumps([t.error and t.error[:25] for t in stepwatch.sweep(trial, configs)]))
    """
    assert printed(space, source) == [
        None,
        None,
        "its result cannot be read",
        "its result cannot be sent",
        'ValueError: \x1b[2J\n  File "',
        "its config cannot be sent",
    ]
    assert "\x1b" not in space.output.stderr


@pytest.mark.parametrize("damage", [b"", b"\x80\x05garbage", b"I1\n."])
def test_a_damaged_resume_file_costs_only_its_trial(tmp_path, capsys, damage):
    stepwatch.sweep(abs, [-1, -2], resume=tmp_path, show=False)
    min(tmp_path.iterdir()).write_bytes(damage)
    assert results(stepwatch.sweep(abs, [-1, -2], resume=tmp_path)) == [1, 2]
    said = capsys.readouterr().err
    assert "run again" in said and "[2/2]" in said and "[1/2]" not in said


RESUMED = """
import dataclasses, functools, numpy, helper
SCALE, NAMES, DATA = 2, {"a", "b", "c", "d"}, numpy.arange(5000)
@dataclasses.dataclass
class Model:
    width: int = 3
    def size(self): return self.width + 0
class Config:
    def __init__(self): self.rate = 1
def make(offset):
    def trial(config, shared, bonus=0, extra=0):
        open("ran", "a").write(".")
        return [offset, SCALE, len(NAMES), int(DATA.sum()), Model().size(), helper.value(), shared, bonus, extra, config.rate]
    return trial
[trial] = stepwatch.sweep(functools.partial(make(10), extra=1), [Config()], setup=lambda: 7, resume="kept")
print(json.dumps(trial.value))
"""
EDITS = [
    ("[offset,", "[-offset,"),
    ("make(10)", "make(11)"),
    ("= 2, {", "= 3, {"),
    ("arange(5000)", "arange(5000) * (numpy.arange(5000) != 2500)"),
    ("width + 0", "width + 1"),
    ("lambda: 7", "lambda: 8"),
    ("bonus=0", "bonus=1"),
    ("extra=1", "extra=2"),
    ("rate = 1", "rate = 2"),
]


def test_resume_knows_a_function_by_what_it_does(space):
    space.write("def value(): return 1", "helper.py", "")
    first = printed(space, RESUMED, env={"PYTHONHASHSEED": "1"})
    assert printed(space, "\n# every line moves\n" + RESUMED, env={"PYTHONHASHSEED": "2"}) == first
    assert (space.folder / "ran").read_text() == "."
    for old, new in EDITS:
        assert printed(space, RESUMED.replace(old, new)) != first, new
    space.write("def value(): return 100", "helper.py", "")
    assert printed(space, RESUMED) != first and "another function" in space.output.stderr


def test_resume_follows_the_users_modules_however_they_are_reached(space):
    source = """
        import functools, sys, threading, pkg.models
        start = time.time()
        def inside(n):
            from lazy.entry import score
            return score()
        def dotted(n): return pkg.models.score()
        def by_name(module, n): return getattr(module, "sc" + "ore"[:n])()
        def argument(n): return int(sys.argv[1])
        def unchanged(n):
            threading.Thread(target=int).start()
            return os.getpid()
        functions = [inside, dotted, functools.partial(by_name, pkg.models), argument, unchanged]
        print(json.dumps([stepwatch.sweep(function, [3], resume="kept")[0].value for function in functions]))
    """
    space.write("import json, os, stepwatch, time\n" + textwrap.dedent(source), prelude="")
    space.write("from .models import score", "lazy/entry.py", "")
    found = []
    for score in (1, 20):
        for package in ("pkg", "lazy"):
            space.write(f"def score(): return {score}", f"{package}/models.py", "")
        found.append(json.loads(space.execute([sys.executable, "train.py", score]).stdout))
    assert found[1] == [20, 20, 20, 20, found[0][-1]]


def test_resume_knows_a_model_and_its_tensors_in_a_new_process(space):
    source = """
        import torch
        torch.manual_seed(int(os.environ["SEED"]))
        model, data = torch.nn.Linear(4, 1).bfloat16(), torch.utils.data.TensorDataset(torch.ones(9, 4))
        @torch.no_grad()
        def trial(n):
            return [model.weight.sum().item(), len(data), os.getpid()]
        print(json.dumps(stepwatch.sweep(trial, [0], resume="kept")[0].value))
    """
    first, again, other = (printed(space, source, env={"SEED": seed}) for seed in "001")
    assert first == again and first[0] != other[0]


def test_the_first_releases_folder_is_read_by_one_function_only(space):
    shutil.copytree(FORMATS / "v1-sweep", space.folder / "kept")
    source = """
        def trial(config): return "ran"
        configs = [{"depth": 2, "lr": 0.1}, {"depth": 2, "lr": 0.2}]
        print(json.dumps([t.values for t in stepwatch.sweep(trial, configs, repeats=2, resume="kept")]))
    """
    for _ in range(2):
        assert printed(space, source) == [["kept 0.1"] * 2, ["kept 0.2"] * 2]
    assert printed(space, source.replace("ran", "another")) == [["another"] * 2] * 2


@pytest.mark.parametrize("trusted, value", [(False, "ran"), (True, "kept 1")])
def test_the_first_releases_results_of_a_lambda_are_used_only_on_request(space, trusted, value):
    shutil.copytree(FORMATS / "v1-sweep", space.folder / "kept")
    if trusted:
        (space.folder / "kept" / "trust-names").touch()
    assert printed(space, 'print(json.dumps(stepwatch.sweep(lambda n: "ran", [1], resume="kept")[0].value))') == value


def test_a_dataset_of_the_scripts_works_in_spawned_workers(space):
    source = """
        import collections, io, multiprocessing, torch
        Sample = collections.namedtuple("Sample", "x")
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index): return Sample(torch.tensor(index + OFFSET))
        OFFSET = 0
        def prepare(worker):
            global OFFSET
            OFFSET = 10
        def trial(method):
            loader = torch.utils.data.DataLoader(Data(), 4, num_workers=1, worker_init_fn=prepare, multiprocessing_context=method)
            torch.save(Data(), io.BytesIO())
            return [multiprocessing.get_start_method(), *([isinstance(batch, Sample), batch.x.tolist()] for batch in loader)]
        multiprocessing.set_start_method("spawn")
        print(json.dumps([t.error or t.value for t in stepwatch.sweep(trial, [None, "forkserver"])]))
    """
    assert printed(space, source) == [["spawn", [True, [10, 11, 12, 13]]]] * 2
