"""Every argument of every public callable gets every bad value, and none is silently ignored."""

import asyncio
import inspect
import itertools
import warnings

import numpy as np
import pytest
import towpath
from checkpoints import Checkpoint
from towpath import _foreign_relays, _rdma, _relay_types, backends

MODEL = {"model": "m", "layers": 1, "kv_heads": 1, "head_size": 4, "dtype": "float32"}
TOKENS = list(range(16))


class Broken:
    """Whatever is asked of it raises, as with a lazy proxy whose target is gone."""

    def fail(self, *_):
        raise RuntimeError("it is broken")

    __str__ = __repr__ = __bool__ = __index__ = __float__ = __iter__ = __fspath__ = tolist = fail


def bad_values():
    cycle = {}
    cycle["again"] = cycle
    numbers = [5, -1, 1.5, float("nan"), 1j, 2**64, 10**400, -(10**5000), True]
    # None of these can name a host.
    texts = ["[:", "a\0b", "\ud800", b"\xff"]
    lists = [[1], [None], [[1]], [("a", 1)], [10**400], [object()], {1: 2}, {"a": None}, {3}, cycle]
    arrays = [np.zeros(2), np.zeros((2, 2), int), np.array(["a"])]
    return [None, *numbers, *texts, *lists, *arrays, range(10**30), Broken(), len]


def call(function, arguments):
    outcome = function(**arguments)
    if inspect.iscoroutine(outcome):
        outcome = asyncio.run(outcome)
    if isinstance(outcome, towpath.KVTransfer):
        outcome.wait()
    elif isinstance(outcome, towpath.Relay):
        outcome.close(timeout=0)
    elif hasattr(outcome, "__enter__"):
        with outcome:
            pass


def parameters_of(function):
    return {
        name: each
        for name, each in inspect.signature(function).parameters.items()
        if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }


def faults_of(function, good, further=()):
    """Replaces each argument in turn. `good` may have more than the function takes."""
    names = [*parameters_of(function), *further]

    def attempt(**changed):
        arguments = {name: good[name] for name in names if name in good}
        if "metadata" in arguments:
            arguments["metadata"] = good["metadata"]()
        try:
            with warnings.catch_warnings(action="ignore"):
                call(function, arguments | changed)
        except Exception as problem:
            return problem
        return None

    if problem := attempt():
        yield f"{function.__qualname__} fails with good arguments: {problem!r}"
    for name in names:
        for number, value in enumerate(bad_values()):
            if not isinstance(problem := attempt(**{name: value}), towpath.Error | None):
                yield f"{function.__qualname__}({name}=bad value {number}): {problem!r}"
        # These labels may be anything that has a text.
        useless = Broken() if name in ("request_id", "engine_id") else object()
        problem = attempt(**{name: useless})
        if not isinstance(problem, towpath.InvalidArgument) or name not in str(problem):
            yield f"{function.__qualname__}({name}=object()) does not name it: {problem!r}"


def faults_of_methods(thing, good):
    for name, member in vars(type(thing)).items():
        is_call = inspect.isfunction(member) and not name.startswith("_") and name != "close"
        if is_call and parameters_of(getattr(thing, name)):
            yield from faults_of(getattr(thing, name), good)


def kv():
    return [(np.zeros((1, 16, 4), "f4"), np.zeros((1, 16, 4), "f4"))]


def pages():
    return [np.zeros((2, 3, 16, 1, 4), "f4")]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_public_name_is_covered_below():
    covered = {"Relay", "Operation", "create_relay", "register_relay", "request_id", "backends"}
    covered |= {"KVCache", "KVWorker", "KVPool", "KVTransfer", "Experts", "ExpertProof"}
    for name in set(towpath.__all__) - covered:
        assert issubclass(getattr(towpath, name), Exception | tuple), name


def test_create_relay():
    options = [*_relay_types._NATIVE_OPTIONS, *_rdma.NAMES, "device", "engine_id"]
    good = {"name": "shm", "credits": 1, "slot_size_mb": 0.1}
    assert not list(faults_of(towpath.create_relay, good, options))


def test_the_calls_of_a_relay():
    with towpath.create_relay("shm", slot_size_mb=1) as relay:
        put = relay.put(b"x")
        relay.get(put.metadata, bytearray(1))
        assert not list(faults_of_methods(put, {}))
        good = {
            "tensor": b"x",
            "metadata": lambda: relay.put(b"x").metadata,
            "dest_tensor": bytearray(1),
            "shape": [1],
            "dtype": "uint8",
            "request_id": "r",
        }
        assert not list(faults_of_methods(relay, good))
        relay.close(timeout=0)
        assert not list(faults_of(relay.close, {}))


@pytest.mark.parametrize("states", [{}, {"state_sizes": [8], "states": [bytearray(8)]}])
def test_a_kv_cache(states):
    good = {**MODEL, "memory": "1MiB", "tokens": TOKENS, "kv": kv(), "revision": "2", **states}
    good["reason"] = "tool_call"
    assert not list(faults_of(towpath.KVCache, good))
    sizes = states.get("state_sizes")
    with towpath.KVCache(None, memory="1MiB", state_sizes=sizes, **MODEL) as cache:
        assert not list(faults_of_methods(cache, good))


