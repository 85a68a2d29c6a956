"""A fault anywhere in the recorder costs the recording, and never the job."""

import json

from harness import ROOT, every_python

# These are the guards themselves, or what a guard needs in order to warn.
GUARDS = """
    active start stop _drop _sparing_the_job warn from_a_signal_handler path_of hide_frame _no_hook Recorder.fail
    Recorder._between_bytecodes MainThreadCall.__bool__ Sampler._run Lines._mark SetTrace._on_call SetTrace._on_line
    SetTrace._come_back _OnReturn.__call__ _OnReturn.__del__ Monitoring._on_start Monitoring._on_line Monitoring._on_return
"""
EVERY_FUNCTION = """
import inspect, json, os, sys, tempfile, types
import stepwatch
from stepwatch._record import boot, options, sampler
sampler.PERIOD_S = 0.003

def job():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with torch.autograd.set_detect_anomaly(True):
        model.load_state_dict(model.state_dict())
    list(DataLoader([]))
    for epoch in range(2):
        for x in DataLoader(torch.ones(20, 8)):
            model.train()(x).sum().backward()
            optimizer.step()
            epoch and stepwatch.step()
        model.eval()
        time.sleep(0.01)
    return model[0].weight.tolist()

def functions():
    for name, module in list(sys.modules.items()):
        if name.startswith("stepwatch._record.") and not name.endswith("listener"):
            for thing in vars(module).values():
                for member in vars(thing).values() if isinstance(thing, type) else [thing]:
                    if isinstance(member, types.FunctionType) and (own := inspect.unwrap(member)).__module__ == name:
                        yield own

def faulty(*args, **kwargs):
    __import__("sys").reached = True
    raise ZeroDivisionError

expected = job()
for function in set(functions()):
    if function.__qualname__ not in GUARDS and not function.__closure__:
        os.write(2, f"@{function.__qualname__}\\n".encode())
        code, function.__code__, sys.reached = function.__code__, faulty.__code__, False
        session = boot.start(options.Options(tempfile.mkdtemp(dir=".")), sys._getframe())
        hooks, same = boot._hooks, job() == expected
        boot.stop("exit")
        function.__code__ = code
        print(json.dumps([function.__qualname__, sys.reached, same]))
        if hooks: hooks.remove()  # the clean-up may have been the faulty part
        if hasattr(session, "recorder"): session.recorder.abandon()
        boot.brief.end()
"""


@every_python
def test_a_fault_in_each_function_warns_once_and_spares_the_job(space, python):
    space.write(f"GUARDS = {GUARDS.split()}" + EVERY_FUNCTION)
    done = space.execute([python, "train.py"], env={"PYTHONPATH": str(ROOT / "src")})
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr[-3000:]
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert [name for name, _, same in results if not same] == []
    said = {part.partition("\n")[0]: part.count("stepwatch: ") for part in done.stderr.split("@")[1:]}
    assert [name for name, times in said.items() if times > 1] == []
    hooks = "begin_pass pass_ready begin_fetch end_fetch end_pass begin_backward end_backward begin_update end_update step parameter_made tell"
    assert {f"Recording.{hook}" for hook in hooks.split()} <= {name for name, times in said.items() if times == 1}
    assert sum(reached for _, reached, _ in results) > 100
