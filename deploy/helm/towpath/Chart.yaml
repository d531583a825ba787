apiVersion: v2
name: towpath
description: A KV cache for LLM inference, with one node on each machine
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
