import os

import pytest
from tools import PATH


@pytest.fixture(scope="module", autouse=True)
def own_environment(tmp_path_factory):
    """Keeps kubectl and Helm away from the user's own clusters, and everything from proxies."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.lower().endswith("_proxy") or name.startswith(("HELM_", "KUBE", "XDG_")):
                patch.delenv(name)
        home = tmp_path_factory.mktemp("home")
        patch.setenv("HOME", str(home))
        patch.setenv("KUBECONFIG", str(home / "kubeconfig"))
        patch.setenv("PATH", PATH)
        yield
