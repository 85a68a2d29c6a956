import gzip
import json
import os
import random
import sqlite3
import sys

import pytest
from harness import SHARED, finding
from pytest import approx

import stepwatch
from stepwatch._errors import InputError
from stepwatch._read import files
from stepwatch._render.terminal import as_text

REAL = SHARED / "traces"


def event(cat, name, ts, dur, pid=1, tid=1, **args):
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}


def made_up(steps=4, fetch=600, kernel=300, delay=5, pid=1, wait=0):
    """Each step fetches, then launches a kernel in the forward pass and one in the backward pass."""
    events, now = [], 1_000_000
    for step in range(steps):
        length, link = fetch + delay + 2 * kernel + wait + 40, 10 * step + 1
        events.append(event("user_annotation", f"ProfilerStep#{step}", now, length, pid))
        events.append(
            event("user_annotation", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", now, fetch, pid)
        )
        at = now + fetch
        events.append(event("python_function", "model.py(7): forward", at, 12, pid))
        events.append(event("python_function", "nn.Module: Linear_0", at, 11, pid))
        events.append(
            event("cpu_op", "aten::mm", at, 10, pid, **{"Input Dims": [[2, 3], [3, 4]], "Sequence number": step})
        )
        events.append(event("cuda_runtime", "cudaLaunchKernel", at + 1, 4, pid, correlation=link))
        events.append(event("kernel", "gemm", at + 5 + delay, kernel, 100 + pid, 7, correlation=link, device=0))
        events.append(event("cpu_op", "MmBackward0", at + 15, 14, pid, 2, **{"Sequence number": step}))
        events.append(event("cpu_op", "aten::mm", at + 16, 10, pid, 2, **{"Input Dims": [[3, 2], [2, 4]]}))
        events.append(event("cuda_runtime", "cudaLaunchKernel", at + 17, 4, pid, 2, correlation=link + 1))
        events.append(
            event("kernel", "gemm", at + 5 + delay + kernel, kernel, 100 + pid, 7, correlation=link + 1, device=0)
        )
        if wait:
            events.append(event("cuda_runtime", "cudaLaunchKernel", at + 32, 4, pid, correlation=link + 2))
            events.append(
                event(
                    "kernel",
                    "ncclKernel_AllReduce",
                    at + 5 + delay + 2 * kernel,
                    wait,
                    100 + pid,
                    8,
                    correlation=link + 2,
                )
            )
        now += length
    return events


def save(path, events, **more):
    path.write_text(json.dumps({**more, "traceEvents": events}, indent=1))
    return path


def test_exact_figures_and_origins(tmp_path):
    report = stepwatch.load(save(tmp_path / "a.json", made_up()))
    assert (report.steps, report.device.kernels, report.device.busy_s) == (4, 8, approx(2400e-6))
    assert (report.input.fetch_s, report.input.exposed_s) == approx((2400e-6, 2400e-6))
    assert (report.findings[0].kind, report.findings[0].saves_s) == ("input-wait", approx(2400e-6))
    assert sum(report.idle.values()) + report.device.busy_s == approx(report.wall_s)
    # The backward product is charged to the forward one's module and line.
    assert {(op.shapes, op.module, str(op.place)) for op in report.operators} == {
        ("[2,3] [3,4]", "Linear_0", "model.py:7"),
        ("[3,2] [2,4]", "Linear_0", "model.py:7"),
    }


def test_the_host_is_not_blamed_once_it_has_launched(tmp_path):
    report = stepwatch.load(save(tmp_path / "a.json", made_up(fetch=1, delay=5000)))
    assert report.findings == [] and "not shown to be the cause" in " ".join(report.notices)


@pytest.mark.parametrize("merged", [False, True])
def test_ranks_in_a_folder_or_in_one_file(tmp_path, merged):
    ranks = [made_up(fetch=10, wait=900, pid=1), made_up(fetch=900, wait=10, pid=2)]
    if merged:
        save(tmp_path / "all.json", ranks[0] + ranks[1])
    for rank, events in enumerate([] if merged else ranks):
        save(tmp_path / f"{rank}.json", events, distributedInfo={"rank": rank, "world_size": 3})
    report = stepwatch.load(tmp_path)
    assert report.findings[0].title.startswith("Rank 1") and "loading" in report.findings[0].evidence
    assert len(report.ranks) == 2 and ("Missing: 1 rank of 3 (2)." in report.notices) != merged


BREAKAGES = {
    "quotes": (b"model.py(7): forward", b'model.py(7): say "hi", \n then'),
    "bytes": (b"gemm", b"ge\xff\x01mm"),
    "backslashes": (b"model.py", b"C:\\Users\\x\\model.py"),
    "N/A": (b'"device": 0', b'"device": 0, "memory bandwidth (GB/s)": N/A'),
    "inf and a comma": (b'"device": 0', b'"device": 0, "memory bandwidth (GB/s)": inf,'),
}


@pytest.mark.parametrize("block", [700, 1 << 21])
@pytest.mark.parametrize("name", BREAKAGES)
def test_the_profilers_broken_json_is_mended(tmp_path, monkeypatch, name, block):
    monkeypatch.setattr(files, "BLOCK_BYTES", block)
    path = save(tmp_path / "a.json", made_up(), INFO="log")
    path.write_bytes(path.read_bytes().replace(*BREAKAGES[name]).replace(b'"log"', b'"a "b" \n c"'))
    report = stepwatch.load(path)
    assert report.device.busy_s == approx(2400e-6) and "mended, 0 skipped" in report.notices[0]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_file_is_read_as_far_as_it_goes(tmp_path, pack):
    data = pack(save(tmp_path / "a", made_up(200)).read_bytes())
    (tmp_path / "a").write_bytes(data[: len(data) // 2])
    report = stepwatch.load(tmp_path / "a")
    assert 70 < report.steps < 130 and "cut off" in report.notices[0]


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"", "empty"),
        (b'{"a": 1}', "without traceEvents"),
        (b'{"traceEvents": []}', "no operators"),
        (b'[{"x":' + b"[" * 100_000 + b"]" * 100_000 + b"}]", "nested"),
        (gzip.compress(b'{"traceEvents": [' + b" " * 60_000_000), "an event of over|unpacks"),
        (b"PK\x03\x04", "zip"),
        (b"SQLite format 3\0" + b"x" * 5000, "damaged"),
        (bytes(range(256)) * 10, "no recording"),
    ],
    ids=range(8),
)
def test_other_input_is_refused_in_one_line(tmp_path, data, cause):
    (tmp_path / "input").write_bytes(data)
    with pytest.raises(ValueError, match=cause):
        stepwatch.load(tmp_path / "input")


