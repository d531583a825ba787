"""Expert Kit's second call, Execute, on grpcio and protobuf. As a program, it is a worker."""

import argparse
import json
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import kit
import numpy as np
from google.protobuf import descriptor_pb2, message_factory

SERVICE = "ek.worker.v2.ComputationService"
F16, BF16, F32 = 1, 2, 3
TYPES = {"float16": F16, "bfloat16": BF16, "float32": F32}
BUSY, DRAINING, NOT_READY = 1, 2, 4


def _message_classes():
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="kit_v2", package="v2", syntax="proto3")
    fields = file.message_type.add(name="Request").field
    for number, name in enumerate(["instance", "layer", "topology"], 1):
        fields.add(name=name, number=number, type=kinds.TYPE_UINT64)
    for number, name in enumerate(["tokens", "hidden", "top_k", "dtype"], 4):
        fields.add(name=name, number=number, type=kinds.TYPE_UINT32)
    for number, name in enumerate(["x", "ids", "weights"], 8):
        fields.add(name=name, number=number, type=kinds.TYPE_BYTES)
    fields = file.message_type.add(name="Refusal").field
    fields.add(name="code", number=1, type=kinds.TYPE_UINT32)
    fields.add(name="retryable", number=2, type=kinds.TYPE_BOOL)
    fields.add(name="missing", number=5, type=kinds.TYPE_UINT32, label=kinds.LABEL_REPEATED)
    fields.add(name="reason", number=6, type=kinds.TYPE_STRING)
    reply = file.message_type.add(name="Reply")
    reply.oneof_decl.add(name="result")
    reply.field.add(name="sums", number=1, type=kinds.TYPE_BYTES, oneof_index=0)
    reply.field.add(
        name="refusal", number=2, type=kinds.TYPE_MESSAGE, type_name="Refusal", oneof_index=0
    )
    classes = message_factory.GetMessages([file])
    return classes["v2.Request"], classes["v2.Reply"]


Request, Reply = _message_classes()


def request_for(layer, x, ids, weights, /, **changes):
    fields = {
        "instance": 7,
        "layer": layer,
        "topology": 3,
        "tokens": len(x),
        "hidden": x.shape[1],
        "top_k": ids.shape[1],
        "dtype": TYPES[x.dtype.name],
        "x": x.tobytes(),
        "ids": ids.astype("i4").tobytes(),
        "weights": weights.astype("f4").tobytes(),
    }
    return Request(**fields | changes).SerializeToString()


class Client(kit.Client):
    def __init__(self, address):
        super().__init__(address)
        self.execute = self.channel.unary_unary(
            f"/{SERVICE}/Execute", response_deserializer=Reply.FromString
        )


class Worker(kit.Worker):
    program = __file__
    settings = "?protocol=v2&instance=7&top_k=3&max_tokens=50"


def _sums(weights, request):
    # By hand, since importing ml_dtypes would cost each worker a second.
    x = (np.frombuffer(request.x, "u2").astype("u4") << 16).view("f4").reshape(request.tokens, -1)
    ids = np.frombuffer(request.ids, "i4").reshape(request.tokens, request.top_k)
    shares = np.frombuffer(request.weights, "f4").reshape(ids.shape)
    assert ids.min() >= -1 and not shares[ids == -1].any()
    sums = (kit.exact_rows(weights, x, ids) * shares[..., None]).sum(1).astype("f4")
    return ((sums.view("u4") + 0x8000) >> 16).astype("u2").tobytes()


def serve(options):
    """Like Expert Kit's worker, it takes only calls with its own settings, and few at a time."""
    layers, fault, logging = pickle.loads(options.weights.read_bytes()), "", threading.Lock()
    places = threading.Semaphore(options.places)
    faults = {
        "garbage": b"\x0a\xff\xff",
        "empty": b"",
        "busy": Reply(refusal={"code": BUSY, "retryable": True}),
        "draining": Reply(refusal={"code": DRAINING, "reason": "on\npurpose"}),
        "not ready": Reply(refusal={"code": NOT_READY, "missing": [1]}),
        "new code": Reply(refusal={"code": 99, "reason": "of a later release"}),
        "cut": Reply(sums=bytes(3)),
    }

    def answer(request, context):
        for name, own in {"instance": 7, "top_k": 3, "dtype": BF16}.items():
            if getattr(request, name) != own:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"it has another {name}")
        if request.tokens > 50:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "too many tokens")
        if fault in grpc.StatusCode.__members__:
            context.abort(grpc.StatusCode[fault], "on purpose")
        if fault:
            return faults[fault]
        if not places.acquire(blocking=False):
            return faults["busy"]
        time.sleep(0.002)
        weights = [np.roll(each, options.shift, 0) for each in layers[request.layer]]
        reply = Reply(sums=_sums(weights, request))
        places.release()
        return reply

    def execute(request, context):
        seen = {"tokens": request.tokens, "seconds": context.time_remaining()}
        seen |= {key: value for key, value in context.invocation_metadata() if "trace" in key}
        reply = answer(request, context)
        with logging:
            print(json.dumps(seen | {"busy": reply is faults["busy"]}), file=sys.stderr, flush=True)
        return reply if isinstance(reply, bytes) else reply.SerializeToString()

    handler = grpc.unary_unary_rpc_method_handler(execute, Request.FromString)
    server = grpc.server(
        ThreadPoolExecutor(8),
        [grpc.method_handlers_generic_handler(SERVICE, {"Execute": handler})],
        options=[("grpc.max_receive_message_length", 10_000)],
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    for line in sys.stdin:
        fault = line.strip()
        print(fault, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("weights", type=Path)
    parser.add_argument("--places", type=int, default=2, help="the calls that it takes at once")
    parser.add_argument("--shift", type=int, default=0, help="to have other weights")
    serve(parser.parse_args())
