"""Names with many addresses and machines with many interfaces, all in namespaces of their own."""

import etcd
import pytest
from namespaces import OWN_HOST, Hosts, can_make_namespaces, ip, machines
from processes import BUILD, Node, Process, wait_until

pytestmark = pytest.mark.skipif(
    not can_make_namespaces(), reason="this user cannot make namespaces"
)


@pytest.fixture
def three(cleanup):
    return cleanup.enter_context(machines(3))


@pytest.fixture
def hosts(tmp_path):
    return Hosts(tmp_path)


@pytest.fixture
def start(cleanup, hosts):
    def start_on(machine, *flags, listen="0.0.0.0:7411"):
        flags = ("--listen", listen, "--memory", "1MiB", *flags)
        node = cleanup.enter_context(Node(*flags, prefix=(*machine.prefix, *hosts.prefix)))
        node.address = f"{machine.host}:7411"
        return node

    return start_on


def wait_for_members(*nodes):
    wanted = sorted(node.address for node in nodes)
    for node in nodes:
        wait_until(lambda node=node: node.members() == wanted)


def absent(node):
    return {each["address"]: each["problem"] for each in node.status()["absent"]}


def put_before_eth0(machine, name, address, busy):
    """The kernel lists interfaces by their numbers, so eth0 is made anew after the other."""
    inside = f"-n {machine.name}"
    ip(f"link del {machine.cable}")
    ip(f"{inside} link add {name} up type {'veth peer inner' if busy else 'bridge'}")
    if busy:
        ip(f"{inside} link set inner up")
    ip(f"{inside} address add {address} dev {name}")
    ip(f"link add {machine.cable} up master switch type veth peer eth0 netns {machine.name}")
    ip(f"{inside} address add {machine.host}/24 dev eth0")
    ip(f"{inside} link set eth0 up")


def test_a_name_with_every_address_gives_one_cluster(three, hosts, start, connect):
    hosts.set(cache=[each.host for each in three])
    nodes = [start(each, "--join", "cache:7411") for each in three]
    assert len(nodes[2].members()) == 3
    wait_for_members(*nodes)
    assert (connect(nodes[0])("store"), connect(nodes[2])("load")) == (8, 8)
    assert [absent(each) for each in nodes] == [{}] * 3


def test_a_name_is_followed_from_before_it_exists(three, hosts, start):
    first, second = start(three[0], "--join", "cache:7411"), start(three[1])
    assert "cannot resolve cache" in absent(first)["cache:7411"]
    hosts.set(cache=[three[0].host, three[1].host])
    wait_for_members(first, second)

    # The first address still answers, so only a new look-up can find the third.
    third = start(three[2])
    second.kill()
    hosts.set(cache=[three[0].host, three[2].host])
    wait_for_members(first, third)
    wait_until(lambda: absent(first) == {})


@pytest.mark.parametrize("silent", ["fd77::99", "10.77.0.99"])
def test_a_client_passes_over_an_address_that_is_silent(three, hosts, start, cleanup, silent):
    start(three[0])
    client = three[1]
    ip(f"-n {client.name} address add fd77::11/64 dev eth0 nodad")
    ip(f"-n {client.name} neighbour add {silent} lladdr 02:00:00:00:00:99 dev eth0")
    hosts.set(cache=[silent, three[0].host])
    preference = hosts.path.with_name("gai.conf")
    # The resolver is made to put the silent one first.
    first = silent if ":" in silent else f"::ffff:{silent}"
    preference.write_text(f"precedence {first}/128 100\nprecedence ::/0 10\nlabel ::/0 1\n")
    script = f'mount --bind {preference} /etc/gai.conf && exec "$@"'
    inside = (*client.prefix, *hosts.prefix, "sh", "-c", script, "sh")
    with Process(*inside, "getent", "ahosts", "cache") as resolver:
        assert resolver.process.stdout.readline().split()[0] == silent
    peer = cleanup.enter_context(Process(*inside, BUILD / "bin/kv_peer", "cache:7411", "tcp"))
    print("store 1 8 30000\nload 1 8 30000", file=peer.process.stdin, flush=True)
    assert [peer.process.stdout.readline() for _ in range(3)] == ["connected\n", "8\n", "8\n"]


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
def test_dockers_bridge_is_not_advertised(three, start, connect, busy):
    for each in three:
        put_before_eth0(each, "docker0", "172.17.0.1/16", busy)
    first = start(three[0])
    nodes = [first, *(start(each, "--join", first.address) for each in three[1:])]
    wait_for_members(*nodes)
    assert (connect(nodes[0])("store"), connect(nodes[2])("load")) == (8, 8)


@pytest.mark.parametrize("guide", ["default route", "list", "etcd"])
def test_of_two_networks_the_one_that_leads_to_the_peers_is_advertised(
    three, start, cleanup, tmp_path, guide
):
    join = ",".join(f"{each.host}:7411" for each in three[:2])
    if guide == "etcd":
        if etcd.MISSING:
            pytest.skip("it needs Debian's etcd-server and etcd-client")
        join = f"etcd://{cleanup.enter_context(etcd.Etcd(tmp_path / 'etcd', OWN_HOST)).address}"
    for each in three[:2]:
        put_before_eth0(each, "eno1", "192.168.5.1/24", busy=True)
        ip(f"-n {each.name} route add default dev {'eth0' if guide == 'default route' else 'eno1'}")
    first = start(three[0], *(() if guide == "default route" else ("--join", join)))
    wait_for_members(first, start(three[1], "--join", join))


def test_members_with_one_address_or_with_one_that_leads_nowhere_are_reported(three, start):
    first = start(three[0], "--advertise", "127.0.0.1")
    twin = start(three[1], "--advertise", "127.0.0.1", "--join", first.address)
    start(three[2], "--advertise", f"{three[2].host}:1", "--join", first.address)
    for node in (first, twin):
        wait_until(lambda node=node: "the same address 127.0.0.1:7411" in node.log())
    wait_until(lambda: f"that it advertises ({three[2].host}:1" in first.log())
    warnings = first.status()["members"][0]["warnings"]
    assert [each["kind"] for each in warnings] == ["member_address"] * 2


def test_a_host_name_that_stands_for_loopback(three, hosts, start):
    hosts.set(own=["127.0.1.1"], other=[three[1].host])
    assert "stands for 127.0.1.1" in start(three[2], listen="own:7411").log()
    put_before_eth0(three[0], "eno1", "192.168.5.1/24", busy=True)
    wait_for_members(start(three[0], "--join", "own:7411,other:7411"), start(three[1]))
