"""The vLLM rows: Towpath's connector beside Mooncake's and LMCache's, in the same engine."""
