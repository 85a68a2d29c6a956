"""The CUDA path. Figures are checked against the simulator's own log of what happened."""

import sys

import groundtruth
import pytest
from harness import finding, problems
from pytest import approx

MODEL = """
model = nn.Sequential(*[nn.Linear(4096, 4096, device="cuda") for _ in range(2)])
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
x = torch.ones(2048, 4096, device="cuda")
"""


@pytest.mark.parametrize(
    "settings",
    [{}, {"CUDASIM_DRIFT_PPM": "900"}, {"CUDASIM_QUEUE_DEPTH": "12"}],
    ids=str,
)
@pytest.mark.parametrize("pause", [0.001, 0.03], ids=["queue never empties", "queue empties"])
def test_true_time_matches_the_kernels(space, settings, pause):
    source = f"""
        torch.cuda._sleep(1)
        torch.cuda.synchronize()
        for _ in range(60):
            torch.cuda._sleep(20_000_000)
            torch.cuda._sleep(5_000_000)
            torch.cuda._sleep(1_000_000)
            time.sleep({pause})
    """
    report = space.report(source, device="simulator", env={**settings, "CUDASIM_LOG": "truth.jsonl"})
    log = groundtruth.read(space.folder / "truth.jsonl")
    kernels = [(r["end_ns"] - r["start_ns"]) * 1e-9 for r in log if r["kind"] == "kernel"][-180:]
    for index, text in enumerate(["20_000_000", "5_000_000", "(1_000_000"]):
        assert space.row(report, text)["true_s"] == approx(sum(kernels[index::3]), rel=0.05)
    assert len([r for r in log if r["kind"] == "wait" and r["reason"] == "sync"]) == 1


def test_no_synchronisation_and_no_context_is_added(space):
    space.write(
        MODEL.replace('"cuda"', '"cuda:1"')
        + """
for step in range(20):
    model(x).mean().backward()
    optimizer.step()
print([torch._C._cuda_hasPrimaryContext(index) for index in range(2)])
"""
    )
    outputs, waits = [], []
    for name, words in (("plain", []), ("watched", ["-m", "stepwatch", "run", "--json", "report.json"])):
        # A lazy load waits only if the device is still busy, which varies from run to run.
        env = {"CUDASIM_LOG": name, "CUDASIM_DEVICES": "2", "CUDA_MODULE_LOADING": "EAGER"}
        outputs.append(space.execute([sys.executable, *words, "train.py"], "simulator", env).stdout)
        waits.append([(r["name"], r["reason"]) for r in groundtruth.read(space.folder / name) if r["kind"] == "wait"])
    assert waits[0] == waits[1] and outputs[0] == outputs[1] != ""
    assert space.row(space.read(), "backward")["true_s"] > 0.3


def test_cuda_is_never_started_for_the_script(space):
    space.report(
        "torch.ones(3).sum()\nimport atexit\natexit.register(lambda: print(torch.cuda.is_initialized()))", device="gpu"
    )
    assert space.output.stdout == "False\n"


def test_graph_capture_and_forked_workers_survive(space):
    report = space.report(
        MODEL
        + """
side = torch.cuda.Stream()
with torch.cuda.stream(side):
    model(x).mean().backward()
torch.cuda.synchronize()
graph = torch.cuda.CUDAGraph()
optimizer.zero_grad()
with torch.cuda.graph(graph):
    loss = model(x).mean()
    time.sleep(1)
    loss.backward()
for batch in DataLoader(torch.ones(30, 2), num_workers=1):
    graph.replay()
    optimizer.step()
""",
        device="gpu",
    )
    assert report["steps"] == 30 and any("several streams" in notice for notice in report["notices"])
    assert space.row(report, "replay")["true_s"] > 5 * space.row(report, "replay")["host_s"]


def test_another_librarys_capture_survives(space):
    source = """
        import ctypes
        runtime, stream, graph = ctypes.CDLL(None), ctypes.c_void_p(), ctypes.c_void_p()
        torch.cuda.synchronize()
        torch.cuda._sleep(1)
        for non_blocking in (0, 1):
            runtime.cudaStreamCreateWithFlags(ctypes.byref(stream), non_blocking)
            runtime.cudaStreamBeginCapture(stream, 0)
            time.sleep(0.4)  # long enough for the events to be due for reading
            print(runtime.cudaStreamEndCapture(stream, ctypes.byref(graph)))
        for _ in range(5):
            torch.cuda._sleep(50_000_000)
    """
    report = space.diagnose(source, "simulator")
    assert space.output.stdout == "0\n0\n" and space.row(report, "50_000_000")["true_s"] == approx(0.25, rel=0.1)


