import pytest
import towpath
from foreign_stage import OtherStage
from namespaces import can_make_namespaces, machines


@pytest.fixture(scope="session", autouse=True)
def other_machines():
    """Mooncake listens on all interfaces, so every test has a network of its own making."""
    if not can_make_namespaces():
        pytest.skip("network namespaces need root and iproute2")
    with machines(2) as made:
        yield made


@pytest.fixture(params=["nixl", "mooncake"])
def kind(request):
    return request.param


@pytest.fixture
def here(kind, cleanup):
    def make(**options):
        relay = towpath.create_relay(kind, **{"credits": 1, "slot_size_mb": 16} | options)
        cleanup.callback(relay.close, 0)
        return relay

    return make


@pytest.fixture
def there(kind, cleanup):
    def make(**options):
        stage = OtherStage(kind, **{"credits": 1, "slot_size_mb": 16} | options)
        cleanup.callback(stage.kill)
        return stage

    return make
