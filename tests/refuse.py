"""python refuse.py WHAT COMMAND...: runs a command on a system that refuses some of tune's guards.

It uses a seccomp filter, as Docker does. WHAT is one of the keys of REFUSED.
"""

import ctypes
import errno
import os
import platform
import struct
import sys

UNSHARE = {"x86_64": 272, "aarch64": 97}.get(platform.machine())
LANDLOCK = 444
MOUNT_NAMESPACE_ALONE = 0x20000
# Each system call, and the first argument with which it is refused. None is any.
REFUSED = {
    "nothing": [],
    "privilege": [(UNSHARE, MOUNT_NAMESPACE_ALONE)],
    "namespaces": [(UNSHARE, None)],
    "both": [(UNSHARE, None), (LANDLOCK, None)],
}
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
NUMBER_AT, FIRST_ARGUMENT_AT = 0, 16
ALLOW, FAIL = 0x7FFF0000, 0x50000 | errno.EPERM
PR_SET_NO_NEW_PRIVS, PR_SET_SECCOMP, FILTER = 38, 22, 2


def instruction(code, value, else_skip=0):
    return struct.pack("HBBI", code, 0, else_skip, value)


def refuse(calls):
    program = []
    for number, argument in calls:
        rest = [instruction(RETURN, FAIL)]
        if argument is not None:
            rest = [instruction(LOAD, FIRST_ARGUMENT_AT), instruction(JUMP_IF_EQUAL, argument, else_skip=1), *rest]
        program += [instruction(LOAD, NUMBER_AT), instruction(JUMP_IF_EQUAL, number, else_skip=len(rest)), *rest]
    program.append(instruction(RETURN, ALLOW))
    code = ctypes.create_string_buffer(b"".join(program))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(PR_SET_SECCOMP, ctypes.c_ulong(FILTER), struct.pack("HP", len(program), ctypes.addressof(code))) == 0


if __name__ == "__main__":
    refuse(REFUSED[sys.argv[1]])
    os.execvp(sys.argv[2], sys.argv[2:])
