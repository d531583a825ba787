"""LMCache's settings for its NIXL storage, as the tiers of a node inside the worker."""

import copy
import os
import random

import pytest
import torch
import towpath
from lmcache_engine import CHUNK, Engine, make_config, make_metadata
from minio import KEY_ID, PROGRAM, SECRET, Minio
from towpath.lmcache import TowpathBackend
from towpath.lmcache._nixl_settings import node_settings

CHUNK_BYTES = 64 << 10
TOKENS = list(range(32 * CHUNK))
SMALL = {"nixl_buffer_device": "cpu", "nixl_buffer_size": 8 * CHUNK_BYTES}

needs_minio = pytest.mark.skipif(PROGRAM is None, reason="MinIO is not installed")


@pytest.fixture(autouse=True)
def no_aws_settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def start_minio(cleanup, tmp_path):
    def start(name):
        server = cleanup.enter_context(Minio(tmp_path / name))
        server.client.create_bucket(Bucket="cache")
        return server

    return start


def on_disk(path, backend="POSIX", chunks=32):
    return {"nixl_backend": backend, "nixl_path": path, "nixl_pool_size": chunks}


def in_bucket(**parameters):
    parameters = {"bucket": "cache", "access_key": KEY_ID, "secret_key": SECRET} | parameters
    return {"nixl_backend": "OBJ", "nixl_pool_size": 64, "nixl_backend_params": parameters}


def mapped(extra, metadata=None, **fields):
    config = make_config(extra, **{"nixl_buffer_device": "cpu"} | fields)
    return node_settings(config, make_metadata(**metadata or {}), CHUNK_BYTES)


@pytest.mark.parametrize("folders", [1, 3])
def test_posix_keeps_a_pool_of_chunks_on_disk_across_a_restart(tmp_path, folders):
    paths = [tmp_path / f"größe {number}" for number in range(folders)]
    extra = on_disk(",".join(map(str, paths)))
    with Engine(extra, **SMALL) as engine:
        kv = engine.store(TOKENS)
        assert torch.equal(engine.retrieve(TOKENS), kv)
    sizes = [sum(file.stat().st_size for file in path.rglob("*.pool")) for path in paths]
    assert all(sizes) and 32 * CHUNK_BYTES < sum(sizes) < 48 * CHUNK_BYTES
    with Engine(extra, **SMALL) as engine:
        assert torch.equal(engine.retrieve(TOKENS), kv)


def test_scattered_chunks_pass_through_a_smaller_buffer(tmp_path):
    with Engine(on_disk(str(tmp_path)), **SMALL) as engine:
        keys, layout = engine.keys(TOKENS), (engine.metadata.get_shapes(), [torch.bfloat16])
        chunks = [engine.cpu.allocate(*layout) for _ in keys]
        random.Random(1).shuffle(chunks)
        kv = torch.cat([chunk.tensor.normal_() for chunk in chunks], dim=2)
        engine.plugin.batched_submit_put_task(keys, chunks)[0].result()
        # Every other one, so that the loads are scattered too.
        for chunk in sorted(chunks, key=lambda each: each.data_ptr)[::2]:
            chunks.remove(chunk)
            chunk.ref_count_down()
        loaded = engine.plugin.batched_get_blocking(keys)
        assert torch.equal(torch.cat([chunk.tensor for chunk in loaded], dim=2), kv)
        for chunk in chunks + loaded:
            chunk.ref_count_down()


def test_workers_and_replicas_share_one_nixl_path(tmp_path, cleanup):
    def start(worker):
        metadata = {"worker_id": worker}
        return cleanup.enter_context(Engine(on_disk([str(tmp_path)]), metadata, **SMALL))

    engines = [start(worker) for worker in (0, 1, 0)]
    stored = [engine.store(TOKENS) for engine in engines]
    for engine, kv in zip(engines, stored, strict=True):
        assert torch.equal(engine.retrieve(TOKENS), kv)


@needs_minio
def test_obj_keeps_chunks_in_the_bucket_and_leaves_the_configuration_alone(start_minio):
    server, environment = start_minio("one"), dict(os.environ)
    extra = in_bucket(endpoint_override=f"127.0.0.1:{server.port}", scheme="http")
    with Engine(extra, nixl_buffer_device="cpu", nixl_buffer_size=64 * CHUNK_BYTES) as engine:
        kv = engine.store(TOKENS)
        assert dict(os.environ) == environment
    assert len(server.objects()) == 32
    with Engine(extra, **SMALL) as engine:
        assert torch.equal(engine.retrieve(TOKENS), kv)


