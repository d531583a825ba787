"""A real etcd server."""

import shutil
import subprocess

from processes import Process, free_port, wait_until

MISSING = not (shutil.which("etcd") and shutil.which("etcdctl"))


class Etcd(Process):
    """With `tls`, a folder of credentials, it serves only clients that show those."""

    def __init__(self, folder, host="127.0.0.1", port=None, tls=None, extra=()):
        self.port = port or free_port()
        self.address = f"{host}:{self.port}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        flags = ["--data-dir", folder, "--listen-peer-urls", f"http://127.0.0.1:{free_port()}"]
        flags += ["--listen-client-urls", self.url, "--advertise-client-urls", self.url]
        flags += ["--heartbeat-interval", "20", "--election-timeout", "100", *extra]
        self.keys = []
        if tls:
            ca, cert, key = (tls / f"{name}.pem" for name in ("ca", "cert", "key"))
            flags += ["--client-cert-auth", "--trusted-ca-file", ca]
            flags += ["--cert-file", cert, "--key-file", key]
            self.keys = ["--cacert", ca, "--cert", cert, "--key", key]
        super().__init__("etcd", *flags)
        wait_until(self._answers)

    def _answers(self):
        done = self.control("endpoint", "health")
        return done.returncode == 0 or "user name is empty" in done.stdout + done.stderr

    def control(self, *arguments):
        command = ["etcdctl", "--endpoints", self.url, *self.keys, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True)

    def keys_under(self, prefix):
        return self.control("get", "--prefix", "--keys-only", prefix).stdout.split()
