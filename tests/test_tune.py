import contextlib
import io
import itertools
import signal
import subprocess
import sys
import types

import pytest
from harness import ROOT, tree

from stepwatch._cli import outputs
from stepwatch._experiments.tune import changes, outcome, search, trial
from stepwatch._experiments.tune.editor import Editor
from stepwatch._experiments.tune.guards import choice
from stepwatch._launch.command import Command
from stepwatch._launch.crashes import cause_in
from stepwatch._model import Place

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


@pytest.fixture
def measure(space, monkeypatch):
    monkeypatch.chdir(space.folder)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    job = Command([sys.executable, "train.py"])
    with contextlib.ExitStack() as scratches:
        guard = next(choice.from_the_system(job, scratches), None) or choice.last_resort(job, scratches)
        yield lambda wanted, timeout_s=120, steps=None: trial.measure(guard, wanted, timeout_s, steps)


@pytest.mark.parametrize(
    "source, cause",
    [("time.sleep(600)", "hung"), ("raise KeyError('x')", "crashed.*KeyError"), ("bytearray(10**15)", "out of memory")],
)
def test_a_failed_run_is_named_and_leaves_no_process(space, measure, source, cause):
    space.write(f"import subprocess, time\nsubprocess.Popen(['sleep', '612.5'])\n{source}", prelude="")
    with pytest.raises(trial.Failed, match=cause):
        measure({}, 2)
    assert not space.processes("612.5")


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


def test_a_run_without_a_limit_goes_to_the_scripts_end(space, measure):
    space.write(SLOW)
    measured = measure({})
    assert (measured.run.step_count, measured.was_cut) == (6, False)


def test_pinning_spares_a_worker_that_casts(space):
    space.write("""
        from stepwatch._experiments.tune.changes import pin_memory
        pin_memory.apply(torch, True)
        torch.ones(1).cuda()
        loader = DataLoader([1], collate_fn=lambda _: torch.ones(2).to(torch.float64), num_workers=1)
        assert [batch.is_pinned() for batch in loader] == [True]
    """)
    done = space.execute([sys.executable, "train.py"], "gpu")
    assert done.returncode == 0, done.stderr


def test_a_loss_whose_memory_is_reused_is_kept_and_a_spawned_job_is_cut(space, measure):
    """A CUDA graph writes each step's loss over the last one."""
    space.write("""
        def train(rank):
            weight, memory = torch.ones((), requires_grad=True), torch.zeros(())
            for step in range(10**6):
                loss = weight * 1
                loss.data = memory.fill_(step)
                loss.backward()
        if __name__ == "__main__":
            torch.multiprocessing.spawn(train)
            time.sleep(600)
    """)
    measured = measure({}, steps=4)
    assert measured.was_cut and measured.losses[:4].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("refused", ["nothing", "namespaces"])
def test_compiling_is_cached_between_runs_and_timed_apart(space, refused):
    space.write("""
        import os
        os.environ["TRITON_CACHE_DIR"] = os.path.abspath("own")
        from torch._inductor.runtime.runtime_utils import cache_dir
        def backend(graph, inputs):
            for folder in (cache_dir(), os.environ["TRITON_CACHE_DIR"]):
                if os.system(f"mkdir -p {folder} && mkdir {folder}/built") == 0:  # natively, as compilers do
                    time.sleep(2)
            return graph
        model = torch.compile(nn.Linear(4, 1), backend=backend)
        for x in DataLoader(torch.ones(20, 4)):
            model(x).sum().backward()
    """)
    twice = """if True:
        import contextlib
        from stepwatch._experiments.tune import trial
        from stepwatch._experiments.tune.guards import choice
        from stepwatch._launch import command
        with contextlib.ExitStack() as scratches:
            job = command.parse(["train.py"])
            guard = next(choice.from_the_system(job, scratches), None) or choice.last_resort(job, scratches)
            for measured in (trial.measure(guard, {}, 200, None) for _ in range(2)):
                print(measured.compile_s, measured.seconds)
    """
    (space.folder / "cache").mkdir()
    before = tree(space.folder)
    words = [sys.executable, ROOT / "tests" / "refuse.py", refused, sys.executable, "-c", twice]
    done = space.execute(words, env={"TORCHINDUCTOR_CACHE_DIR": str(space.folder / "cache")})
    assert done.returncode == 0, done.stderr
    cold_s, first_s, warm_s, _ = map(float, done.stdout.split())
    assert cold_s - warm_s > 3 and first_s < 2 and tree(space.folder) == before


