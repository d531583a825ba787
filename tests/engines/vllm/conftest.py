import pytest
import transformers
from vllm_engines import Store
from vllm_models import SMALL, checkpoint, with_tokenizer


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path) as made:
        yield made


@pytest.fixture
def llama(tmp_path):
    return with_tokenizer(checkpoint(tmp_path / "llama", transformers.LlamaConfig(**SMALL)))
