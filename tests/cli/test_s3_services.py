"""S3 as clouds run it: keys that come from elsewhere and expire, busy servers, and redirects.

Every server here is a mock on loopback.
"""

import json
import socket
import subprocess
import threading
import time
from datetime import UTC, datetime
from email.utils import formatdate
from urllib.parse import parse_qsl

import pytest
from minio import isolate_aws
from processes import assert_refused, free_port, towpath, wait_until
from web_servers import FaultyS3, WebServer, error


@pytest.fixture
def variables(monkeypatch, tmp_path):
    def set_all(**values):
        for name, value in values.items():
            monkeypatch.setenv(name, str(value))

    isolate_aws(monkeypatch, tmp_path)
    set_all(AWS_ENDPOINT_URL_STS=f"http://127.0.0.1:{free_port()}")
    return set_all


@pytest.fixture
def s3(cleanup, variables):
    return cleanup.enter_context(FaultyS3())


@pytest.fixture
def save_keys(tmp_path):
    def save(name):
        text = f"[default]\naws_access_key_id = {name}\naws_secret_access_key = hunter2\n"
        (tmp_path / "draft").write_text(text)
        (tmp_path / "draft").rename(tmp_path / "aws-credentials")

    save("first")
    return save


def serve(s3, *flags):
    flags = ("--listen", "127.0.0.1:0", "--memory", "1MiB", "--s3", f"{s3.url}/cache", *flags)
    return towpath("serve", *flags, timeout=60)


def tier(node):
    return node.status()["tiers"][-1]


class Issuer:
    """Hands out keys that last for `seconds`, and has a bucket take only those."""

    def __init__(self, s3, seconds):
        self.seconds, self.ends, self.refused, self.is_down = seconds, {}, [], False
        s3.fault = self.judge

    def issue(self):
        name = f"key{len(self.ends)}"
        self.ends[name] = int(time.time()) + self.seconds
        return {
            "AccessKeyId": name,
            "SecretAccessKey": "hunter2",
            "SessionToken": f"hunter2+{name}",
            "Expiration": datetime.fromtimestamp(self.ends[name], UTC).isoformat(),
        }

    def judge(self, request):
        token = request.headers["x-amz-security-token"]
        if token == f"hunter2+{request.key_id}" and time.time() < self.ends[request.key_id]:
            return None
        self.refused.append(request)
        return error(400, "ExpiredToken")

    def answer(self, request):
        if self.is_down:
            return 503, "", {}
        if request.method == "GET":
            keys = self.issue()
            return 200, json.dumps({"Token": keys.pop("SessionToken"), **keys}), {}
        action = dict(parse_qsl(request.body.decode()))["Action"]
        keys = "".join(f"<{name}>{value}</{name}>" for name, value in self.issue().items())
        result = f"<{action}Result><Credentials>{keys}</Credentials></{action}Result>"
        return 200, f"<{action}Response>{result}</{action}Response>", {}