def test_a_kernels_error_is_left_to_the_script(space):
    source = """
        def fail(*args): raise RuntimeError("CUDA error: device-side assert triggered")
        torch._C._cuda_memoryStats = fail  # as under a plugged-in allocator
        torch.cuda.synchronize()
        for _ in range(20):
            torch.cuda._sleep(10_000_000)
            time.sleep(0.02)
        torch.cuda.Event.query = torch.cuda.Event.record = fail
    """
    report = space.diagnose(source, "simulator")
    assert report["device"]["peak_bytes"] is None and "device-side assert" in report["notices"][0]
    assert space.row(report, "time.sleep")["host_s"] > 0.3


def test_updates_in_autograds_thread_leave_the_scripts_thread_watched(space):
    source = """
optimizers = {p: torch.optim.SGD([p], lr=0.1) for p in model.parameters()}
for p in model.parameters():
    p.register_post_accumulate_grad_hook(lambda p: optimizers[p].step())
for _ in range(20):
    model(x).mean().backward()
"""
    report = space.diagnose(MODEL + source, "gpu")
    assert (report["steps"], report["notices"]) == (20, []) and space.row(report, "backward")["true_s"] > 0.3


def test_other_accelerators_are_timed_by_generic_events(space):
    source = """
        from stepwatch._record import cuda
        torch.npu, cuda.started_backend = torch.cuda, lambda torch: "npu" if torch.cuda._initialized else None
        torch.cuda.synchronize()
        torch.cuda._sleep(1)
        for _ in range(20):
            torch.cuda._sleep(10_000_000)
    """
    assert space.row(space.diagnose(source, "simulator"), "10_000_000")["true_s"] == approx(0.2, rel=0.05)


def test_a_failing_nvml_is_null_and_throttling_is_stated(space):
    env = {"CUDASIM_NVML_UNSUPPORTED": "nvmlDeviceGetUtilizationRates", "CUDASIM_THROTTLE_REASONS": "32"}
    report = space.report(
        MODEL + "for _ in range(80):\n    model(x).mean().backward()\n    optimizer.step()", device="simulator", env=env
    )
    assert report["device"]["utilisation_pct"] is None and "heat" in report["notices"][0]
    assert problems(report) == [] and "mixed precision" in report["verdict"]


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_hung_nvml_holds_up_neither_a_fork_nor_the_exit(space, device):
    space.write("import time\ndef nvmlInit():\n    time.sleep(1000)", "pynvml.py", prelude="")
    source = f"x = torch.ones(1, device='{device}')\ntime.sleep(0.5)\nprint(len(list(DataLoader([1], num_workers=1))))"
    space.report(source, device="simulator", timeout=100)
    assert space.output.stdout == "1\n"


def test_running_out_of_device_memory_is_the_scripts_own_error(space):
    space.write("kept = []\nwhile True:\n    kept.append(torch.empty(10**9, device='cuda'))")
    done = space.stepwatch("run", "train.py", device="simulator")
    assert done.returncode == 1 and "ended with OutOfMemoryError" in done.stderr


FAULTS = {
    "sync-stall": (
        "time.sleep(0.015)\n    loss = model(x).mean()\n    loss.backward()\n    optimizer.step()\n    loss.item()",
        "loss.item()",
    ),
    "misleading-timer": (
        "t = time.time()\n    loss = model(x).mean()\n    print(time.time() - t)\n    loss.backward()\n    optimizer.step()",
        "print(",
    ),
    "slow-transfer": ("x = big.to('cuda')\n    model(x[:64]).mean().backward()\n    optimizer.step()", "big.to"),
    "launch-bound": (
        "for row in x[:100, :64]:\n        y = small(row)\n    y.sum().backward()",
        "small(row)",
    ),
    "cleanup": (
        "time.sleep(0.015)\n    model(x).mean().backward()\n    optimizer.step()\n    torch.cuda.empty_cache()",
        "empty_cache",
    ),
    "memory-growth": (
        "loss = model(x).mean()\n    kept.append(loss)\n    time.sleep(0.01)\n    torch.cuda.synchronize()",
        "kept.append",
    ),
}
NEAR_MISSES = {
    "a wait that exposes nothing": "loss = model(x).mean()\n    loss.backward()\n    optimizer.step()\n    loss.item()",
    "a timer that synchronises": "torch.cuda.synchronize()\n    t = time.time()\n    model(x).mean().backward()\n    optimizer.step()\n"
    "    torch.cuda.synchronize()\n    print(time.time() - t)",
    "a rare read": "loss = model(x).mean()\n    loss.backward()\n    optimizer.step()\n    if step % 20 == 19:\n        print(loss.item())",
    "a read after validation": "model(x).mean().backward()\n    optimizer.step()\n    if step % 10 == 9:\n        with torch.no_grad():\n"
    "            total = sum(model(x).sum() for _ in range(9))\n        print(total.item())",
    "a time limit": "model(x).mean().backward()\n    optimizer.step()\n    if not step:\n        began = time.time()\n"
    "    if time.time() - began > 3600:\n        break",
    "the time so far": "loss = model(x).mean()\n    loss.backward()\n    optimizer.step()\n    if step % 7 == 0:\n        print(time.time() - start)\n        loss.item()",
    "a line that waits for its own work": "with torch.no_grad():\n        model(x).sum().item()",
    "a small upload": "y = big[:1].to('cuda')\n    model(x).mean().backward()\n    optimizer.step()",
    "logging that the GPU hides": "model(x).mean().backward()\n    optimizer.step()\n    time.sleep(0.008)",
}
LOOP = (
    MODEL
    + "big, small, kept = torch.ones(8192, 4096), nn.Linear(64, 1).cuda(), []\nstart = time.time()\nfor step in range(70):\n    "
)


