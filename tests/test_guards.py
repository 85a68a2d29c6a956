"""`tune` leaves the user's files as they were, under each of its guards."""

import contextlib
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import refuse
from harness import ROOT, STEPWATCH, has_gone, tree, wait_until

from stepwatch._experiments.tune.guards import landlock

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not refuse.UNSHARE, reason="needs Linux's seccomp")

# What the system refuses → the guard that tune is left with.
GUARDS = {"nothing": "copy-on-write", "privilege": "copy-on-write", "namespaces": "landlock", "both": "python-only"}
SAID = {"copy-on-write": "Guard: a copy-on-write", "landlock": "Guard: Landlock", "python-only": "YOUR REAL FILES"}
every_guard = pytest.mark.parametrize("refused", GUARDS)
views = pytest.mark.parametrize("refused", ["nothing", "privilege"])
diversions = pytest.mark.parametrize("refused", ["namespaces", "both"])

THROUGH_PYTHON = """
import glob, os, pathlib, shutil, sqlite3, subprocess, tempfile, numpy
torch.save(torch.ones(2), "kept/best.pt")
assert torch.load("kept/best.pt").tolist() == [1, 1]
with open("kept/log.txt", "a") as log: log.write(" and more")
assert pathlib.Path("link/log.txt").read_text() == open("latest").read() == "old log.txt and more"
pathlib.Path("link/other.txt").write_text("new")
os.replace("kept/other.txt", "moved.txt")
assert open("moved.txt").read() == "new" and not os.path.exists("kept/other.txt")
mapped = numpy.memmap("kept/data.bin", mode="r+")
mapped[:3] = list(b"new")
mapped.flush()
assert open("kept/data.bin").read() == "new data.bin"
os.rename("kept", "renamed")
shutil.copytree("renamed", "kept")
shutil.copytree("kept", "copy")
shutil.rmtree("kept")
os.makedirs("kept/deep")
subprocess.run(["true"], cwd="kept/deep", check=True)
numpy.save("kept/deep/a.npy", numpy.ones(1))
with tempfile.NamedTemporaryFile(dir=".") as file: file.write(b"x")
with sqlite3.connect("results.db") as results: results.execute("delete from runs")
assert sqlite3.connect("results.db").execute("select * from runs").fetchall() == []
sqlite3.dbapi2.connect("second.db").execute("create table t (a)")
sqlite3.connect("file:third.db?mode=rwc", uri=True).execute("create table t (a)")
sqlite3.connect("file:third.db?mode=ro", uri=True).execute("select * from t")
torch.jit.trace(lambda x: x + 1, torch.ones(1)).save("traced.pt")
torch.jit.script(nn.Linear(1, 1)).save("scripted.pt")
assert all(map(os.path.exists, ["second.db", "third.db", "traced.pt", "scripted.pt"]))
torch.export.save(torch.export.export(nn.Linear(1, 1), (torch.ones(1),)), "exported.pt2")
assert torch.export.load("exported.pt2").module()(torch.ones(1)).shape == (1,)
with torch.profiler.profile() as profiler: torch.ones(1)
profiler.export_chrome_trace("trace.json")
assert "traceEvents" in open("trace.json").read()
outside = os.path.join(tempfile.mkdtemp(), "back")
os.symlink(os.getcwd(), outside)
open(os.path.join(outside, "moved.txt"), "w").close()
assert glob.glob("kept/**", recursive=True) == ["kept/", "kept/deep", "kept/deep/a.npy"]
assert sorted(os.listdir("copy")) == ["best.pt", "data.bin", "log.txt", "model.h5", "picture.png", "table.parquet"]
def in_worker(_):
    open("from-worker", "w").close()
    os.remove("train.py")
assert [batch.sum() for batch in DataLoader(torch.ones(1, 1000), num_workers=1, worker_init_fn=in_worker)] == [1000]
assert os.path.exists("from-worker") and not os.path.exists("train.py")
"""
# Each changes a file that is there, and reads it back.
NATIVE = {
    "h5py": "import h5py\nwith h5py.File('kept/model.h5', 'w') as file: file['a'] = 1\nassert 'a' in h5py.File('kept/model.h5')",
    "opencv": "import cv2, numpy\nassert cv2.imwrite('kept/picture.png', numpy.ones((2, 2), 'uint8'))\nassert cv2.imread('kept/picture.png').shape == (2, 2, 3)",
    "pyarrow": "import pyarrow, pyarrow.parquet as parquet\nparquet.write_table(pyarrow.table({'a': [1]}), 'kept/table.parquet')\nassert parquet.read_table('kept/table.parquet').num_rows == 1",
    "shell": "import os, subprocess\nsubprocess.run('echo new > latest && rm kept/best.pt', shell=True, check=True)\nassert open('kept/log.txt').read() == 'new\\n' and not os.path.exists('kept/best.pt')",
    "attach": "import sqlite3\ndb = sqlite3.connect(':memory:')\ndb.executescript(\"attach 'results.db' as old; delete from old.runs; vacuum into 'backup.db'\")\nassert db.execute('select * from old.runs').fetchall() == []",
}
TRAINER = """
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
config = BertConfig(vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=1, intermediate_size=16)
data = [{"input_ids": torch.arange(8), "labels": n % 2} for n in range(64)]
arguments = TrainingArguments("kept", num_train_epochs=1, save_steps=2, save_total_limit=1, report_to=[])
tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a")), pad_token="a")
trainer = Trainer(BertForSequenceClassification(config), arguments, train_dataset=data, processing_class=tokenizer)
trainer.train()
trainer.model.save_pretrained("kept/final")
assert BertForSequenceClassification.from_pretrained("kept/final").config.vocab_size == 50
assert PreTrainedTokenizerFast.from_pretrained("kept/checkpoint-8").get_vocab() == {"a": 0}
tokenizer.backend_tokenizer.model.save("kept/final")
import glob
assert glob.glob("kept/checkpoint-*") == ["kept/checkpoint-8"]
"""


