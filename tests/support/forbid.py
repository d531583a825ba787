"""Runs a command in which some system calls fail, as under a seccomp profile or on a file system
that lacks them. Usage: forbid.py CALL=ERRNO,... COMMAND..."""

import ctypes
import errno
import os
import platform
import struct
import sys

NUMBERS = {
    "x86_64": {"flock": 73, "linkat": 265, "link": 86, "mbind": 237, "process_vm_readv": 310},
    "aarch64": {"flock": 32, "linkat": 37, "link": 37, "mbind": 235, "process_vm_readv": 270},
}.get(platform.machine(), {}) | {"io_uring_setup": 425, "pidfd_open": 434, "pidfd_getfd": 438}


def forbidding(**calls):
    """A prefix for a command."""
    return (sys.executable, __file__, ",".join(f"{name}={code}" for name, code in calls.items()))


def main(rules, *command):
    load_number, jump_if_equal, end, fail_with, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    steps = [(load_number, 0, 0, 0)]
    for name, code in (each.split("=") for each in rules.split(",")):
        steps += [
            (jump_if_equal, 0, 1, NUMBERS[name]),
            (end, 0, 0, fail_with | getattr(errno, code)),
        ]
    steps.append((end, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in steps))
    libc, no_new_privileges, set_seccomp, by_filter = ctypes.CDLL(None), 38, 22, 2
    assert libc.prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    assert libc.prctl(set_seccomp, ctypes.c_ulong(by_filter), program) == 0
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
