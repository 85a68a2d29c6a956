import signal
import subprocess
import sys

import psutil
import pytest

from stepwatch._experiments.tune import changes, trial
from stepwatch._experiments.tune.editor import Editor
from stepwatch._launch.command import Command
from stepwatch._model import Place

DESTRUCTIVE = """
import glob, os, pathlib, shutil, sqlite3, tempfile, numpy, io
torch.save(torch.ones(2), "kept/best.pt")
assert torch.load("kept/best.pt").tolist() == [1, 1]
with open("kept/log.txt", "a") as log: log.write(" and more")
assert pathlib.Path("link/log.txt").read_text() == "old log.txt and more"
pathlib.Path("link/other.txt").write_text("new")
os.replace("kept/other.txt", "moved.txt")
assert open("moved.txt").read() == "new" and not os.path.exists("kept/other.txt")
shutil.copytree("kept", "copy")
shutil.rmtree("kept")
os.makedirs("kept/deep")
numpy.save("kept/deep/a.npy", numpy.ones(1))
with tempfile.NamedTemporaryFile(dir=".") as file: file.write(b"x")
sqlite3.connect("study.db").execute("create table t (a)").connection.commit()
sqlite3.dbapi2.connect("second.db").execute("create table t (a)")
sqlite3.connect("file:third.db?mode=rwc", uri=True).execute("create table t (a)")
torch.jit.trace(lambda x: x + 1, torch.ones(1)).save("traced.pt")
torch.jit.script(nn.Linear(1, 1)).save("scripted.pt")
assert all(map(os.path.exists, ["second.db", "third.db", "traced.pt", "scripted.pt"]))
outside = os.path.join(tempfile.mkdtemp(), "back")
os.symlink(os.getcwd(), outside)
open(os.path.join(outside, "moved.txt"), "w").close()
assert glob.glob("kept/**", recursive=True) == ["kept/", "kept/deep", "kept/deep/a.npy"]
assert sorted(os.listdir("copy")) == ["best.pt", "log.txt"]
try:
    io.FileIO("train.py", "w")
    raise SystemExit("the guard was passed")
except PermissionError:
    pass
def in_worker(_):
    open("from-worker", "w").close()
    os.remove("train.py")
list(DataLoader([1], num_workers=1, worker_init_fn=in_worker))
assert os.path.exists("from-worker") and not os.path.exists("train.py")
"""
SLOW = """
import gc
model = nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(6):
    model(torch.randn(8)).sum().backward()
    optimizer.step()
    gc.collect()
    time.sleep(0.02)
torch.save(model.state_dict(), "best.pt")
"""


def tree(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


@pytest.fixture
def measure(space, monkeypatch):
    monkeypatch.chdir(space.folder)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return lambda wanted, timeout_s=120: trial.measure(Command([sys.executable, "train.py"]), wanted, timeout_s, None)


def test_a_script_reads_back_its_changes_and_the_files_stay_untouched(space, measure):
    (space.folder / "kept").mkdir()
    (space.folder / "link").symlink_to("kept")
    for name in ("best.pt", "log.txt", "other.txt"):
        (space.folder / "kept" / name).write_text(f"old {name}")
    space.write(DESTRUCTIVE)
    before = tree(space.folder)
    measure({})
    assert tree(space.folder) == before


@pytest.mark.parametrize(
    "source, cause",
    [("time.sleep(600)", "hung"), ("raise KeyError('x')", "crashed.*KeyError"), ("bytearray(10**15)", "out of memory")],
)
def test_a_failed_run_is_named_and_leaves_no_process(space, measure, source, cause):
    space.write(f"import subprocess, time\nsubprocess.Popen(['sleep', '612.5'])\n{source}", prelude="")
    with pytest.raises(trial.Failed, match=cause):
        measure({}, 2)
    assert not [
        p
        for p in psutil.process_iter(["cmdline", "cwd"])
        if p.info["cwd"] == str(space.folder) and p.info["cmdline"][1:] == ["612.5"]
    ]


def test_every_change_takes_effect_from_outside(space, measure):
    space.write("""
        torch.set_num_threads(7)
        torch.autograd.set_detect_anomaly(True)
        torch.backends.cudnn.benchmark = False
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self): return iter([1])
        loader, stream, model = DataLoader([1], 1, False, None, None, 0), DataLoader(Stream()), nn.Linear(4, 4)
        assert (loader.num_workers, loader.persistent_workers, loader.prefetch_factor, loader.pin_memory) == (2, True, 8, True)
        assert stream.num_workers == 0 and torch.get_num_threads() == 1 and not torch.is_anomaly_enabled()
        assert torch.backends.cudnn.benchmark and torch.get_float32_matmul_precision() == "high"
        assert torch.optim.Adam(model.parameters()).defaults["fused"] and torch.tensor(1e-41).mul(1).item() == 0
        output = model(torch.randn(4))
        assert output.dtype == torch.float32 and output.equal(output.bfloat16().float())
    """)
    values = {"num_workers": 2, "prefetch_factor": 8, "threads": 1, "autocast": "cpu", "tf32": "high"}
    assert measure({name: values.get(name, True) for name in changes.NAMES if name != "compile"}).run.wall_s > 0


def test_tune_confirms_a_fix_and_gives_a_diff_that_applies(space):
    space.write(SLOW)
    (space.folder / "best.pt").write_text("a week of training")
    done = space.stepwatch(
        "tune", "--yes", "--budget", "30", "--json", "tune.json", "--diff", "fix.diff", "train.py", timeout=400
    )
    result = space.read("tune.json")
    assert result["speedup"] > 2 and [change["setting"] for change in result["changes"]] == ["no_cleanup"], done.stderr
    assert "loss curve is unchanged" in done.stdout and (space.folder / "best.pt").read_text() == "a week of training"
    subprocess.run(["git", "apply", "fix.diff"], cwd=space.folder, check=True)
    assert (space.folder / "train.py").read_text() == space.source.replace("    gc.collect()\n", "")


def test_tune_asks_first_and_ctrl_c_gives_the_results_so_far(space):
    space.write(SLOW)
    refused = space.stepwatch("tune", "train.py", input="n\n")
    assert refused.returncode == 2 and "cannot guard" in refused.stderr and "Baseline" not in refused.stderr
    job = space.start("tune", "--yes", "train.py", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    next(line for line in job.stderr if "gc.collect" in line)
    job.send_signal(signal.SIGINT)
    assert "Interrupted" in job.communicate(timeout=30)[0]


def test_edits_keep_the_layout_and_refuse_what_is_not_plain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "a = DataLoader(\r\n    'é',\r\n)\r\nb = DataLoader(x, num_workers=args.n)\r\nif a:\r\n    gc.collect()"
    (tmp_path / "t.py").write_bytes(source.encode())
    editor = Editor("t.py")
    assert editor.set_keyword([Place("t.py", 1)], "DataLoader", "num_workers", 4)
    assert not editor.set_keyword([Place("t.py", 4)], "DataLoader", "num_workers", 4)
    assert editor.remove(Place("t.py", 6), "collect")
    subprocess.run(["git", "apply"], input=editor.diff().encode(), check=True)
    assert (tmp_path / "t.py").read_bytes().decode() == source.replace("'é'", "'é', num_workers=4").replace(
        "gc.collect()", "pass"
    )
