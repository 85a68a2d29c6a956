"""Builds recordings with exact, made-up times."""

from stepwatch import _format as fmt
from stepwatch._analyse.run import Run
from stepwatch._read.recording import read_recording
from stepwatch._record.writer import encode

SOURCE = """\
for x in batches():
    loss = model(x)
    loss.backward()
    optimizer.step()
    log(loss.item())
"""
FETCH, FORWARD, BACKWARD, UPDATE, LOG, IN_BACKWARD, IN_UPDATE = range(1, 8)
MS = 1_000_000


class Machine:
    """A host and a device queue. Each call is one interval of the host's time, which may queue work or wait."""

    def __init__(self, device=False, rank=None, start=10**9):
        self.now = self.busy_until = start
        self.device = device
        self.marks, self.events, self.samples = [], [], []
        process = {"role": "main", "pid": 1, "host": "h", "python": "3", "platform": "linux", "cores": 4, "parent": 0}
        launch = {} if rank is None else {"RANK": rank[0], "WORLD_SIZE": rank[1]}
        self.notes = [{"note": "process", "cwd": "/job", "launch": launch, **process}]
        self.notes.append({"note": "file", "name": "/job/train.py", "source": SOURCE})
        self.notes += [{"note": "node", "id": n, "parent": 0, "name": "/job/train.py", "line": n} for n in range(1, 6)]
        self.notes.append({"note": "node", "id": IN_BACKWARD, "parent": BACKWARD, "name": "backward", "line": -1})
        self.notes.append({"note": "node", "id": IN_UPDATE, "parent": UPDATE, "name": "optimizer", "line": -1})
        self.notes.append({"note": "flag", "id": FORWARD, "flag": fmt.CALLS_MODULE | fmt.BUILDS_GRAPH})

    def do(self, node, host_ms, work_ms=0, wait=False, kind=fmt.LINE, flags=fmt.TRACED):
        if kind is not None:
            self.marks += [self.now, node << fmt.NODE_SHIFT | 1 << fmt.OWNER_SHIFT | flags | kind, 0]
            if self.device:
                self.events += [self.now, max(self.now, self.busy_until) - self.marks[0]]
        self.busy_until = max(self.now, self.busy_until) + round(work_ms * MS)
        began = self.now
        self.now = (self.busy_until if wait else self.now) + round(host_ms * MS)
        for at in range(began - began % (20 * MS) + 20 * MS, self.now, 20 * MS):
            self.samples += [at, node, 0]

    def step(self, fetch=1, forward=2, backward=4, log=0, work=(0, 0), wait=False, traced=True):
        line, flags = (fmt.LINE, fmt.TRACED) if traced else (None, 0)
        if not traced and self.marks[-2] & fmt.TRACED:  # marking stops at the end of a step
            del self.marks[-3:], self.events[-2:]
            self.marks[-2] &= ~fmt.TRACED
        elif traced and self.marks and not self.marks[-2] & fmt.TRACED:
            self.do(FETCH, 0.001, kind=fmt.RESUME)
        self.do(FETCH, fetch, kind=line)
        self.do(FORWARD, forward, work[0], kind=line)
        self.do(BACKWARD, 0.001, kind=line)
        self.do(IN_BACKWARD, backward, work[1], kind=fmt.BACKWARD, flags=flags)
        self.do(IN_BACKWARD, 0.001, kind=fmt.BACKWARD_END, flags=flags)
        self.do(UPDATE, 0.001, kind=line)
        self.do(IN_UPDATE, 0.5, kind=fmt.UPDATE, flags=flags)
        self.do(IN_UPDATE, 0.001, kind=fmt.UPDATE_END, flags=flags)
        self.do(LOG, log or 0.001, wait=wait, kind=line)

    def save(self, path, ended=True):
        if ended:
            self.do(0, 0, kind=fmt.END, flags=0)
        notes = [{"t": self.now, **note} for note in self.notes + [{"note": "end", "reason": "exit"}] * ended]
        tables = {fmt.NOTES: notes, fmt.MARKS: self.marks, fmt.EVENTS: self.events, fmt.SAMPLES: self.samples}
        chunks = b"".join(encode(table, rows) for table, rows in tables.items() if rows)
        path.write_bytes(fmt.FILE_HEADER.pack(fmt.MAGIC, fmt.VERSION) + chunks)
        return path

    def run(self, folder):
        return Run(read_recording(self.save(folder / "main-h-1.stepwatch")))
