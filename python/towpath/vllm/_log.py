from vllm.logger import init_logger

# Under vLLM's name, so that it goes where the engine's log goes.
log = init_logger("vllm.towpath")
