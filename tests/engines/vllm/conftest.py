import logging

import pytest
import transformers
from vllm_engines import Store
from vllm_models import SMALL, checkpoint, with_tokenizer
from vllm_scheduling import MODELS, Simulated


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path) as made:
        yield made


@pytest.fixture
def llama(tmp_path):
    return with_tokenizer(checkpoint(tmp_path / "llama", transformers.LlamaConfig(**SMALL)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    sizes = {"vocab_size": 256, "hidden_size": 128, "num_attention_heads": 4}
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **sizes).save_pretrained(folder)
    return folder


@pytest.fixture
def start(model, store, cleanup):
    def start(name="dense", store=store, **options):
        engine = Simulated(model, store, MODELS[name], **options)
        cleanup.callback(engine.close)
        return engine

    return start


@pytest.fixture
def said():
    """vLLM's logger passes no record on, and the first engine drops its handlers. Filters stay."""
    logger, messages = logging.getLogger("vllm.towpath"), []

    def keep(record):
        messages.append(record.getMessage())
        return True

    logger.addFilter(keep)
    yield lambda words: [each for each in messages if words in each]
    logger.removeFilter(keep)
