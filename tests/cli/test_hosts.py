"""Machines unlike the developer's: their limits, homes, file systems and sandboxes."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import pytest
from checkpoints import Checkpoint
from forbid import forbidding
from namespaces import after_mounting, can_make_namespaces
from processes import SANITIZED, TOWPATH, Node, assert_refused, towpath

needs_root = pytest.mark.skipif(not can_make_namespaces(), reason="it needs to make namespaces")

MIB = 1 << 20
SMALL = ("--listen", "127.0.0.1:0", "--memory", "1MiB")
PEMS = ["ca.pem", "cert.pem", "key.pem"]


def run_with(prefix, *arguments):
    command = [*prefix, TOWPATH, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def in_cgroups(folder, own, mounts, files):
    """A prefix that shows a command these lines of the kernel, and cgroups made of plain files."""
    for name, text in files.items():
        (folder / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "fs" / name).write_text(f"{text}\n")
    (folder / "cgroup").write_text(own + "\n")
    (folder / "mountinfo").write_text(
        "".join(
            f"30 20 0:30 {root} /sys/fs/cgroup{place} rw shared:1 - {kind} none rw{options}\n"
            for root, place, kind, options in mounts
        )
    )
    return after_mounting(
        f"mount --bind {folder}/fs /sys/fs/cgroup\n"
        f"for each in cgroup mountinfo; do mount --bind {folder}/$each /proc/$$/$each; done"
    )


V1 = [("/", "/memory", "cgroup", ",memory")]
LIMITS = {
    "version 1": ("4:memory:/slurm/job", V1, {"memory/slurm/job/memory.limit_in_bytes": 64 * MIB}),
    "a parent's, hybrid": (
        "4:memory:/slurm/job/step:0\n0::/other",
        [*V1, ("/", "/unified", "cgroup2", "")],
        {
            "memory/slurm/job/step:0/memory.limit_in_bytes": 2**63 - 4096,
            "memory/slurm/job/memory.limit_in_bytes": 1024 * MIB,
            "memory/slurm/job/memory.usage_in_bytes": 1000 * MIB,
            "memory/slurm/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {40 * MIB}",
        },
    ),
    "within a container": (
        "3:cpu,memory:/a\\x2db.scope/inner",
        [("/a\\134x2db.scope", "/cpu,memory", "cgroup", ",cpu,memory")],
        {"cpu,memory/inner/memory.limit_in_bytes": 64 * MIB},
    ),
    "a pod's, unseen": (
        "4:memory:/",
        V1,
        {"memory/memory.stat": f"hierarchical_memory_limit {64 * MIB}"},
    ),
    "version 2, hybrid": (
        "1:name=systemd:/\n0::/job",
        [("/", "/unified", "cgroup2", "")],
        {"unified/job/memory.max": 64 * MIB},
    ),
    "memory.high": (
        "0::/a/b",
        [("/", "", "cgroup2", "")],
        {"a/b/memory.max": "max", "a/memory.high": 64 * MIB},
    ),
}


@needs_root
@pytest.mark.parametrize("layout", LIMITS)
def test_memory_above_a_cgroups_limit_is_refused(tmp_path, layout):
    prefix = in_cgroups(tmp_path, *LIMITS[layout])
    done = run_with(prefix, "serve", "--listen", "127.0.0.1:0", "--memory", "128MiB")
    assert_refused(done, "only 64 MiB is available under the limit of the cgroup", status=1)
    with Node(*SMALL, prefix=prefix) as node:
        assert node.blocks() == 0


@needs_root
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")
def test_a_cpu_quota_of_version_1_limits_the_threads(tmp_path):
    def threads_under(quota):
        files = {
            "cpu,cpuacct/job/cpu.cfs_quota_us": quota,
            "cpu,cpuacct/job/cpu.cfs_period_us": 100,
        }
        mounts = [("/", "/cpu,cpuacct", "cgroup", ",cpu,cpuacct")]
        prefix = in_cgroups(tmp_path, "2:cpu,cpuacct:/job/step", mounts, files)
        with Node(*SMALL, "--experts", model, prefix=prefix) as node:
            names = [each.read_text() for each in Path(f"/proc/{node.pid}/task").glob("*/comm")]
            return names.count("towpath-copy\n")

    model = Checkpoint().save(tmp_path / "model")
    assert threads_under(50) == 0 < threads_under(-1)


@pytest.mark.parametrize("start", ["~", "file://{}", "file://localhost{}", "FILE:{}"])
def test_paths_may_start_at_home_or_be_file_urls(tmp_path, monkeypatch, connect, start):
    home, elsewhere = tmp_path / "my home", tmp_path / "elsewhere"
    home.mkdir()
    elsewhere.mkdir()
    start = start.format(quote(str(home)))
    Checkpoint().save(home / "model")
    (home / "node.toml").write_text(
        f'disk = "{start}/kv"\ndisk_size = "1MiB"\nexperts = "{start}/model"\n'
    )
    monkeypatch.chdir(elsewhere)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("TOWPATH_CREDENTIALS", f"{start}/keys")
    with Node(*SMALL, f"--config={start}/node.toml", f"--socket={start}/s") as node:
        assert connect(node)("store") == 8 and (home / "s").is_socket()
        assert towpath("purge", "--node", node.address, "--salt", "other").returncode == 0
    table = ("--tier", f"disk.path={start}/kv", "--tier", "disk.size=1MiB")
    with Node(*SMALL, *table, "--credentials", f"{start}/keys") as node:
        assert connect(node)("load") == 8
    assert sorted(os.listdir(home / "keys")) == PEMS and (home / "kv/towpath.purges").exists()
    assert os.listdir(elsewhere) == []


@pytest.mark.parametrize("setting", ["disk", "credentials", "socket", "plugin"])
def test_a_path_that_would_make_a_strange_folder_is_refused(tmp_path, setting):
    for path, words in {
        "s3://bucket/kv": 'no URL like "s3://"',
        "file://kv/cache": "three slashes",
        "$HOME/kv": "variables are not expanded",
        "scratch/kv-${USER}": "variables are not expanded",
        "~nobody-at-all/kv": "who has none",
    }.items():
        flags = ("--disk-size", "1MiB") if setting == "disk" else ()
        assert_refused(towpath("serve", *SMALL, f"--{setting}", path, *flags, cwd=tmp_path), words)
    assert set(os.listdir(tmp_path)) <= {"config"}


def test_other_odd_names_stay_as_they_are(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "$MINE").mkdir()
    names = ["./~", "a~/b", "100%20", "cost$5", "file:x", "$MINE/kv"]
    with Node(*SMALL, *(f"--disk={each}" for each in names), "--disk-size", "1MiB"):
        assert all((tmp_path / each / "towpath-0.pool").exists() for each in names)


@needs_root
@pytest.mark.parametrize("folder_exists", [False, True])
def test_a_read_only_home_names_the_way_out(tmp_path, folder_exists):
    (tmp_path / "config" / ("towpath/credentials" if folder_exists else "")).mkdir(parents=True)
    prefix = after_mounting(f"mount --bind -o ro {tmp_path} {tmp_path}")
    for command in (("serve", *SMALL), ("credentials", "create")):
        assert_refused(run_with(prefix, *command), "Read-only", "TOWPATH_CREDENTIALS", status=1)


@needs_root
def test_a_user_with_no_home_is_told_the_way_out(monkeypatch):
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_CONFIG_HOME")
    prefix = after_mounting(
        "mount --bind /dev/null /etc/passwd\nmount --bind /dev/null /etc/nsswitch.conf"
    )
    assert_refused(run_with(prefix, "serve", *SMALL), "no home folder", "TOWPATH_CREDENTIALS")


def test_a_client_with_no_credentials_is_told_the_way_out(start_node, tmp_path):
    done = towpath("status", "--node", start_node().address, "--credentials", tmp_path / "none")
    assert_refused(done, "ca.pem", "TOWPATH_CREDENTIALS", status=1)


@needs_root
@pytest.mark.skipif(SANITIZED, reason="the sanitizers need what is forbidden here")
def test_a_node_runs_in_a_strict_pod(tmp_path, monkeypatch, connect):
    """Its root is read-only, and its disk has neither O_DIRECT nor fallocate."""
    secret, disk = tmp_path / "secret", tmp_path / "disk"
    assert towpath("credentials", "create", secret / "..2030").returncode == 0
    (secret / "..data").symlink_to("..2030")
    for name in PEMS:
        (secret / name).symlink_to(f"..data/{name}")
        (secret / name).chmod(0o440)
    disk.mkdir()
    monkeypatch.setenv("TOWPATH_CREDENTIALS", str(secret))
    # Kubernetes sets these for a service named towpath.
    for name in ("PORT", "PORT_7411_TCP", "SERVICE_HOST", "SERVICE_PORT"):
        monkeypatch.setenv(f"TOWPATH_{name}", "tcp://127.0.0.1:1")
    mounts = after_mounting(
        f"mount --bind -o ro {tmp_path} {tmp_path}\nmount -t ramfs none {disk}\n"
        "mount -t tmpfs -o size=4k none /dev/shm\nmount -o remount,bind,ro /"
    )
    calls = ("io_uring_setup", "process_vm_readv", "pidfd_open", "pidfd_getfd", "mbind")
    prefix = (*mounts, *forbidding(**dict.fromkeys(calls, "EPERM")), "env", "-u", "HOME")
    with Node(*SMALL, "--disk", disk, "--disk-size", "8MiB", prefix=prefix) as node:
        peer = connect(node, transport="shm")
        for prompt in range(1, 7):
            assert (peer("store", prompt, 100), peer("flush")) == (100, 0)
        assert [peer("load", prompt, 100) for prompt in range(1, 7)] == [100] * 6
        assert "io_uring is not available" in node.log()


WITHOUT_LOCKS = forbidding(flock="ENOLCK", link="EPERM", linkat="EPERM")


def test_machines_that_share_a_home_without_locks_make_one_set_of_credentials(tmp_path, cleanup):
    with ThreadPoolExecutor(6) as pool:
        nodes = [pool.submit(Node, *SMALL, prefix=WITHOUT_LOCKS) for _ in range(6)]
    nodes = [cleanup.enter_context(each.result()) for each in nodes]
    assert [each.blocks() for each in nodes] == [0] * 6
    assert sorted(os.listdir(tmp_path / "config/towpath/credentials")) == PEMS
    assert "step 1 of 3" in run_with(WITHOUT_LOCKS, "credentials", "rotate").stdout


def test_credentials_that_another_machine_is_still_copying_are_completed(tmp_path):
    folder = tmp_path / "keys"
    assert towpath("credentials", "create", folder / ".chosen").returncode == 0
    chosen = [(folder / ".chosen" / each).read_text() for each in PEMS]
    (folder / "key.pem").write_text(chosen[2])
    with Node(*SMALL, "--credentials", folder):
        assert [(folder / each).read_text() for each in sorted(os.listdir(folder))] == chosen


def test_two_nodes_on_one_folder_without_locks_warn_and_give_no_wrong_byte(
    tmp_path, cleanup, connect
):
    flags = ("--listen", "127.0.0.1:0", "--memory", "64KiB", "--disk", tmp_path / "kv")
    nodes = [
        cleanup.enter_context(Node(*flags, "--disk-size", "1MiB", prefix=WITHOUT_LOCKS))
        for _ in range(2)
    ]
    peers = [connect(each) for each in nodes]
    for prompt in range(1, 13):
        assert (peers[prompt % 2]("store", prompt), peers[prompt % 2]("flush")) == (8, 0)
    # The peer checks every byte, and answers with an error for a wrong one.
    assert all(peers[prompt % 2]("load", prompt) in range(9) for prompt in range(1, 13))
    assert all("no other node uses its directory" in each.log() for each in nodes)