@pytest.fixture
def project(space):
    kept = space.folder / "kept"
    kept.mkdir()
    for name in ("best.pt", "log.txt", "other.txt", "data.bin", "model.h5", "picture.png", "table.parquet"):
        (kept / name).write_text(f"old {name}")
    (space.folder / "link").symlink_to("kept")
    (space.folder / "latest").symlink_to("kept/log.txt")
    with contextlib.closing(sqlite3.connect(space.folder / "results.db")) as results:
        results.executescript("create table runs(a); insert into runs values (1), (2)")
    return space


def skip_unless_available(refused):
    if GUARDS[refused] == "landlock" and not landlock.version():
        pytest.skip("this kernel has no Landlock")
    if GUARDS[refused] == "copy-on-write":
        allowed = shutil.which("unshare") and not subprocess.run(["unshare", "-Urm", "true"]).returncode
        if not allowed:
            pytest.skip("this system refuses user namespaces")


def tune(space, refused, *flags, before=(), **options):
    skip_unless_available(refused)
    words = [*before, sys.executable, ROOT / "tests" / "refuse.py", refused, *STEPWATCH, "tune", "--yes", *flags]
    done = space.execute([*words, "train.py"], **options)
    assert SAID[GUARDS[refused]] in done.stderr, done.stderr
    return done


def tune_leaving_all_as_it_was(space, refused, *flags, **options):
    before = tree(space.folder)
    done = tune(space, refused, *flags, **options)
    assert tree(space.folder) == before
    return done


def assert_ran_under_first_guard(done):
    assert done.returncode == 0 and done.stderr.count("Guard: ") == 1, done.stderr


@every_guard
def test_what_python_and_torch_write_is_read_back_and_changes_nothing(project, refused):
    project.write(THROUGH_PYTHON)
    assert_ran_under_first_guard(tune_leaving_all_as_it_was(project, refused, "--steps", "9"))


@pytest.mark.parametrize("refused", ["privilege", "namespaces", "both"])
def test_a_trainer_that_saves_and_rotates_checkpoints_changes_nothing(project, refused):
    (project.folder / "kept" / "checkpoint-1").mkdir()
    (project.folder / "kept" / "checkpoint-1" / "model.safetensors").write_text("a week of training")
    project.write(TRAINER)
    done = tune_leaving_all_as_it_was(project, refused, "--steps", "99", "--budget", "1", env={"HF_HUB_OFFLINE": "1"})
    assert_ran_under_first_guard(done)
    assert "Baseline: 8 steps" in done.stderr


@views
def test_the_view_covers_native_writers_and_new_folders(project, refused):
    made = """
import ctypes, sys
os.makedirs("new")
assert ctypes.CDLL(None).creat(b"new/made.py", 0o644) >= 0
sys.path.insert(0, "new")
import made
"""
    project.write("\n".join(NATIVE.values()) + made, prelude="")
    assert_ran_under_first_guard(tune_leaving_all_as_it_was(project, refused))


