"""Tiers and transports from outside the tree, in the stock program, and their settings."""

import subprocess
import urllib.request

import pytest
from processes import BUILD, Node, Peer, assert_refused, free_port, towpath, towpath_json

PLUGIN = BUILD / "examples/libown_tier_plugin.so"
TRANSPORTS = BUILD / "tests/libtransport_plugin.so"
BLOCKS = 8


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "größe, a=b"


@pytest.fixture
def start(start_node, folder):
    settings = "--tier", "folder.size=1MiB", "--tier", f"folder.path={folder}"
    return lambda *flags: start_node("--plugin", PLUGIN, *settings, *flags)


def check(tmp_path, text):
    (tmp_path / "node.toml").write_text(text)
    return towpath("config", "check", "node.toml", cwd=tmp_path)


def test_a_plugins_tier_serves_after_a_kill_and_is_reported_and_purged(start, connect, folder):
    node = start()
    with Peer(node) as peer:
        assert (peer("store", 1), peer("store", 2), peer("flush")) == (BLOCKS, BLOCKS, 0)
    node.kill()

    http = f"127.0.0.1:{free_port()}"
    node = start("--http", http)
    peer = connect(node)
    assert peer("load", 1) == BLOCKS
    tier = node.status()["tiers"][1]
    assert (tier["name"], tier["blocks"], tier["hit_blocks"]) == ("folder", 2 * BLOCKS, BLOCKS)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{http}/metrics"
    ) as reply:
        assert f'kv_tier_blocks{{tier="folder"}} {2 * BLOCKS}' in reply.read().decode()

    for file in folder.iterdir():
        file.write_bytes(file.read_bytes()[:-1])
    assert peer("load", 2) == 0
    towpath_json("purge", "--node", node.address)
    assert not list(folder.iterdir())


def test_an_exception_in_a_plugin_makes_only_its_tier_unhealthy(start, connect, folder):
    node = start()
    peer = connect(node)
    assert (peer("store"), peer("flush")) == (BLOCKS, 0)
    # A folder that is not empty cannot be removed, and std::filesystem throws.
    obstacle = next(folder.iterdir())
    obstacle.unlink()
    (obstacle / "inside").mkdir(parents=True)
    assert_refused(towpath("purge", "--node", node.address), "threw an exception", status=1)
    assert "the folder tier" in node.status()["tiers"][1]["problem"]
    assert (peer("store", 2), peer("load", 2)) == (BLOCKS, BLOCKS)
    (obstacle / "inside").rmdir()
    assert peer("flush") == 0 and len(list(folder.iterdir())) == BLOCKS


def test_tables_give_any_tier_and_flags_beat_them_key_by_key(tmp_path):
    (tmp_path / "node.toml").write_text(f"""
        listen = "127.0.0.1:0"
        memory = "1MiB"
        plugin = "{tmp_path}/absent.so"
        [tier.folder]
        size = "1MiB"
        path = "{tmp_path}/blocks"
        [tier.disk]
        size = "1MiB"
        path = ["{tmp_path}/a", "{tmp_path}/b"]
        direct = false
        wait = "1s"
    """)
    flags = "--config", tmp_path / "node.toml", "--plugin", PLUGIN, "--tier", "folder.size=2MiB"
    with Node(*flags, "--tier", f"disk.path={tmp_path}/c") as node:
        tiers = node.status()["tiers"]
    assert [each["name"] for each in tiers] == ["memory", "disk", "folder"]
    assert tiers[2]["capacity_bytes"] == 2 << 20
    assert [path.parent.name for path in tmp_path.glob("*/*.pool")] == ["c"]
    with Node(*flags):
        assert sorted(path.parent.name for path in tmp_path.glob("*/*.pool")) == ["a", "b", "c"]


def test_a_plugins_transport_gets_its_settings(tmp_path, start_node):
    (tmp_path / "node.toml").write_text(f"""
        plugin = "{TRANSPORTS}"
        [transport_settings]
        speed = 1
        pigeon = {{ lofts = ["a", "b"], homing = true }}
    """)
    node = start_node("--config", tmp_path / "node.toml", "--transport-settings", "speed=2")
    expected = "pigeon.homing=true pigeon.lofts.0=a pigeon.lofts.1=b speed=2"
    assert f"not serving over pigeon: it got {expected}" in node.log()


def test_backends_lists_those_of_the_plugins_that_it_is_given():
    def listed(*flags):
        return {(each["kind"], each["name"]) for each in towpath_json("backends", *flags)}

    added = listed("--plugin", PLUGIN, "--plugin", TRANSPORTS) - listed()
    assert added == {("tier", "folder"), ("transport", "pigeon"), ("transport", "courier")}
    assert_refused(towpath("backends", "--plugin", "absent.so"), 'the plugin "absent.so"')


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[tier.tape]\nsize = "1g"', 'named "tape"; known: memory, disk, gds, gds_mt, folder, s3'),
        ('[tier.folder]\nsize = "1g"', "the folder tier: it needs a path"),
        ('[tier.folder]\npath = "a"', "the folder tier: it needs a size"),
        ('[tier.folder]\nsize = "lots"', 'node.toml:2: tier: folder.size: "lots" is not a size'),
        ('[tier.folder]\npaht = "a"', 'no setting "paht"; it takes size, wait, filter, path'),
        ("[tier.folder]\npath = 2024-01-02", "folder.path: must be a string or a number"),
        ("[tier.folder]", '"folder" is empty'),
        ('[tier]\nsize = "1g"', "nor a key of a table [tier.NAME]"),
        ('[[tier]]\nname = "folder"', "must be a table like [tier.NAME]"),
        ('[tiers.folder]\nsize = "1g"', "the tables are: tier, transport_settings"),
        ('[tier.s3]\nsize = "1g"', "the s3 tier: it needs a url"),
        ('tier.disk = {size = "1g", path = "a", direct = "maybe"}', 'direct: "maybe" is neither'),
        ('disk = "a"\ndisk_size = "1g"\ntier.disk.size = "1g"', "the disk tier is given twice"),
        ('[transport_settings]\nmemory = "1g"', "put it above all tables"),
        ('transport_settings = "fast"', '"fast" is not like KEY=VALUE'),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, text, message):
    assert_refused(check(tmp_path, f'plugin = "{PLUGIN}"\n{text}\n'), "error: node.toml", message)


def test_a_library_that_is_no_plugin_of_this_release_is_refused(tmp_path):
    def build(name, source):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / name]
        subprocess.run(command, input=source, text=True, check=True)

    build("plain.so", "int other;")
    build("later.so", "unsigned towpath_plugin = 1000;")
    for name, cause in (
        ("absent.so", "No such file"),
        ("node.toml", "cannot be loaded"),
        ("plain.so", "does not define towpath_plugin"),
        ("later.so", "has the plugin version 1000"),
    ):
        assert_refused(check(tmp_path, f'plugin = "{name}"'), f'the plugin "{name}"', cause)