def test_a_worker():
    layout = "kv_page_token_head"
    good = {"node": None, "tensors": pages(), "num_blocks": 3, "layout": layout, "wait": False}
    good |= {**MODEL, "memory": "1MiB"}
    options = set(parameters_of(towpath.KVCache)) - {"node"}
    assert not list(faults_of(towpath.KVWorker, good, options))

    def with_pool(tensors, num_blocks, layout):
        return towpath.KVWorker(**good, pools={"host": towpath.KVPool(tensors, num_blocks, layout)})

    assert not list(faults_of(with_pool, good | {"tensors": pages()}))
    with towpath.KVWorker(**good | {"wait": True}) as worker:
        order = {"source": "device", "destination": None, "src_blocks": [0]}
        assert not list(faults_of_methods(worker, order | {"keys": ["a"]}))
        assert not list(faults_of(worker.transfer, order | {"tokens": TOKENS}))
        assert not list(faults_of_methods(worker.transfer(**order, keys=["b"]), {"layer": 0}))


def test_experts(tmp_path, start_node):
    model = Checkpoint()
    address = start_node("--experts", folder := model.save(tmp_path / "m")).address
    assert not list(faults_of(towpath.Experts, {"node": address}))
    x, expert_ids, weights = model.batch()
    good = {"layer": 1, "x": x, "expert_ids": expert_ids, "weights": weights, "out": x.copy()}
    with towpath.Experts(address) as experts:
        good |= {"expert": 0, "address": start_node().address, "checkpoint": folder}
        assert not list(faults_of_methods(experts, good))


def test_the_registry():
    good = {"kind": "copy", "name": "portable", "operation": "copy", "reason": "", "path": "[:"}
    good |= {"names": [each.name for each in backends.list_backends("copy")]}
    functions = [getattr(backends, name) for name in backends.__all__ if name.islower()]
    faults = []
    try:
        for function in [*functions, towpath.register_relay, towpath.request_id]:
            faults += faults_of(function, good)
            backends.enable("copy", "portable")
            backends.mark_unavailable("copy", "portable", "")
    finally:
        backends.enable("copy", "portable")
    # There is no such plugin.
    assert [each for each in faults if not each.startswith("load_plugin fails")] == []
    with pytest.raises(towpath.InvalidArgument, match="factory"):
        towpath.register_relay("five")(5)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("credentials", 5),
        ("settings", [1]),
        ("settings", {"disk": None}),
        ("key_shapes", [5]),
        ("key_shapes", itertools.repeat((1, 4))),
        ("tls", "maybe"),
    ],
)
def test_the_error_names_the_argument_and_older_handlers_still_catch_it(name, value):
    with pytest.raises(towpath.InvalidArgument, match=name) as raised:
        towpath.KVCache(None, **MODEL, **{name: value})
    assert isinstance(raised.value, TypeError) and isinstance(raised.value, ValueError)


def test_a_timeout_too_large_for_a_float_is_named_and_false_as_text_is_false():
    with towpath.create_relay("shm", slot_size_mb=1) as relay:
        with pytest.raises(towpath.InvalidArgument, match="timeout"):
            relay.put(b"x", timeout=10**400)
        assert not relay.put(b"x", "r", stage="false").done()
        assert relay.put(b"x", "r", stage="true").done()
        relay.cleanup("r")


def test_an_option_that_no_relay_type_knows_gets_a_warning_with_the_nearest_name():
    with pytest.warns(UserWarning, match="option 'credit'.*did you mean 'credits'") as caught:
        towpath.create_relay("shm", credit=1, slot_size_mb=1).close()
    assert [each.filename for each in caught] == [__file__]

    towpath.register_relay("heron")(lambda nest="": nest)
    towpath.register_relay("goose")(lambda **options: options)
    with pytest.warns(UserWarning, match="did you mean 'nest'"):
        towpath.create_relay("heron", nets="reeds")
    with warnings.catch_warnings(action="error"):
        assert towpath.create_relay("goose", anything=1) == {"anything": 1}
        others = dict.fromkeys([*_foreign_relays.OPTIONS, "nest", "rdma_device"], "x")
        towpath.create_relay("shm", slot_size_mb=1, **others).close()


@pytest.mark.parametrize(
    ("name", "value"),
    [("rdma_traffic_class", 256), ("rdma_service_level", 16), ("rdma_pkey_index", 65536)],
)
def test_caches_routers_and_relays_check_the_same_rdma_settings(name, value):
    for start in (
        lambda **options: towpath.KVCache(None, memory="1MiB", **MODEL, **options),
        lambda **options: towpath.Experts("127.0.0.1:1", **options),
        lambda **options: towpath.create_relay(slot_size_mb=1, **options),
    ):
        with pytest.raises(towpath.InvalidArgument, match=f"{name} is {value}; it must be from 0"):
            start(rdma_device=["mlx5_0", "mlx5_1"], **{name: value})


def test_an_argument_that_another_overrules_gets_a_warning(start_node, cleanup):
    def ignored(name):
        return pytest.warns(UserWarning, match=f"{name}.* is ignored")

    with ignored("memory"):
        towpath.KVCache(start_node().address, memory="2GiB", **MODEL).close()
    with ignored("layers"):
        towpath.KVCache(None, memory="1MiB", key_shapes=[(1, 4)] * 2, **MODEL).close()
    pool = {"num_blocks": 3, "layout": "kv_page_token_head", "memory": "1MiB", **MODEL}
    with ignored("page_size"):
        worker = towpath.KVWorker(None, pages(), page_size=8, block_tokens=16, **pool)
    with worker, ignored("parent"):
        worker.transfer("device", None, tokens=TOKENS, parent="p", src_blocks=[0]).wait()
    relay = towpath.create_relay("shm", slot_size_mb=1)
    cleanup.callback(relay.close, 0)
    with ignored("receivers"):
        relay.put(b"x", dst_rank=0, receivers=2)
    with ignored("'transports'"), backends.use("transports", "tcp"):
        pass
