import socket
import sys

import pytest
from harness import finding, problems
from made_up import Machine
from pytest import approx

import stepwatch

DATA = """
class Data(torch.utils.data.Dataset):
    def __len__(self): return 320
    def __getitem__(self, index):
        time.sleep(PAUSE)
        return {"x": torch.ones(512), "labels": torch.ones(1)}
def build():
    return nn.Sequential(nn.Linear(512, 2048), nn.ReLU(), nn.Linear(2048, 1))
"""
LIGHTNING = """
import lightning as L
class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = build()
    def training_step(self, batch, index):
        return (self.net(batch["x"]) - batch["labels"]).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
class Upload(L.Callback):
    def on_train_batch_end(self, *args):
        time.sleep(UPLOAD)
trainer = L.Trainer(max_epochs=2, callbacks=[Upload()], logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(Model(), DataLoader(Data(), batch_size=8))
"""
TRAINER = """
from transformers import Trainer, TrainerCallback, TrainingArguments
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = build()
    def forward(self, x, labels):
        return {"loss": (self.net(x) - labels).square().mean()}
class Upload(TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        time.sleep(UPLOAD)
arguments = TrainingArguments("out", num_train_epochs=2, report_to=[], save_strategy="no", disable_tqdm=True)
Trainer(Model(), arguments, train_dataset=Data(), callbacks=[Upload()]).train()
"""
ACCELERATE = """
from accelerate import Accelerator
accelerator, model = Accelerator(), build()
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), DataLoader(Data(), batch_size=8))
for epoch in range(2):
    for batch in loader:
        accelerator.backward((model(batch["x"]) - batch["labels"]).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(UPLOAD)
"""


@pytest.mark.parametrize(
    "loop, setting, place",
    [
        (LIGHTNING, "give to Lightning", "PAUSE"),
        (TRAINER, "dataloader_num_workers", "PAUSE"),
        (ACCELERATE, "`num_workers=", "for batch"),
    ],
    ids=["lightning", "trainer", "accelerate"],
)
def test_findings_point_at_the_users_code_in_the_frameworks_words(space, loop, setting, place):
    report = space.report("PAUSE, UPLOAD = 0.003, 0.015" + DATA + loop, env={"HF_HUB_OFFLINE": "1"})
    wait, work = finding(report, "input-wait"), finding(report, "host-work")
    assert (report["steps"], report["epochs"], problems(report)) == (80, 2, ["input-wait", "host-work"])
    assert place in wait["place"]["code"] and "PAUSE" in wait["cause"]["code"] and setting in wait["fix"]
    assert work["place"]["code"] == "time.sleep(UPLOAD)" and work["saves_s"] == approx(1.2, rel=0.3)


DISTRIBUTED = """
import torch.distributed as dist
dist.init_process_group("gloo")
model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 1))
WRAP
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(10**6):
    loss = model(torch.ones(8, 64)).sum()
    time.sleep(0.04 if dist.get_rank() == 1 else 0)
    loss.backward()
    optimizer.step()
"""
WRAPPERS = {
    "ddp": "model = nn.parallel.DistributedDataParallel(model)",
    "fsdp": "from torch.distributed.fsdp import fully_shard\nfully_shard(model, mesh=dist.device_mesh.init_device_mesh('cpu', (2,)))",
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_slow_rank_and_its_line_over_gloo(space, wrapper):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    report = space.report(DISTRIBUTED.replace("WRAP", WRAPPERS[wrapper]), "--steps", "50", *torchrun)
    slow = finding(report, "straggler")
    assert problems(report) == ["straggler"] and "Rank 1" in slow["title"] and "time.sleep" in slow["place"]["code"]
    assert [rank["steps"] for rank in report["ranks"]] == [50, 50] and space.output.stderr.count("Recorded in") == 1


def test_ranks_are_merged_without_their_clocks_and_gaps_are_stated(tmp_path):
    for name, rank, attempt in [("a", 0, 0), ("b", 1, 0), ("c", 1, 1), ("d", 2, 0)]:
        machine = Machine(rank=(rank, 4), start=10 ** (9 + 2 * rank))
        machine.notes[0]["launch"]["TORCHELASTIC_RESTART_COUNT"] = attempt
        for _ in range(10 if name == "b" else 100):
            machine.step(fetch=21 if rank == 2 else 1, backward=4 if rank == 2 else 24)
        machine.save(tmp_path / f"main-{name}.stepwatch", ended=name != "a")
    report = stepwatch.load(tmp_path)
    [slow] = [f for f in report.findings if f.severity == "problem"]
    assert (slow.title, slow.place.line, slow.saves_s) == ("Rank 2 holds the others up", 1, approx(2.0, rel=0.02))
    assert [notice.partition(":")[2] for notice in report.notices[-3:]] == [
        " 1 rank of 4 (3).",
        " 1 rank of 4 (0).",
        " 1 rank of 4 (1).",
    ]


def test_slurm_tasks_share_a_folder_and_one_of_them_reports(space):
    space.write("import time\nfor _ in range(20):\n    time.sleep(0.01)", prelude="")
    slurm = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_NTASKS": "2"}
    errors = [space.stepwatch("run", "train.py", env={**slurm, "SLURM_PROCID": rank}).stderr for rank in "10"]
    assert errors[0] == "" and "2 ranks" in errors[1] and "slurm-7.0" in errors[1]
