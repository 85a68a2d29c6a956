"""`--steps` ends the whole job, and no part of it goes on with the results of a short run."""

import gzip
import socket
import subprocess
import sys
import zipfile

import h5py
import pytest
from harness import STEPWATCH

from stepwatch._launch.folders import Part, new_run

TRAIN = """
import os, subprocess, sys
def train(*_):
    import torch
    model = torch.nn.Linear(8, 1)
    try:
        while True:
            model(torch.ones(8)).sum().backward()
    finally:
        open("best.pt", "w").write("from a child")
if sys.argv[1:] == ["child"]:
    train()
elif __name__ == "__main__":
    log = open("log.txt", "w")
    log.write("begun")
    try:
        START
    finally:
        open("best.pt", "w").write("from the parent")
"""
STARTS = {
    "mp.spawn": "import torch.multiprocessing as mp; mp.spawn(train, nprocs=2)",
    "pool": "import multiprocessing; multiprocessing.get_context('fork').Pool(2).map(train, [0, 1])",
    "forkserver": "import multiprocessing as mp; p = mp.get_context('forkserver').Process(target=train); p.start(); p.join()",
    "joblib": "import joblib; joblib.Parallel(2)(joblib.delayed(train)() for _ in range(4))",
    "subprocess": "subprocess.run([sys.executable, __file__, 'child'], start_new_session=True)",
    "orphan": "os.system(f'setsid {sys.executable} {__file__} child &'); import time; time.sleep(200)",
    "sweep": "import stepwatch; stepwatch.sweep(train, [0, 1])",
}
LIGHTNING = """
import lightning as L
class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 1)
    def training_step(self, batch, index):
        return self.net(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, logger=False, enable_checkpointing=False)
try:
    trainer.fit(Model(), DataLoader(torch.ones(10**5, 4)))
finally:
    open("best.pt", "w").write("overwritten")
"""


@pytest.fixture
def best(space):
    (space.folder / "best.pt").write_text("a week of training")
    yield
    assert (space.folder / "best.pt").read_text() == "a week of training"
    assert not space.processes("train.py")


def cut(space, steps=10):
    done = space.stepwatch("run", "--steps", steps, "--json", "report.json", "train.py")
    assert done.returncode == 0 and "--steps ended the job after" in done.stderr, done.stderr
    return space.read()


@pytest.mark.parametrize("start", STARTS)
def test_no_parent_goes_on_and_its_log_is_flushed(space, best, start):
    space.write(TRAIN.replace("START", STARTS[start]), prelude="")
    assert cut(space)["steps"] == 10
    assert (space.folder / "log.txt").read_text() == "begun"


def test_lightnings_own_launcher(space, best):
    space.write(LIGHTNING)
    assert [rank["steps"] for rank in cut(space)["ranks"]] == [10, 10]


def test_a_checkpoint_that_is_being_written_is_finished(space):
    space.write("""
        import threading
        def save():
            with open("last.pt", "wb", 0) as file:
                for _ in range(100):
                    file.write(b"." * 100_000)
                    time.sleep(0.02)
        model = nn.Linear(8, 1)
        model(torch.ones(8)).sum().backward()
        threading.Thread(target=save).start()
        while True:
            model(torch.ones(8)).sum().backward()
    """)
    cut(space)
    assert (space.folder / "last.pt").stat().st_size == 100 * 100_000


def test_a_busy_log_does_not_put_the_end_off_and_archives_keep_their_entries(space, best):
    with zipfile.ZipFile(space.folder / "all.zip", "w") as archive:
        archive.writestr("old", "old")
    (space.folder / "log.gz").write_bytes(gzip.compress(b"old "))
    space.write("""
        import gzip, h5py, threading, zipfile
        def log_and_give_up():
            with open("busy", "wb", 0) as log:
                for _ in range(200):
                    log.write(b".")
                    time.sleep(0.05)
            open("best.pt", "w").write("overwritten")
        archive, packed, table = zipfile.ZipFile("all.zip", "a"), gzip.open("log.gz", "at"), h5py.File("all.h5", "w")
        archive.writestr("new", "new")
        packed.write("new")
        table["new"] = 1
        model = nn.Linear(8, 1)
        model(torch.ones(8)).sum().backward()
        threading.Thread(target=log_and_give_up).start()
        while True:
            model(torch.ones(8)).sum().backward()
    """)
    cut(space)
    assert zipfile.ZipFile(space.folder / "all.zip").namelist() == ["old", "new"]
    assert gzip.decompress((space.folder / "log.gz").read_bytes()) == b"old new"
    assert list(h5py.File(space.folder / "all.h5")) == ["new"]


def test_a_requeued_job_of_another_size_shares_one_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    names = [{new_run(None, Part(str(task), str(tasks))).name for task in range(tasks)} for tasks in (2, 4, 2)]
    assert names == [{"slurm-7.0"}, {"slurm-7.0-1"}, {"slurm-7.0-2"}]


def test_two_nodes_without_a_shared_disk_end_together(space, best):
    space.write("""
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        try:
            for step in range(1, 10**6):
                model(torch.ones(4)).sum().backward()
                time.sleep(2 * (step == 10) * torch.distributed.get_rank())
                optimizer.step()
        finally:
            open("best.pt", "w").write("overwritten")
    """)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    nodes = [
        subprocess.Popen(
            [*STEPWATCH, "run", "--steps", "10", "--out", rank, "--json", f"{rank}.json", "train.py"],
            cwd=space.folder,
            env=space.environment(RANK=rank, **meeting),
        )
        for rank in "01"
    ]
    assert [node.wait(120) for node in nodes] == [0, 0]
    assert [space.read(f"{rank}.json")["steps"] for rank in "01"] == [10, 10]


def test_a_second_run_in_one_allocation_has_its_own_folder(space):
    space.write("model = nn.Linear(2, 1)\nwhile True:\n    model(torch.ones(2)).sum().backward()")
    for steps in (5, 50):
        words = ["--steps", steps, "--json", "report.json", sys.executable, "train.py", "--nnodes=2", "--node-rank=0"]
        space.stepwatch("run", *words, env={"SLURM_JOB_ID": "7"})
        assert space.read()["steps"] == steps
    assert sorted(path.name for path in space.folder.glob(".stepwatch/slurm*")) == ["slurm-7.0", "slurm-7.0-1"]