CSV = "timestamp, index, name, utilization.gpu [%], memory.used [MiB]\n" + "".join(
    f"2025/06/13 00:27:{second:02}.195, {gpu}, A100, {(10 * second) * gpu} %, 5 MiB\n"
    for second in range(5)
    for gpu in (0, 1)
)
DMON = "# gpu    pwr  gtemp     sm    mem\n# Idx      W      C      %      %\n" + "".join(
    f"    {gpu}     43      -     {10 * second * gpu}      0\n" for second in range(5) for gpu in (0, 1)
)
LOGS = {
    "csv": CSV.encode(),
    "no header": CSV.partition("\n")[2].encode(),
    "windows": CSV.replace("\n", "\r\n").encode("utf-16"),
    "spreadsheet": ("\ufeffMy log\n\n" + CSV.replace(", ", ";").replace("0 %", "0,00%")).encode(),
    "dmon": (DMON + DMON.partition("    0")[0]).encode(),
}


@pytest.mark.parametrize("name", LOGS)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, name):
    (tmp_path / "log").write_bytes(LOGS[name])
    report = stepwatch.load(tmp_path / "log")
    assert [(gpu.samples, gpu.mean_pct, gpu.zero_samples) for gpu in report.gpus] == [(5, 0, 5), (5, 20, 1)]
    assert "mostly idle" in report.verdict


def nsight_export(path):
    with sqlite3.connect(path) as database:
        database.executescript("""
            create table StringIds (id, value);
            insert into StringIds values (1, 'cudaMemcpyAsync_v3020');
            create table META_DATA_CAPTURE (name, value);
            insert into META_DATA_CAPTURE values ('env', 'TOKEN=hunter2');
            create table CUPTI_ACTIVITY_KIND_MEMCPY (start, end, deviceId, globalPid, correlationId, copyKind, srcKind, dstKind, bytes);
            insert into CUPTI_ACTIVITY_KIND_MEMCPY values (1000, 9000, 0, 16777216, 5, 1, 0, 2, 4000);
            create table CUPTI_ACTIVITY_KIND_RUNTIME (start, end, nameId, globalTid, correlationId);
            insert into CUPTI_ACTIVITY_KIND_RUNTIME values (900, 9100, 1, 16777217, 5);
        """)
    return path


def test_an_nsight_export_without_most_tables(tmp_path):
    report = stepwatch.load(nsight_export(tmp_path / "export"))
    assert (report.device.busy_s, report.findings[0].kind) == (approx(8e-6), "slow-transfer")
    assert "pinned" in report.findings[0].fix and "hunter2" not in json.dumps(report.to_dict())


