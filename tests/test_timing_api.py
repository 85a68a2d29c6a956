import json
import textwrap
import time

import groundtruth
import numpy as np
import pytest
from pytest import approx

import stepwatch
from stepwatch._experiments import statistics


def printed(space, source, device="cpu", **options):
    space.write("import json, stepwatch\n" + textwrap.dedent(source))
    done = space.run_plainly(device=device, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_timer_nests_and_adds_up():
    @stepwatch.timer
    def nap(seconds):
        time.sleep(seconds)

    with stepwatch.timer("outer") as outer:
        for seconds in (0.2, 0.01, 0.01):
            with stepwatch.timer("inner") as inner:
                nap(seconds)
    assert (inner.calls, inner.total.calls, nap.timer.calls) == (1, 3, 3)
    assert outer.true_s >= inner.total.true_s >= nap.timer.true_s >= 0.22
    assert inner.total.first_s >= 0.2 > inner.total.later_s and stepwatch.timer("unused").true_s is None


def test_a_timer_gives_true_time_without_waiting(space):
    source = """
        with stepwatch.timer("start") as start:
            torch.ones(1, device="cuda")
            torch.cuda._sleep(200_000_000)
        with stepwatch.record(show=False) as run:
            for _ in range(40):
                with stepwatch.timer("kernel") as t:
                    torch.cuda._sleep(10_000_000)
            queued = not torch.cuda.current_stream().query()
        print(json.dumps([queued, t.true_s, t.host_s, start.true_s - start.host_s, *map(vars, run.report.timers)]))
    """
    queued, true_s, host_s, lag_s, recorded = printed(space, source, "simulator")
    assert queued and true_s == approx(0.01, rel=0.01) and host_s < true_s and lag_s == approx(0.2, rel=0.15)
    assert (recorded["name"], recorded["calls"], recorded["true_s"]) == ("kernel", 40, approx(0.4, rel=0.01))


def test_repeated_looks_rarely_crown_a_copy_and_find_a_real_gap():
    random = np.random.default_rng(0)

    def wins(gap):
        drift = np.exp(np.cumsum(random.normal(0, 0.02, 400)))
        a, b = (drift * factor * np.exp(random.normal(0, 0.05, 400)) for factor in (1, gap))
        return next(filter(None, (statistics.winner({"a": a[:n], "b": b[:n]}) for n in range(5, 400, 5))), None)

    assert sum(wins(1) is not None for _ in range(100)) <= 5
    assert sum(wins(1.05) == "a" for _ in range(100)) >= 95


def test_bench_keeps_the_set_up_and_the_first_call_apart():
    calls = []

    def work(fresh, pause):
        calls.append(fresh)
        time.sleep(0.3 if len(calls) == 1 else pause)

    timing = stepwatch.bench(work, setup=lambda: time.sleep(0.05) or object(), args=(0.001,), budget_s=0.5)
    assert timing.first_s >= 0.3 and 0.001 <= timing.interval_s[0] <= timing.median_s <= timing.interval_s[1]
    assert timing.median_s < 0.05 and timing.device_s is None and len(set(calls)) == len(calls)


def test_bench_names_a_winner_and_warns_of_different_outputs():
    result = stepwatch.bench({"slow": lambda: time.sleep(0.01) or 1.0, "quick": lambda: 2.0})
    assert (
        result.fastest == "quick" and "outputs differ" in result.warnings[0] and "quick is the fastest" in repr(result)
    )
    with pytest.raises(TypeError, match="lambda"):
        stepwatch.bench(3)


def test_bench_matches_the_simulators_kernels(space):
    source = """
        torch.cuda.synchronize()
        print(json.dumps([stepwatch.bench(torch.cuda._sleep, args=(n,), budget_s=0.2).device_s for n in (20_000, 500_000, 20_000_000)]))
    """
    measured = printed(space, source, "simulator", env={"CUDASIM_LOG": "truth"})
    lengths = {r["end_ns"] - r["start_ns"] for r in groundtruth.read(space.folder / "truth") if r["kind"] == "kernel"}
    for seconds, wanted in zip(measured, (20_000, 500_000, 20_000_000), strict=True):
        assert seconds == approx(min(lengths, key=lambda n: abs(n - wanted)) * 1e-9, rel=0.02, abs=2e-6)


def test_bench_options_on_the_gpu(space):
    source = """
        layer, x = nn.Linear(2048, 2048).cuda(), torch.ones(2048, 2048, device="cuda", requires_grad=True)
        both = stepwatch.bench(layer, args=(x,), backward=True, cold_cache=True, budget_s=0.2)
        waits = stepwatch.bench(lambda: layer(x).sum().item(), budget_s=0.2)
        with torch.autocast("cuda"):
            cast = stepwatch.bench(layer, args=(x.detach(),), budget_s=0.1)
        fresh = stepwatch.bench(lambda: torch.ones(2, device="cuda"), fresh_process=True, budget_s=0.1)
        sizes = stepwatch.bench(torch.mm, setup=lambda n: (torch.ones(n, n),) * 2, sizes=[4, 64, 512], devices=["cpu", "cuda"], budget_s=0.1)
        sizes.plot("plot.html")
        print(json.dumps(dict(
            ratio=both.backward_s / both.forward_s, grad=layer.weight.grad, peak=both.peak_bytes, waits=waits.median_s / both.forward_s,
            explained=cast.explain(), warnings=both.warnings, fresh=fresh.first_s, crossovers=sizes.crossovers, table=repr(sizes),
        )))
    """
    found = printed(space, source, "simulator", env={"CUDASIM_THROTTLE_REASONS": "4"})
    assert found["ratio"] == approx(2, rel=0.15) and found["grad"] is None and found["peak"] >= 2048 * 2048 * 4
    assert 0.9 < found["waits"] < 1.9 and found["fresh"] > 0.3 and "power cap" in found["warnings"][0]
    assert "aten::_to_copy" in found["explained"] and "pays in every step" in found["explained"]
    assert 4 < found["crossovers"]["cuda"] < found["crossovers"]["cuda with transfer"] < 512
    assert "cuda wins against cpu above n =" in found["table"] and (space.folder / "plot.html").exists()


def test_sweep_isolates_its_trials_and_survives_their_failures(space):
    source = """
        import os
        torch.set_num_threads(2)
        torch.ones(2000, 2000).sin()  # starts OpenMP's threads, which a plain fork would not survive
        seen = []
        def setup():
            with open("setups", "a") as file: file.write(".")
            return DataLoader(torch.ones(8, 2), num_workers=1)
        def trial(config, loader):
            if config == "raises": raise KeyError("bad config")
            if config == "crashes": os.abort()
            if config == "hangs": time.sleep(600)
            seen.append(config)
            torch.ones(2000, 2000).sin()
            return [len(seen), len(list(loader)), torch.rand(1).item(), torch.get_num_threads()]
        trials = stepwatch.sweep(trial, ["a", "raises", "crashes", "hangs", "b"], setup=setup, timeout_s=4, check_order=False)
        order = stepwatch.sweep(trial, ["a", "b"], setup=setup, repeats=2, check_order=True)
        print(json.dumps([[t.value for t in trials], [t.error for t in trials], order[0].values, order.order.result_depends]))
    """
    values, errors, repeats, depends = printed(space, source)
    assert values[0] == values[4] == repeats[0] != repeats[1] and values[0][:2] + values[0][3:] == [1, 8, 2]
    assert [error and error.split()[0] for error in errors] == [None, "KeyError:", "crashed:", "timed", None]
    assert depends is True and (space.folder / "setups").read_text() == ".."


def test_sweep_resumes_and_runs_on_submitit(space):
    source = """
        import os, submitit
        def trial(config):
            with open(os.path.join(HERE, "ran"), "a") as file: file.write(str(config))
            return config * 2
        HERE = os.getcwd()
        stepwatch.sweep(trial, [1, 2], resume="kept")
        executor = submitit.LocalExecutor("logs")
        executor.update_parameters(timeout_min=3)
        print(json.dumps([t.value for t in stepwatch.sweep(trial, [3, 2, 1], resume="kept", executor=executor)]))
    """
    assert printed(space, source) == [6, 4, 2] and sorted((space.folder / "ran").read_text()) == ["1", "2", "3"]


def test_sweep_after_cuda_has_started(space):
    source = """
        data = torch.ones(4, device="cuda")
        print(json.dumps([t.value or t.error for t in stepwatch.sweep(lambda n: data[:n].cpu().tolist(), [1, 2])]))
    """
    assert printed(space, source, "gpu") == [[1], [1, 1]]


def test_a_real_notebook(space):
    import nbclient
    import nbformat

    cells = [
        "%load_ext stepwatch\nimport gc, sys, time, torch, stepwatch\nfrom torch.utils.data import dataloader\n"
        "def hooks():\n    return [sys.gettrace, sys.gettrace(), list(gc.callbacks), torch.autograd._engine_run_backward, torch.nn.Module.eval,\n"
        "        dataloader._BaseDataLoaderIter.__next__, len(sys.modules['torch.optim.optimizer']._global_optimizer_post_hooks)]\nbefore = hooks()",
        "model = torch.nn.Linear(2, 1)\ndef batches():\n    for _ in range(30):\n        time.sleep(0.02)\n        yield torch.ones(2)",
        "%%stepwatch\nfor x in batches():\n    model(x).sum().backward()\n'the value'",
        "with stepwatch.record(show=False) as run:\n    for x in batches():\n        model(x).sum().backward()\nprint(run.report.findings[0].cause.code)",
        "%bench time.sleep(0.005), 1 + 1",
        "print(hooks() == before, stepwatch.load(run.path) == run.report)",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.execute(notebook, cwd=space.folder, timeout=120)
    outputs = [json.dumps(cell.outputs) for cell in notebook.cells]
    assert "text/html" in outputs[2] and "input-wait" in outputs[2] and "the value" in outputs[2]
    assert "time.sleep(0.02)" in outputs[3] and "1 + 1 is the fastest" in outputs[4] and "True True" in outputs[5]