@pytest.mark.parametrize("kind", FAULTS)
def test_faults_on_the_gpu(space, kind):
    body, text = FAULTS[kind]
    report = space.diagnose(LOOP + body, "simulator")
    assert kind in problems(report), report["findings"]
    assert finding(report, kind)["place"]["line"] == space.line(text)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_on_the_gpu(space, name):
    assert problems(space.diagnose(LOOP + NEAR_MISSES[name], "simulator")) == []


def test_a_timing_function_is_judged_for_each_caller(space):
    source = """
def timed(work):
    began = time.time()
    work()
    return time.time() - began
for _ in range(10):
    timed(lambda: model(x))
    torch.cuda.synchronize()
    timed(lambda: time.sleep(0.08))
"""
    assert "misleading-timer" in problems(space.diagnose(MODEL + source, "simulator"))


def test_blocking_launches_are_a_debug_mode(space):
    report = space.report(LOOP + NEAR_MISSES["a small upload"], device="simulator", env={"CUDA_LAUNCH_BLOCKING": "1"})
    assert problems(report) == ["debug-mode"]


@pytest.mark.parametrize("width, expected", [("64 + step", ["recompile"]), ("64", [])])
def test_cudnn_tuning_with_changing_shapes(space, width, expected):
    source = f"""
        torch.backends.cudnn.benchmark = True
        model = nn.Conv2d(128, 128, 5).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(40):
            x = torch.ones(32, 128, 64, {width}, device="cuda")
            model(x).mean().backward()
            optimizer.step()
    """
    assert problems(space.diagnose(source, "simulator")) == expected


@pytest.mark.parametrize("width, expected", [(2048, ["unused-device"]), (8, [])])
def test_a_model_left_on_the_cpu(space, width, expected):
    source = f"model = nn.Linear({width}, {width})\nfor _ in range(12):\n    model(torch.ones(256, {width})).sum().backward()"
    assert problems(space.diagnose(source, "gpu")) == expected


def test_the_self_check_passes_and_can_fail(space):
    assert space.stepwatch("check", device="gpu").stdout.endswith("PASS: all 9 checks.\n")
    wrong_clock = space.stepwatch("check", device="simulator", env={"CUDASIM_DRIFT_PPM": "200000"})
    assert wrong_clock.returncode == 1 and "FAIL  stepwatch.timer" in wrong_clock.stdout


def test_a_later_profiler_still_sees_the_gpu(space):
    source = """
        import stepwatch
        stepwatch.bench(lambda: torch.ones(2), budget_s=0.01)
        with torch.profiler.profile() as profile:
            torch.ones(2, device="cuda")
        print(any(event.device_type.name == "CUDA" for event in profile.events()))
    """
    space.report(source, "--ops", device="gpu")
    assert space.output.stdout == "True\n"


def test_replays_of_a_captured_update_are_steps(space):
    source = """
graph = torch.cuda.CUDAGraph()
model(x).mean().backward()
with torch.cuda.graph(graph):
    model(x).mean().backward()
    optimizer.step()
for _ in range(25):
    graph.replay()
    torch.empty(10**8, device="cuda")
"""
    report = space.diagnose(MODEL + source, "gpu")
    assert report["steps"] == 25 and report["device"]["peak_bytes"] > 4 * 10**8