def made_up_search(monkeypatch, budget_s, tuned_s):
    """On a made-up clock. A run starts up in 9 s and has 1 s of steps, which each of 7 changes makes the next of `tuned_s`."""
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)
    tuned_s = itertools.cycle(tuned_s)

    def measure(guard, wanted, *_):
        seconds = next(tuned_s) if wanted else 1
        clock.now += 9 + seconds
        return types.SimpleNamespace(
            run=types.SimpleNamespace(step_count=9),
            **{"took_s": 9 + seconds, "seconds": seconds, "compile_s": 0, "one_off_s": 0, "was_cut": True},
            **{"losses": [], "peak_bytes": 0},
        )

    baseline = types.SimpleNamespace(report=types.SimpleNamespace(findings=[]))
    proposer = types.SimpleNamespace(propose=lambda baseline: [changes.Proposal(1, "a change")])
    monkeypatch.setattr(search, "time", clock)
    monkeypatch.setattr(search, "measure", measure)
    monkeypatch.setattr(search, "Baseline", lambda measured: baseline)
    monkeypatch.setattr(changes, "module", lambda name: proposer)
    found = search.Search(choice.ViewGuard, budget_s, None, False)
    found.run(iter([]))
    return found, clock.now


@pytest.mark.parametrize("budget_s, tried", [(1000, 7), (140, 7), (100, 3), (60, 1), (5, 1)])
def test_the_budget_holds_but_for_the_six_runs_that_confirm(monkeypatch, budget_s, tried):
    found, took_s = made_up_search(monkeypatch, budget_s, [0.5])
    assert took_s <= max(budget_s, 60) and found.best.established
    assert sum(bool(experiment.pairs) for experiment in found.experiments) == tried


def test_a_gain_that_the_budget_leaves_unconfirmed_is_not_called_nothing(monkeypatch):
    found, _ = made_up_search(monkeypatch, 60, [0.5, 0.8, 0.2])
    shown = io.StringIO()
    outcome.show(outcome.summarise(found), shown)
    assert shown.getvalue().startswith("Not confirmed: it looked 2.32 times as fast")


@pytest.mark.parametrize(
    "output, cause",
    [
        (
            'Traceback (most recent call last):\n  File "t.py", line 1, in f\n    x.cuda()\n'
            "torch.AcceleratorError: CUDA error: initialization error\n"
            "Search for `cudaErrorInitializationError' in https://docs.nvidia.com for more.\nCompile with `DSA`.\n",
            "torch.AcceleratorError: CUDA error: initialization error",
        ),
        (
            '[rank1]: Traceback:\n[rank1]:   File "t.py", line 1\n[rank1]: Diverged: at step 3\n'
            'Exception ignored in: <f>\nTraceback:\n  File "d.py", line 2\nAttributeError: gone\n',
            "Diverged: at step 3",
        ),
        ("terminate called\n  what():  CUDA error: illegal access\nframe #0: c10\n", "CUDA error: illegal access"),
        ("usage: t.py\nt.py: error: --data is required\n", "t.py: error: --data is required"),
    ],
)
def test_the_cause_of_a_crash_is_its_exception_and_not_a_hint(output, cause):
    assert cause_in(output) == cause


def test_a_diff_keeps_its_line_ends_where_text_files_get_others(tmp_path, monkeypatch):
    import _pyio

    monkeypatch.setattr("io.open", _pyio.open)  # which, unlike the C one, asks os.linesep
    monkeypatch.setattr("os.linesep", "\r\n")
    outputs.write_text(tmp_path / "fix.diff", "@@\n-a\r\n")
    assert (tmp_path / "fix.diff").read_bytes() == b"@@\n-a\r\n"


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
