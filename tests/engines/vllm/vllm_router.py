"""A subscriber to vLLM's KV events, which keeps an index by the rules of llm-d and Dynamo.

It finds a block by its tokens and its parent, drops a store whose parent it does not know, counts
stores and removals, and empties every medium on `AllBlocksCleared`.
"""

import collections

import msgspec
import zmq
from processes import free_port, wait_until


class Router:
    def __init__(self):
        endpoint = f"tcp://127.0.0.1:{free_port()}"
        #: vLLM's `kv_events_config`. As with llm-d, the engine connects to the subscriber.
        self.config = {"enable_kv_cache_events": True, "endpoint": endpoint, "topic": "kv"}
        self.socket = zmq.Context.instance().socket(zmq.SUB)
        self.socket.subscribe("kv")
        self.socket.bind(endpoint)
        self.sequence, self.events = None, []
        #: How often each (medium, group, hash) is stored, also in events that were dropped.
        self.counts = collections.Counter()
        #: For each hash, its adapter, salt and all its tokens; and where the index has it.
        self.prefixes, self.places = {}, collections.defaultdict(set)
        #: For each medium, all that its events have said of each (group, hash).
        self.descriptions = collections.defaultdict(dict)

    def wait_for_engine(self, publish):
        """ZMQ drops what is published before the subscription has reached the engine."""
        wait_until(lambda: (publish(), self.socket.poll(100))[1])

    def read(self):
        while self.socket.poll(0):
            _, sequence, payload = self.socket.recv_multipart()
            sequence = int.from_bytes(sequence, "big")
            assert self.sequence in (None, sequence - 1)
            self.sequence = sequence
            self.apply(msgspec.msgpack.decode(payload)[1])
        return self

    def apply(self, events):
        for event in events:
            self.events.append(event)
            getattr(self, f"on_{event['type']}")(event)

    def on_BlockStored(self, event):
        medium, group, size = event["medium"], event["group_idx"], event["block_size"]
        if event["kv_cache_spec_kind"] != "full_attention":
            assert medium == "GPU"
            return
        hashes, parent = event["block_hashes"], event["parent_block_hash"]
        assert len(event["token_ids"]) == size * len(hashes) == size * len(event["extra_keys"])
        for at, own in enumerate(hashes):
            tokens, extra = event["token_ids"][at * size : (at + 1) * size], event["extra_keys"][at]
            self.counts[medium, group, own] += 1
            assert medium == "GPU" or self.counts[medium, group, own] == 1
            described = parent, tokens, extra, event["lora_id"], event["lora_name"]
            self.descriptions[medium][group, own] = described
            if parent is None:
                salts = [each for each in extra or () if each != event["lora_name"]]
                self.prefixes[own] = (event["lora_name"], *(salts or [None]), *tokens)
            elif self.places[parent]:
                self.prefixes[own] = (*self.prefixes[parent], *tokens)
            if parent is None or self.places[parent]:
                self.places[own].add((medium, group))
            parent = own

    def on_BlockRemoved(self, event):
        medium, group = event["medium"], event["group_idx"]
        for own in event["block_hashes"]:
            assert medium == "GPU" or self.counts[medium, group, own] == 1
            self.counts[medium, group, own] -= 1
            if self.counts[medium, group, own] <= 0:
                self.places[own].discard((medium, group))

    def on_AllBlocksCleared(self, _):
        self.counts.clear()
        self.places.clear()

    def blocks(self, medium="CPU"):
        """How many blocks the index has in this medium."""
        return sum(each == medium for own in self.read().places.values() for each, _ in own)

    def announced(self, medium="CPU"):
        """The same, with those whose events it has dropped."""
        return sum(count for (each, *_), count in self.read().counts.items() if each == medium)

    def match(self, tokens, media=("CPU", "STORAGE"), salt=None, adapter=None):
        """How many leading tokens it expects the engine to load."""
        wanted, longest = (adapter, salt, *tokens), 0
        lengths = {
            len(prefix) - 2
            for own, prefix in self.read().prefixes.items()
            if wanted[: len(prefix)] == prefix and any(m in media for m, _ in self.places[own])
        }
        size = next((each["block_size"] for each in self.events if "block_size" in each), 1)
        while longest + size in lengths:
            longest += size
        return longest

    def assert_described_as_by_vllm(self):
        own, vllms = self.read().descriptions["CPU"], self.descriptions["GPU"]
        assert own and own == {name: vllms[name] for name in own}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close(linger=0)
