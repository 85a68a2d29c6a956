"""The recording format, shared by its writer and its reader. docs/formats.md describes it."""

import struct

MAGIC = b"STEPWATCH\n"
# 1: the first format.
VERSION = 1
SUFFIX = ".stepwatch"
WORKER_PREFIX = "worker-"  # of the files that a DataLoader's processes write
EXIT_CODE_FILE = "exit-code"  # in a run's folder, if the job failed. A process cannot see its own exit code
ANCHOR = "stepwatch anchor"  # an event in an --ops trace, at a time that the recording holds
FILE_HEADER = struct.Struct("<10sH")
CHUNK_HEADER = struct.Struct("<cII")  # table, payload length, CRC-32 of the payload

# Under --steps, the job and its launcher talk through these files.
REACHED_FILE = "reached"
UNSAVED_PREFIX = "unsaved-"  # then the id of a process that has yet to flush its files

# Reasons in an "end" note. Any other is the name of an exception.
ENDED_BY_ITSELF = "exit"
ENDED_AT_LIMIT = "steps"
ENDED_WITH_OTHERS = "cut"  # another of the job's processes reached the limit

NOTES = b"N"  # a JSON list of objects, each with "note" and "t"
MARKS = b"M"  # host time, code, stepwatch's cost (before the mark << 32 | after it)
EVENTS = b"E"  # host time of a mark, time on the device's clock
SAMPLES = b"S"  # host time, node, library function (0: none)
COLUMNS = {MARKS: 3, EVENTS: 2, SAMPLES: 3}
MAX_MARK_NS = 250_000  # a longer mark was waiting for a full launch queue, or for a core: no cost of stepwatch's
AFTER_WINDOW_NS = 1_000_000  # measured loss to cold caches once lines have been marked, which no mark encloses

# A mark's code is node << NODE_SHIFT | owner << OWNER_SHIFT | BRIEF | TRACED | kind.
KIND_MASK = 15
TRACED = 16  # lines are marked from here to the next mark
BRIEF = 32  # from here to the next mark, only the ends of steps are marked
OWNER_SHIFT = 6  # the number of the loader or optimizer
NODE_SHIFT = 24
OWNER_MASK = (1 << (NODE_SHIFT - OWNER_SHIFT)) - 1

LINE = 0  # a line starts
RESUME = 1  # a line goes on, after a call returned or when marking starts again
PAUSE = 2  # lines are no longer marked
PASS, PASS_READY = 3, 4  # iter(loader)
FETCH, FETCHED, EXHAUSTED = 5, 6, 7
BACKWARD, BACKWARD_END = 8, 9
UPDATE, UPDATE_END = 10, 11  # optimizer.step()
STEP = 12  # stepwatch.step()
END = 13

# A node is a call stack: its parent, and either a line of the user's code or one of these library activities.
FORWARD_TAG = "forward"
FETCH_TAG = "fetch"
BACKWARD_TAG = "backward"
OPTIMIZER_TAG = "optimizer"
IMPORT_TAG = "import"
COMPILE_TAG = "compile"
SAVE_TAG = "save"
COLLECTIVE_TAG = "collective"

# What a line was seen to do.
CALLS_MODULE = 1
BUILDS_GRAPH = 2
