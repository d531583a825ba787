"""The plugin for remote experts in whole engines, against the same engines with their own."""

import concurrent.futures
import functools

import pytest
import towpath
from processes import wait_until
from vllm_engines import Engine, generate, prompt
from vllm_hosts import Hosts, moe_checkpoint, mxfp4_twins, with_mtp
from vllm_models import with_tokenizer
from vllm_servers import Server

pytestmark = pytest.mark.timeout(900)

PROMPTS = [prompt(0), prompt(1, blocks=0)]
# An answer has four tokens, of which the last is not fed back in.
TOKENS = sum(len(each) + 3 for each in PROMPTS)


def answers(engine):
    return engine.run(generate, PROMPTS)


def expert_shapes(worker):
    """Of the first matrix of each layer that has any."""
    named = worker.get_model().named_parameters()
    return {name: len(each) for name, each in named if name.endswith("routed_experts.w13_weight")}


def local_experts(llm):
    """How many each layer has, on the first rank."""
    shapes = llm.collective_rpc(expert_shapes)[0]
    return {int(name.split("layers.")[1].split(".")[0]): count for name, count in shapes.items()}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return with_tokenizer(moe_checkpoint(tmp_path_factory.mktemp("qwen"), "qwen2_moe"))


@pytest.fixture(scope="module")
def expected(qwen):
    with Engine(qwen) as engine:
        assert engine.run(local_experts) == {0: 8, 2: 8}
        return answers(engine)


@pytest.fixture
def hosts(qwen, tmp_path):
    with Hosts(tmp_path, qwen) as made:
        yield made


@pytest.mark.parametrize(
    "family", ["granitemoe", "gpt_oss", "llama4_text", "glm4_moe", "qwen3_vl_moe"]
)
def test_a_family_gives_its_own_answers_with_all_or_some_experts_away(tmp_path, family):
    model = moe_checkpoint(tmp_path / "model", family)
    media = {"language_model_only": True} if family == "qwen3_vl_moe" else {}
    start = functools.partial(Engine, model, num_gpu_blocks_override=100, **media)
    with start() as engine:
        own = answers(engine)
    with Hosts(tmp_path, model, ["--experts-ids", "0-2"], ["--experts-ids", "3-7"]) as hosts:
        with start(additional_config=hosts.config()) as engine:
            assert answers(engine) == own and engine.run(local_experts) == {}
        assert hosts.rows() == TOKENS * 3 * (1 if family == "llama4_text" else 2)
        some = hosts.config(local_layers=1, local_ids="0-2,6")
        hosts.nodes[0].kill()
        with start(additional_config=some) as engine:
            assert answers(engine) == own and engine.run(local_experts) == {0: 4, 1: 8, 2: 4}


def test_a_quantised_checkpoint_gets_no_expert_weights_either(tmp_path):
    exact, packed = mxfp4_twins(tmp_path)
    with Hosts(tmp_path, packed) as hosts:
        options = {"dtype": "bfloat16", "num_gpu_blocks_override": 100}
        with Engine(exact, additional_config=hosts.config(), **options) as engine:
            expected = answers(engine)
        with Engine(packed, additional_config=hosts.config(), **options) as engine:
            assert answers(engine) == expected and engine.run(local_experts) == {}
        with pytest.raises(towpath.Unsupported, match="only whole layers of gpt-oss's MXFP4"):
            Engine(packed, additional_config=hosts.config(local_ids=1), **options)


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({}, {"local_ids": "1,4-5"}),
        ({"tensor_parallel_size": 2}, {}),
        ({"tensor_parallel_size": 2}, {"local_ids": "1,4-5"}),
        ({"tensor_parallel_size": 2, "enable_expert_parallel": True}, {}),
        ({"pipeline_parallel_size": 2, "compilation_config": {"mode": 2, "backend": "eager"}}, {}),
        ({"compilation_config": {"backend": "inductor"}}, {}),
    ],
    ids=["some local", "tensors", "tensors, some local", "experts", "pipeline", "compiled"],
)
def test_each_token_goes_to_the_hosts_once(qwen, expected, hosts, options, settings):
    eager = {"enforce_eager": "compilation_config" not in options}
    with Engine(qwen, additional_config=hosts.config(**settings), **options | eager) as engine:
        assert answers(engine) == expected
    if settings:
        load = hosts.stats()[0]["load"]
        assert {expert for _, expert, rows in load if rows} == {0, 2, 3, 6, 7}
    else:
        assert hosts.rows() == TOKENS * 2 * 2


def compile_in_pieces():
    """As for a GPU. The CPU platform would have the model compiled whole."""
    from vllm.platforms import current_platform

    update = current_platform.check_and_update_config

    def keep_the_mode(config):
        update(config)
        compilation = config.compilation_config
        compilation.mode, compilation.backend, compilation.compile_sizes = 3, "eager", []

    type(current_platform).check_and_update_config = staticmethod(keep_the_mode)


def graphs(llm):
    from vllm.compilation.counter import compilation_counter as counted

    return counted.num_piecewise_graphs_seen, counted.num_piecewise_capturable_graphs_seen


