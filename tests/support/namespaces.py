"""Machines on one switch, as network namespaces. The caller's thread is one more."""

import contextlib
import ctypes
import os
import subprocess

NEW_NETWORK = 0x40000000
OWN_HOST = "10.77.0.1"


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def can_make_namespaces():
    name = f"towpath-{os.getpid()}"
    tried = subprocess.run(
        f"ip netns add {name} && ip netns del {name}", shell=True, capture_output=True
    )
    return tried.returncode == 0


class Machine:
    def __init__(self, number):
        self.host, self.cable = f"10.77.0.{10 + number}", f"cable{number}"
        self.name = f"towpath-{os.getpid()}-{number}"
        self.prefix = ("ip", "netns", "exec", self.name)

    def plug(self, plugged):
        ip(f"link set {self.cable} {'master switch' if plugged else 'nomaster'}")


@contextlib.contextmanager
def machines(count):
    libc = ctypes.CDLL(None)
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(open("/proc/thread-self/ns/net"))
        assert libc.unshare(NEW_NETWORK) == 0
        stack.callback(libc.setns, home.fileno(), NEW_NETWORK)
        ip("link set lo up")
        ip("link add switch up address 02:00:00:00:00:01 type bridge")
        ip(f"address add {OWN_HOST}/24 dev switch")
        made = [Machine(number) for number in range(count)]
        for each in made:
            ip(f"netns add {each.name}")
            stack.callback(ip, f"netns del {each.name}")
            ip(f"link add {each.cable} up master switch type veth peer eth0 netns {each.name}")
            ip(f"-n {each.name} address add {each.host}/24 dev eth0")
            ip(f"-n {each.name} link set eth0 up")
            ip(f"-n {each.name} link set lo up")
        yield made


def after_mounting(script):
    """A prefix for a command, which then runs in a mount namespace that `script` has set up."""
    return ("unshare", "--mount", "sh", "-ec", f'{script}\nexec "$@"', "sh")


class Hosts:
    """The only names that a command with this `prefix` knows. No name server is asked."""

    def __init__(self, folder):
        self.path = folder / "hosts"
        self.path.touch()
        (folder / "nsswitch.conf").write_text("passwd: files\nhosts: files\n")
        (folder / "host.conf").write_text("multi on\n")
        files = ("hosts", "nsswitch.conf", "host.conf")
        self.prefix = after_mounting(
            "\n".join(f"mount --bind '{folder / each}' /etc/{each}" for each in files)
        )

    def set(self, **names):
        # It is written over in place, so that the mount stays and no reader finds it empty.
        lines = "".join(f"{each} {name}\n" for name in names for each in names[name])
        with self.path.open("r+") as file:
            file.write(lines.ljust(1000))