@pytest.mark.parametrize("kind", ["kineto", "nsight", "recording", *LOGS])
def test_fuzzed_input_gives_a_report_or_a_refusal(tmp_path, kind):
    from test_recording import SAMPLES

    makers = {
        "kineto": lambda: json.dumps({"traceEvents": made_up(2, wait=50)}).encode(),
        "nsight": lambda: nsight_export(tmp_path / "export").read_bytes(),
        "recording": (SAMPLES / "v1.stepwatch").read_bytes,
    }
    original, draw, read = LOGS.get(kind) or makers[kind](), random.Random(kind), 0
    pieces = [b"", b"-", b"1e308", b"99999999999999999999", b'"', b"null", b"}", b"]", b",", b"\0", b"\n", b"0"]
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 150))):
        data = bytearray(original)
        for _ in range(draw.randint(1, 4)):
            at, piece = draw.randrange(len(data)), draw.choice(pieces)
            data[at : at + (len(piece) if kind == "nsight" else draw.choice([0, 1, 1, 4, 30]))] = piece
        (tmp_path / "input").write_bytes(data)
        try:
            report = stepwatch.load(tmp_path / "input")
        except InputError as error:
            assert str(error).startswith("cannot read")
        else:
            read += 1
            assert json.dumps(report.to_dict(), allow_nan=False) and as_text(report)
    assert read


def test_reading_needs_no_torch(space):
    save(space.folder / "a.json", made_up())
    code = "import sys, stepwatch; sys.modules['torch'] = None; print(stepwatch.load('a.json').steps)"
    assert space.execute([sys.executable, "-c", code]).stdout == "4\n"


@pytest.mark.skipif(not REAL.is_dir(), reason="the real traces are not beside this checkout")
def test_real_traces_and_logs():
    expected, diagnoses = (json.loads((REAL / name).read_text()) for name in ("expected.json", "diagnoses.json"))
    for name, entry in expected["files"].items():
        report, reference, diagnosis = stepwatch.load(REAL / name), entry["reference"], diagnoses.get(name, {})
        figures = [report.device.busy_s, report.device.exposed_comm_s, report.input.exposed_s or 0]
        keys = ["busy_us", "exposed_comm_us", "device_idle_in_dataloader_us"]
        assert figures == approx([reference[key] * 1e-6 for key in keys], rel=1e-3), name
        kinds = {f.kind for f in report.findings if f.severity == "problem" or f.kind == "warm-up"}
        assert "has" not in diagnosis or diagnosis["has"] in kinds, name
        assert not (kinds if diagnosis.get("healthy") else kinds & set(diagnosis.get("never", []))), name
    for name, entry in expected["smi_logs"].items():
        [gpu] = stepwatch.load(REAL / name).gpus
        assert [gpu.samples, round(gpu.mean_pct, 2), gpu.zero_samples, gpu.max_pct] == list(entry.values())


PRODUCTS = """
x = torch.randn(16, 1, 1024, device=DEVICE)
kept = torch.randn(16, 1024, 1024, device=DEVICE, requires_grad=GRAD)
for _ in range(8):
    with torch.autocast(DEVICE, dtype=torch.bfloat16), torch.no_grad():
        first = torch.bmm(x, kept)
        second = torch.bmm(x, kept)
"""


@pytest.mark.parametrize(
    "device, grad, says",
    [
        ("cpu", True, "in autocast's cache"),
        ("cuda", True, "in autocast's cache"),
        ("cuda", False, "does not require grad"),
    ],
)
def test_ops_explains_two_equal_products(space, device, grad, says):
    source = PRODUCTS.replace("DEVICE", repr(device)).replace("GRAD", str(grad))
    cast = finding(space.report(source, "--ops", device="cpu" if device == "cpu" else "gpu"), "autocast-cast")
    assert all(words in cast["evidence"] for words in (says, "casting the weight", "casting the input", "itself"))
    assert cast["place"]["line"] == space.line("first =") or not grad


def test_ops_keeps_its_steps_out_of_the_statistics_and_yields(space):
    source = """
        model = nn.Linear(8, 8)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in DataLoader(torch.ones(60, 8), num_workers=WORKERS):
            model(x).sum().backward()
            optimizer.step()
    """
    report = space.report(source.replace("WORKERS", "1"), "--ops")
    linear = next(op for op in report["operators"] if op["name"] == "aten::linear")
    assert (linear["calls"], linear["place"]["line"]) == (7, space.line("model(x)"))
    assert "statistics leave out" in report["notices"][0]
    space.report(
        "with torch.profiler.profile() as p:\n    torch.ones(2).sin()\nprint('aten::sin' in str(p.key_averages()))",
        "--ops",
    )
    assert space.output.stdout == "True\n"
