"""llama.cpp as a peer, through the ggml libraries that bench/peers builds."""
