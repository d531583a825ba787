"""S3 and etcd over TLS, with the wheel's own libcurl and the system's certificates."""

import shutil
import subprocess
from pathlib import Path

import pytest
from etcd import Etcd
from minio import KEY_ID, SECRET, Minio
from processes import Node, run, wait_until


@pytest.fixture
def keys(tmp_path):
    """A folder with a certificate for the loopback address, which nothing trusts yet."""
    (folder := tmp_path / "keys").mkdir()
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    files = ["-keyout", folder / "key.pem", "-out", folder / "cert.pem"]
    run("openssl", *request, *files, "-addext", "subjectAltName=IP:127.0.0.1")
    shutil.copy(folder / "cert.pem", folder / "ca.pem")
    return folder


@pytest.fixture
def system(tmp_path):
    """The start of a command, for a system whose libcurl and OpenSSL settings are of no use."""
    (tmp_path / "libcurl.so.4").write_text("not a library")
    (tmp_path / "openssl.cnf").write_text(
        "config_diagnostics=1\nopenssl_conf=a\n[a]\nproviders=b\n[b]\nfips=c\n[c]\nactivate=1\n"
    )
    unset = [f"-u{name}" for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "AWS_CA_BUNDLE")]
    account = [f"AWS_ACCESS_KEY_ID={KEY_ID}", f"AWS_SECRET_ACCESS_KEY={SECRET}"]
    useless = [f"LD_LIBRARY_PATH={tmp_path}", f"OPENSSL_CONF={tmp_path}/openssl.cnf"]
    return ["env", *unset, *account, *useless, "no_proxy=127.0.0.1"]


@pytest.fixture(
    params=[
        "SSL_CERT_FILE",
        "SSL_CERT_DIR",
        "ssl/certs/ca-certificates.crt",
        "pki/tls/certs/ca-bundle.crt",
    ]
)
def trusting(request, system, keys):
    """The same, where the system trusts the certificate in one of the usual ways."""
    if request.param == "SSL_CERT_FILE":
        return [*system, f"SSL_CERT_FILE={keys}/ca.pem"]
    if request.param == "SSL_CERT_DIR":
        (folder := keys / "hashed").mkdir()
        shutil.copy(keys / "ca.pem", folder)
        run("openssl", "rehash", folder)
        return [*system, f"SSL_CERT_DIR={folder}"]
    if subprocess.run(["unshare", "-rm", "true"]).returncode != 0:
        pytest.skip("it needs a mount namespace, for an /etc of its own")
    bundle = f"mount -t tmpfs none /etc && install -D {keys}/ca.pem /etc/{request.param}"
    return ["unshare", "-rm", "sh", "-c", f'{bundle} && exec "$@"', "sh", *system]


@pytest.fixture
def bucket(cleanup, tmp_path, keys):
    server = cleanup.enter_context(Minio(tmp_path / "minio", tls=keys))
    server.client.create_bucket(Bucket="cache")
    return server


SMALL = ["--listen", "127.0.0.1:0", "--memory", "64MiB"]


def test_s3_keeps_blocks(shared, trusting, bucket):
    program = shared("3.12").program
    with Node(*SMALL, "--s3", f"{bucket.endpoint}/cache", prefix=trusting, program=program) as node:
        run(program, "replay", "--node", node.address, "--bytes-per-token", 1)
        wait_until(lambda: len(bucket.objects()) > 1)
        assert "libcurl-towpath.so" in Path(f"/proc/{node.pid}/maps").read_text()


def test_etcd_lists_the_node(shared, trusting, keys, cleanup, tmp_path):
    etcd = cleanup.enter_context(Etcd(tmp_path / "etcd", tls=keys))
    flags = ["--join", f"etcds://{etcd.address}"]
    flags += ["--etcd-cert", keys / "cert.pem", "--etcd-key", keys / "key.pem"]
    with Node(*SMALL, *flags, prefix=trusting, program=shared("3.12").program):
        wait_until(lambda: etcd.keys_under(""))


def test_a_server_that_the_system_does_not_trust_is_refused(shared, system, bucket):
    serve = [*system, shared("3.12").program, "serve", *SMALL, "--s3", f"{bucket.endpoint}/cache"]
    done = subprocess.run(serve, capture_output=True, text=True, timeout=60)
    assert done.returncode != 0 and "certificate" in done.stderr