@pytest.mark.parametrize("source", ["process", "web identity", "container"])
def test_keys_are_fetched_and_renewed_before_they_expire(
    source, s3, variables, cleanup, start_node, connect, tmp_path
):
    issuer = Issuer(s3, seconds=4)
    service = cleanup.enter_context(WebServer(issuer.answer))
    token = tmp_path / "token"
    token.write_text("hunter2 one+\n")
    if source == "process":
        (tmp_path / "my keys").write_text(json.dumps({"Version": 1, **issuer.issue()}))
        (tmp_path / "aws-config").write_text(
            f'[default]\ncredential_process = cat "{tmp_path}/my keys"\n'
        )
    elif source == "web identity":
        variables(AWS_WEB_IDENTITY_TOKEN_FILE=token, AWS_ROLE_ARN="arn:aws:iam::1:role/a+b")
        variables(AWS_ENDPOINT_URL_STS=service.url)
    else:
        variables(AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{service.url}/v1/credentials?id=1")
        variables(AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=token)
    node = start_node("--s3", f"{s3.url}/cache", "--log-level", "debug")
    issuer.seconds = 3600
    token.write_text("hunter2 two+\n")
    if source == "process":
        (tmp_path / "my keys").write_text(json.dumps({"Version": 1, **issuer.issue()}))
    peer, prompts = connect(node), iter(range(1, 10_000))

    def uses_new_keys():
        assert (peer("store", next(prompts), 1), peer("flush")) == (1, 0)
        return s3.requests[-1].key_id == "key1"

    wait_until(uses_new_keys)
    assert time.time() < issuer.ends["key0"] and issuer.refused == []
    assert "hunter2" not in node.log() + json.dumps(node.status())
    if source == "web identity":
        forms = [dict(parse_qsl(each.body.decode())) for each in service.requests]
        assert [each["WebIdentityToken"] for each in forms] == ["hunter2 one+", "hunter2 two+"]
        assert forms[0]["RoleArn"] == "arn:aws:iam::1:role/a+b"
    elif source == "container":
        tokens = [each.headers["Authorization"] for each in service.requests]
        assert tokens == ["hunter2 one+", "hunter2 two+"]


def test_an_agent_that_is_late_costs_only_the_tier_and_only_until_then(
    s3, variables, cleanup, start_node, connect
):
    issuer = Issuer(s3, seconds=3600)
    agent = cleanup.enter_context(WebServer(issuer.answer))
    variables(AWS_CONTAINER_CREDENTIALS_FULL_URI=agent.url)
    issuer.is_down = True
    threading.Timer(1, setattr, (issuer, "is_down", False)).start()
    peer = connect(start_node("--s3", f"{s3.url}/cache"))
    assert (peer("store"), peer("flush"), len(s3.objects)) == (8, 0, 8)
    assert len(issuer.ends) == 1


@pytest.mark.parametrize(
    ("profile", "words", "status"),
    [
        ("sso_session = work", "uses SSO", 2),
        ("role_arn = r\nmfa_serial = m\nsource_profile = b", "mfa_serial", 2),
        ("role_arn = r\ncredential_source = Ec2InstanceMetadata", "Ec2InstanceMetadata", 2),
        ("role_arn = r", "no source_profile", 2),
        (
            "role_arn=r\nsource_profile=b\n[profile b]\nrole_arn=r\nsource_profile=default",
            "circle",
            2,
        ),
        ("web_identity_token_file = /dev/null", "role_arn", 2),
        ("credential_process = echo hunter2; echo log in first >&2; false", "log in first", 1),
        ("credential_process = echo hunter2", "not a JSON object", 2),
        ('credential_process = echo \'{"SecretAccessKey": "hunter2"}\'', "AccessKeyId", 2),
        ("credential_process = yes hunter2", "printed over", 2),
    ],
)
def test_a_profile_that_cannot_work_is_refused_by_name(s3, tmp_path, profile, words, status):
    (tmp_path / "aws-config").write_text(f"[default]\n{profile}\n")
    done = serve(s3)
    assert_refused(done, words, status=status)
    assert "hunter2" not in done.stderr and s3.requests == []


def test_an_agent_is_not_asked_in_the_clear_nor_for_a_profile_that_is_missing(
    s3, variables, cleanup
):
    agent = cleanup.enter_context(WebServer(Issuer(s3, 3600).answer))
    # This address would lead to the mock, but is not spelled as loopback.
    variables(AWS_CONTAINER_CREDENTIALS_FULL_URI=f"http://0.0.0.0:{agent.server_port}/")
    assert_refused(serve(s3), "must be https")
    variables(AWS_CONTAINER_CREDENTIALS_FULL_URI=agent.url)
    assert_refused(serve(s3, "--s3-profile", "wrok"), 'no profile "wrok"')
    assert agent.requests == []


def test_a_credential_process_that_hangs_does_not_hold_up_the_start(
    s3, start_node, connect, tmp_path
):
    command = f"cd {tmp_path}; until cat keys || ! kill -0 $PPID; do sleep 0.1; done"
    (tmp_path / "aws-config").write_text(f"[default]\ncredential_process = {command}\n")
    node = start_node("--s3", f"{s3.url}/cache")
    assert "S3 keys has not answered" in tier(node)["problem"]
    (tmp_path / "draft").write_text(json.dumps(Issuer(s3, 3600).issue()))
    (tmp_path / "draft").rename(tmp_path / "keys")
    wait_until(lambda: tier(node)["problem"] == "")
    peer = connect(node)
    assert (peer("store"), peer("flush"), len(s3.objects)) == (8, 0, 8)


@pytest.mark.parametrize("file_lags", [0, 1])
def test_keys_rotate_with_requests_in_flight(s3, save_keys, start_node, connect, file_lags):
    node = start_node("--s3", f"{s3.url}/cache")
    together = threading.Barrier(8, lambda: threading.Timer(file_lags, save_keys, ["next"]).start())
    waited = set()

    def refuse_the_first(request):
        if request.key_id == "next":
            return None
        if request.path not in waited:
            waited.add(request.path)
            together.wait(30)
        return error(403, "InvalidAccessKeyId")

    s3.fault = refuse_the_first
    peer = connect(node)
    assert (peer("store"), peer("flush"), tier(node)["failures"]) == (8, 0, 0)
    assert len(s3.objects) == 8


@pytest.mark.parametrize(
    "reply",
    [error(503, "SlowDown"), error(429, "TooManyRequests", Retry_After=2), False],
    ids=["503", "429", "hang-up"],
)
def test_a_busy_server_is_waited_for(s3, save_keys, start_node, connect, reply):
    node = start_node("--s3", f"{s3.url}/cache")
    peer, before, busy_until = connect(node), len(s3.requests), time.monotonic() + 1.2
    s3.fault = lambda request: reply if time.monotonic() < busy_until else None
    assert (peer("store", 1, 1), peer("flush"), tier(node)["failures"]) == (1, 0, 0)
    puts = [each for each in s3.requests[before:] if each.method == "PUT"]
    assert 2 <= len(puts) <= (2 if reply and reply[2] else 8)


def test_a_connect_that_times_out_is_tried_again(s3, save_keys, start_node, connect, cleanup):
    node = start_node("--s3", f"{s3.url}/cache")
    # A full backlog makes the kernel drop further connects without an answer.
    s3.shutdown()
    s3.socket.listen(0)
    filler = socket.create_connection(s3.server_address)
    peer = connect(node)
    assert peer("store", 1, 1) == 1
    peer.begin("flush")
    time.sleep(3.3)
    filler.close()
    s3.socket.listen(64)
    s3.__enter__()
    assert (peer.answer(), len(s3.objects)) == (0, 1)
    assert "Timeout" not in node.log() and "timed out" not in node.log()


def test_a_service_with_only_virtual_hosts_and_the_first_listing(
    s3, save_keys, start_node, connect
):
    refusal = error(400, "PathStyleRequestNotAllowed")
    s3.fault = lambda request: None if request.headers["Host"].startswith("cache.") else refusal
    assert_refused(serve(s3), "s3_addressing_style")
    flags = (
        "--s3",
        f"http://localhost:{s3.server_port}/cache/p",
        "--s3-addressing-style",
        "virtual",
    )
    peer = connect(start_node(*flags))
    assert (peer("store", 1, 12), peer("flush")) == (12, 0)
    assert connect(start_node(*flags))("load", 1, 12) == 12


@pytest.mark.parametrize(
    "redirect",
    [
        error(301, "PermanentRedirect", x_amz_bucket_region="eu-west-1"),
        error(400, "AuthorizationHeaderMalformed", "<Region>eu-west-1</Region>"),
    ],
    ids=["header", "body"],
)
def test_a_bucket_in_another_region_is_followed(s3, save_keys, start_node, connect, redirect):
    s3.fault = lambda request: None if request.region == "eu-west-1" else redirect
    node = start_node("--s3", f"{s3.url}/cache")
    peer = connect(node)
    assert (peer("store"), peer("flush")) == (8, 0)
    assert node.log().count("is in the region eu-west-1") == 1
    s3.fault = lambda request: redirect
    assert_refused(serve(s3), "the bucket is in eu-west-1")


def test_a_wrong_clock_is_named(s3, save_keys):
    date = formatdate(time.time() - 3600, usegmt=True)
    s3.fault = lambda request: error(403, "RequestTimeTooSkewed", Date=date)
    assert_refused(serve(s3), "clock is 60 minutes ahead", status=1)


def test_a_proxy_is_used_except_for_loopback(s3, save_keys, variables, start_node, cleanup):
    proxy = cleanup.enter_context(FaultyS3())
    variables(http_proxy=proxy.url, no_proxy="")
    assert tier(start_node("--s3", f"{s3.url}/cache"))["problem"] == ""
    assert s3.requests and not proxy.requests
    assert tier(start_node("--s3", f"http://0.0.0.0:{s3.server_port}/cache"))["problem"] == ""
    assert proxy.requests


def test_a_private_authority_is_named_as_for_other_programs(
    save_keys, variables, start_node, cleanup, monkeypatch, tmp_path
):
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /O=test"
    request += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(request.split(), check=True, capture_output=True, cwd=tmp_path)
    s3 = cleanup.enter_context(FaultyS3(tls=tmp_path))
    assert_refused(serve(s3), "AWS_CA_BUNDLE", status=1)
    variables(SSL_CERT_FILE=tmp_path / "cert.pem", HOME=tmp_path)
    assert tier(start_node("--s3", f"{s3.url}/cache"))["problem"] == ""
    monkeypatch.delenv("SSL_CERT_FILE")
    (tmp_path / "aws-config").write_text("[default]\nca_bundle = ~/cert.pem\n")
    assert tier(start_node("--s3", f"{s3.url}/cache"))["problem"] == ""
    variables(AWS_CA_BUNDLE=tmp_path / "absent.pem")
    assert_refused(serve(s3), "absent.pem")