@pytest.mark.parametrize("writer", NATIVE)
def test_landlock_refuses_a_native_writer_and_takes_the_blame(project, writer):
    project.write(NATIVE[writer], prelude="")
    done = tune_leaving_all_as_it_was(project, "namespaces")
    # OpenCV only returns False, so nothing shows why.
    blame = "guard may be the cause" if writer == "opencv" else "guard was the cause"
    assert done.returncode == 2 and blame in done.stderr.splitlines()[-1]


@diversions
@pytest.mark.parametrize("use", ["import h5py; h5py.File('new/a.h5', 'w')", "sys.path.insert(0, 'new'); import made"])
def test_the_diversion_takes_the_blame_for_a_folder_that_only_python_sees(project, refused, use):
    project.write(f"import os, sys\nos.mkdir('new')\nopen('new/made.py', 'w').close()\n{use}", prelude="")
    assert "guard was the cause" in tune_leaving_all_as_it_was(project, refused).stderr.splitlines()[-1]


@every_guard
def test_the_scripts_own_crash_is_not_blamed_on_the_guard(project, refused):
    project.write("open('no-such-data.csv')", prelude="")
    last = tune_leaving_all_as_it_was(project, refused).stderr.splitlines()[-1]
    assert "with nothing changed, crashed" in last and "no-such-data.csv" in last and "was the cause" not in last


@pytest.mark.parametrize("writer", sorted(set(NATIVE) - {"attach"}))
def test_without_a_guard_a_native_writer_runs_once_and_loses_no_backup(project, writer):
    backup = "import shutil\nshutil.copytree('kept', 'backup')\nopen('results.db', 'w').write('of this run')\n"
    project.write(backup + NATIVE[writer], prelude="")
    old = {file.name: file.read_bytes() for file in (project.folder / "kept").iterdir()}
    results = (project.folder / "results.db").read_bytes()
    done = tune(project, "both", env={"TMPDIR": tempfile.mkdtemp(dir=project.folder.parent)})
    assert done.returncode == 2 and "stopped, because" in done.stderr and "Baseline:" not in done.stderr
    assert {file.name: file.read_bytes() for file in (project.folder / "backup.from-tune").iterdir()} == old
    assert (project.folder / "results.db").read_bytes() == results and not (project.folder / "backup").exists()
    assert (project.folder / "results.db.from-tune").read_text() == "of this run"


@pytest.mark.parametrize("refused, parent", [("both", None), ("namespaces", "/dev/shm")])
def test_a_backup_outside_the_project_survives_a_native_overwrite(space, refused, parent):
    with tempfile.TemporaryDirectory(dir=parent) as elsewhere:
        model = Path(elsewhere, "model.h5")
        model.write_text("a week of training")
        space.write(
            f"import ctypes, os\nos.rename('{model}', '{model}.bak')\nctypes.CDLL(None).creat(b'{model}', 0o644)",
            prelude="",
        )
        tune(space, refused, env={"TMPDIR": tempfile.mkdtemp(dir=space.folder.parent)})
        assert Path(f"{model}.bak.from-tune").read_text() == "a week of training"


@pytest.mark.parametrize("through_link", [True, False])
def test_without_a_guard_no_second_run_rotates_a_backup_away(space, tmp_path_factory, through_link):
    store = tmp_path_factory.mktemp("store")
    (store / "best.pt").write_text("a week of training")
    if through_link:
        (space.folder / "saved").symlink_to(store)
        (space.folder / "rotate.sh").write_text("mv saved/best.pt saved/prev.pt; echo short > saved/best.pt")
    command = "sh rotate.sh" if through_link else f"mv {store}/best.pt {store}/prev.pt; echo short > {store}/best.pt"
    space.write(f"import os\nos.system({command!r})", prelude="")
    assert "stopped, because" in tune(space, "both", env={"TMPDIR": str(tmp_path_factory.mktemp("t"))}).stderr
    assert (store / "prev.pt").read_text() == "a week of training"


@pytest.mark.parametrize(
    "write",
    [
        NATIVE["attach"],
        "import io\nio.FileIO('kept/best.pt', 'w')",
        "import os\nos.remove('latest')\nos.system('echo > latest')",
    ],
    ids=["sql", "raw", "link"],
)
def test_without_a_guard_python_still_refuses_what_it_cannot_divert(project, write):
    project.write(write, prelude="")
    assert "guard was the cause" in tune_leaving_all_as_it_was(project, "both").stderr