def test_graphs_are_split_at_the_call(qwen, expected, hosts):
    options = {"enforce_eager": False, "environment": {"VLLM_DISABLE_COMPILE_CACHE": "1"}}
    options["additional_config"] = hosts.config()
    with Engine(qwen, prepare=compile_in_pieces, **options) as engine:
        assert answers(engine) == expected
        pieces, capturable = engine.run(graphs)
    # Attention is left out of the graphs in three layers, and the call in two.
    assert (pieces - capturable, capturable) == (3 + 2, 3 + 2 + 1)


def test_data_parallel_replicas_send_their_own_tokens(qwen, expected, hosts):
    flags = {"data_parallel_size": 2, "api_server_count": 1, "dtype": "float32"}
    with Server(qwen, None, additional_config=hosts.config(), max_model_len=384, **flags) as server:
        server.wait_until_ready()
        assert [server(each, replica=at) for at, each in enumerate(PROMPTS)] == expected


def note_shared_experts(llm, mark):
    def hook(worker):
        layer = worker.get_model().model.layers[0].mlp.shared_expert
        layer.register_forward_hook(lambda *_: mark.touch())

    llm.collective_rpc(hook)


def test_shared_experts_run_during_the_call_and_a_restart_is_waited_for(
    qwen, expected, hosts, tmp_path
):
    with Engine(qwen, additional_config=hosts.config()) as engine:
        engine.run(note_shared_experts, mark := tmp_path / "mark")
        hosts.nodes[0].freeze()
        asked = engine.begin(generate, PROMPTS)
        wait_until(mark.exists)
        # The request is on its way by now: the host gets it although the engine is frozen.
        engine.process.suspend()
        hosts.nodes[0].thaw()
        wait_until(hosts.rows)
        hosts.nodes[0].kill()
        engine.process.resume()
        # That is longer than the router itself waits for a replica.
        assert not concurrent.futures.wait([asked], timeout=1).done
        hosts.restart(0)
        assert asked.result() == expected


def test_a_host_that_stays_away_ends_the_engine_with_the_cause(qwen, hosts):
    with Engine(qwen, additional_config=hosts.config(timeout=0.5)) as engine:
        hosts.nodes[0].kill()
        with pytest.raises(towpath.Unreachable, match=r"0\.5 s.*no host can serve expert"):
            answers(engine)


def test_a_draft_model_keeps_its_experts(qwen, expected, hosts, tmp_path):
    draft = moe_checkpoint(tmp_path / "draft", "granitemoe", num_local_experts=4)
    drafting = {"method": "draft_model", "model": str(draft), "num_speculative_tokens": 2}
    options = {"speculative_config": drafting, "num_gpu_blocks_override": 32}
    with Engine(qwen, additional_config=hosts.config(), **options) as engine:
        assert answers(engine) == expected and hosts.rows() > 0


def test_an_mtp_layer_keeps_its_experts(tmp_path):
    model = with_mtp(moe_checkpoint(tmp_path / "model", "glm4_moe", num_nextn_predict_layers=1))
    options = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
    with Engine(model, **options) as engine:
        own = answers(engine)
    with (
        Hosts(tmp_path, model) as hosts,
        Engine(model, additional_config=hosts.config(), **options) as engine,
    ):
        assert answers(engine) == own and hosts.rows() > 0


def reload(llm):
    llm.collective_rpc("reload_weights")


def test_weights_can_be_loaded_again(qwen, expected, hosts):
    with Engine(qwen, additional_config=hosts.config()) as engine:
        engine.run(reload)
        assert answers(engine) == expected
    with (
        Engine(qwen, additional_config=hosts.config(local_ids=1)) as engine,
        pytest.raises(towpath.Unsupported, match="again with local_ids"),
    ):
        engine.run(reload)


def test_adapters_may_change_all_but_the_experts(qwen, expected, hosts):
    options = {"additional_config": hosts.config(), "enable_lora": True}
    with pytest.raises(Exception, match="does not work with LoRA adapters for experts"):
        Engine(qwen, **options)
    with Engine(qwen, lora_target_modules=["o_proj"], **options) as engine:
        assert answers(engine) == expected


def test_hosts_of_other_weights_are_refused_unless_the_user_names_them(qwen, expected, tmp_path):
    other = moe_checkpoint(tmp_path / "other", "qwen2_moe", seed=1)
    with Hosts(tmp_path, other) as hosts:
        for verify in (True, str(qwen)):
            with pytest.raises(towpath.InvalidArgument, match=f"cannot verify.*{qwen.name}"):
                Engine(qwen, additional_config=hosts.config(verify=verify))
        for verify in (False, str(other)):
            with Engine(qwen, additional_config=hosts.config(verify=verify)) as engine:
                assert answers(engine) != expected


def test_what_cannot_work_is_named_at_the_start(qwen, llama, hosts, tmp_path):
    def refused(words, model=qwen, **settings):
        with pytest.raises(towpath.Error, match=f"^towpath_experts.*{words}"):
            Engine(model, additional_config=hosts.config(**settings))

    wider = moe_checkpoint(tmp_path / "wider", "granitemoe")
    refused("has 8 experts .* in layers 0,2; this model has 8 of 128 in layer 1", wider)
    refused("LlamaForCausalLM has no layer of routed experts", llama)
    refused("local_ids has 8-9, and the last is 7", local_ids="6-9")
    hosts.nodes[0].kill()
    refused(f"none of its hosts.*{hosts.nodes[0].address}")
