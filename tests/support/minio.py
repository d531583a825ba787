"""A real S3 server on loopback."""

import os
import shutil

import boto3
import botocore.config
from processes import ROOT, Process, free_port, wait_until

PROGRAM = shutil.which("minio", path=f"{ROOT}/build/minio/bin:{os.environ['PATH']}")
KEY_ID, SECRET = "towpath-test-id", "hunter2/secret+key"


def isolate_aws(monkeypatch, folder):
    """Leaves the AWS variables with no keys, and with files in `folder` that do not exist yet."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(folder / "aws-config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(folder / "aws-credentials"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


class Minio(Process):
    """`tls` is a folder with its cert.pem and key.pem."""

    def __init__(self, folder, port=None, tls=None):
        self.folder, self.port = folder, port or free_port()
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        if tls:
            os.mkdir(f"{folder}-certs")
            shutil.copy(tls / "cert.pem", f"{folder}-certs/public.crt")
            shutil.copy(tls / "key.pem", f"{folder}-certs/private.key")
        quiet = [f"MINIO_{name}=off" for name in ("UPDATE", "BROWSER", "CALLHOME_ENABLE")]
        keys = [f"MINIO_ROOT_USER={KEY_ID}", f"MINIO_ROOT_PASSWORD={SECRET}"]
        # libcurl takes every name under localhost for loopback.
        keys.append("MINIO_DOMAIN=s3.localhost")
        addresses = ["--address", f"127.0.0.1:{self.port}", "--console-address"]
        server = [PROGRAM, "server", "--quiet", folder, "--certs-dir", f"{folder}-certs"]
        super().__init__("env", *quiet, *keys, *server, *addresses, f"127.0.0.1:{free_port()}")
        self.client = boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=KEY_ID,
            aws_secret_access_key=SECRET,
            verify=str(tls / "cert.pem") if tls else None,
            region_name="us-east-1",
            config=botocore.config.Config(retries={"max_attempts": 0}, proxies={}),
        )
        wait_until(self._answers)

    def _answers(self):
        try:
            return self.client.list_buckets()
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return None

    def objects(self):
        """The sizes in the bucket "cache", by key."""
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket="cache")
        return {each["Key"]: each["Size"] for page in pages for each in page.get("Contents", [])}