@diversions
def test_workers_that_open_one_database_at_once_all_see_it_whole(project, refused):
    with contextlib.closing(sqlite3.connect(project.folder / "data.db")) as data:
        data.execute("create table t(a)")
        data.executemany("insert into t values (zeroblob(?))", [(500_000,)] * 100)
        data.commit()
    source = """
        import multiprocessing, sqlite3, time
        def read(worker):
            time.sleep(0.003 * worker)
            return sqlite3.connect("data.db").execute("select count(*), max(length(a)) from t").fetchone()
        with multiprocessing.get_context("fork").Pool(4) as pool:
            assert pool.map(read, range(4), 1) == [(100, 500_000)] * 4
    """
    project.write(source, prelude="")
    assert_ran_under_first_guard(tune_leaving_all_as_it_was(project, refused))


@views
def test_data_on_other_mounts_is_readable_and_safe(project, refused):
    """The mounts are below the project, whose own files a user namespace then cannot overlay."""
    skip_unless_available(refused)
    for name in ("data, 1:a", "frozen"):
        (project.folder / name).mkdir()
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as cache:
        source = f"""
            import os
            assert open("frozen/best.pt").read() == "old best.pt" and not os.access("frozen", os.W_OK)
            for name in ("data, 1:a/best.pt", "results.db", "kept/log.txt", "new", "{cache.name}"):
                open(name, "w").write("new")
                assert open(name).read() == "new"
            os.remove("data, 1:a/other.txt")
            os.rename("new", "data, 1:a/new")
        """
        project.write(source, prelude="")
        mounts = 'mount --bind kept "data, 1:a" && mount --bind -o ro kept frozen && exec "$@"'
        done = tune_leaving_all_as_it_was(project, refused, before=["unshare", "-Urm", "sh", "-c", mounts, "sh"])
        assert_ran_under_first_guard(done)
        assert cache.read() == b""


@pytest.mark.parametrize("refused", ["privilege", "namespaces"])
def test_the_gpu_and_loader_workers_work_under_a_guard(space, refused):
    space.write("""
        model = nn.Linear(4, 1).cuda()
        for x in DataLoader(torch.ones(99, 4), num_workers=1, pin_memory=True):
            model(x.cuda()).sum().backward()
    """)
    done = tune(space, refused, "--steps", "5", "--budget", "1", device="gpu")
    assert_ran_under_first_guard(done)
    assert "Baseline: 5 steps" in done.stderr


def test_a_write_that_the_view_cannot_copy_goes_on_under_landlock(project):
    if os.geteuid() or not landlock.version():
        pytest.skip("needs Landlock, and root to give a file to another group")
    os.chown(project.folder / "kept" / "best.pt", 0, 12345)
    project.write("open('kept/best.pt', 'w').write('new')", prelude="")
    done = tune_leaving_all_as_it_was(project, "privilege")
    assert done.returncode == 0 and SAID["landlock"] in done.stderr, done.stderr


def test_killing_tune_leaves_no_process_and_no_scratch_space(space, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("t")
    space.write("import subprocess\nsubprocess.run(['setsid', 'sleep', '613.5'])", prelude="")
    job = subprocess.Popen(
        [*STEPWATCH, "tune", "--yes", "train.py"], cwd=space.folder, env=space.environment(TMPDIR=str(temporary))
    )
    sleeper = wait_until(lambda: space.processes("613.5"))[0]
    job.send_signal(signal.SIGKILL)
    job.wait()
    wait_until(lambda: has_gone(sleeper.pid) and not list(temporary.glob("sw*")))


def test_what_windows_does_natively_is_diverted_too(project):
    """With stand-ins for the two shortcuts that Python takes there from 3.12."""
    source = """
        import ctypes, os, subprocess, sys, tempfile, types
        libc, run = ctypes.CDLL(None), os.system
        winapi = sys.modules["_winapi"] = types.ModuleType("_winapi")
        winapi.CopyFile2 = lambda source, target, flags: run(f"cp {source} {target}")
        os.path.isdir = os.path.exists = lambda path: libc.access(os.fsencode(path), 0) == 0
        from stepwatch._experiments.tune.guards.diversion import Diverter
        Diverter(sys.argv[1], "").install()
        for _ in range(2):
            os.makedirs("new", exist_ok=True)
        open("new/last.pt", "w").write("last")
        winapi.CopyFile2("new/last.pt", "kept/best.pt", 0)
        assert os.path.exists("new/last.pt") and open("kept/best.pt").read() == "last"
    """
    project.write(source, prelude="")
    before = tree(project.folder)
    done = project.execute([sys.executable, "train.py", tempfile.mkdtemp(dir=project.folder.parent)])
    assert done.returncode == 0 and tree(project.folder) == before, done.stderr