@needs_minio
def test_each_worker_takes_its_turn_in_the_endpoint_list(start_minio):
    servers = [start_minio("one"), start_minio("two")]
    extra = in_bucket(endpoint_override=servers[0].endpoint)
    extra["nixl_endpoint_list"] = [each.endpoint for each in servers]
    for worker in range(3):
        metadata = {"worker_id": 8 + worker, "local_worker_id": worker, "world_size": 16}
        with Engine(extra, metadata, **SMALL) as engine:
            engine.store(TOKENS[: 2 * CHUNK])
    prefixes = [{key.split("/")[0] for key in each.objects()} for each in servers]
    assert prefixes == [{"towpath-worker-8", "towpath-worker-10"}, {"towpath-worker-9"}]


@needs_minio
def test_the_callers_configuration_is_unchanged(start_minio):
    extra = in_bucket() | {"nixl_endpoint_list": [start_minio("one").endpoint]}
    extra["towpath.settings"] = {"policy": "lru"}
    config = make_config(extra, nixl_buffer_device="cuda", nixl_buffer_size=1_000_001)
    before = copy.deepcopy(config.to_dict())
    TowpathBackend("cpu", config, make_metadata(), object()).close()
    assert config.to_dict() == before


@needs_minio
def test_wrong_keys_stop_the_start_and_stay_secret(start_minio):
    extra = in_bucket(endpoint_override=start_minio("one").endpoint, secret_key="wrong-secret")
    with pytest.raises(towpath.Error, match="403") as refusal:
        TowpathBackend("cpu", make_config(extra, **SMALL), make_metadata(), object())
    assert "wrong-secret" not in str(refusal.value)
    assert "AWS_SECRET_ACCESS_KEY" not in os.environ


@pytest.mark.parametrize(("backend", "disk_io"), [("GDS", "gds"), ("GDS_MT", "gds_mt")])
@pytest.mark.parametrize("device", ["cpu", "cuda", "cuda:1"])
def test_gds_is_the_disk_tier_with_another_disk_io(backend, disk_io, device):
    fields = {"nixl_buffer_size": 3 * CHUNK_BYTES - 1}
    posix = mapped(on_disk("/kv"), **fields)
    assert (posix["disk"], posix["memory"]) == (["/kv/towpath-worker-0"], 3 * CHUNK_BYTES)
    assert "disk_io" not in posix
    gds = mapped(on_disk("/kv", backend), nixl_buffer_device=device, **fields)
    assert gds == posix | {"disk_io": disk_io}


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine may have GPUDirect Storage")
@pytest.mark.parametrize("backend", ["GDS", "GDS_MT"])
def test_gds_without_a_gpu_is_refused(tmp_path, backend):
    config = make_config(on_disk(str(tmp_path), backend), **SMALL | {"nixl_buffer_device": "cuda"})
    with pytest.raises(towpath.Error, match=r"(?i)disk_io|gds|gpu|cufile"):
        TowpathBackend("cpu", config, make_metadata(), object())


@pytest.mark.parametrize(
    ("extra", "fields", "cause"),
    [
        (on_disk("/kv"), SMALL | {"nixl_buffer_device": "cuda"}, "of cpu, not 'cuda'"),
        (on_disk("/kv", "GDS"), {"nixl_buffer_device": "xpu"}, "of cpu or cuda, not 'xpu'"),
        (in_bucket(), {"nixl_buffer_device": None}, "of cpu or cuda, not None"),
        (on_disk("/kv", "GDS"), {"nixl_buffer_device": "cuda"}, "needs a nixl_buffer_size"),
        (on_disk("/kv", "HF3FS"), {}, "POSIX, GDS, GDS_MT or OBJ, not 'HF3FS'"),
        (on_disk(None), {}, "needs a folder as nixl_path"),
        (on_disk(" , "), {}, "needs a folder as nixl_path"),
        (on_disk("/kv", chunks=None), {}, "nixl_pool_size must be an integer"),
        (on_disk("/kv", chunks=0), {}, "disk_size in towpath.settings"),
        (in_bucket(bucket=None), {}, "needs a bucket"),
        (in_bucket(ca_bundle="/ca.pem"), {}, "AWS_CA_BUNDLE"),
        (in_bucket() | {"nixl_endpoint_list": []}, {}, "must list some URLs"),
        (in_bucket() | {"nixl_endpoint_list": ["host:9000"]}, {}, "lacks http://"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_the_cause(extra, fields, cause):
    with pytest.raises(towpath.Error, match=cause):
        mapped(extra, **fields)
