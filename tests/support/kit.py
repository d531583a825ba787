"""Expert Kit's first call on grpcio, protobuf and safetensors. As a program, it is a worker."""

import argparse
import json
import pickle
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import safetensors
import safetensors.numpy
from google.protobuf import descriptor_pb2, message_factory
from processes import Process

SERVICE = "ek.worker.v1.ComputationService"
TRACEPARENT = "00-0123456789abcdef0123456789abcdef-0123456789abcdef-01"


def _message_classes():
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="kit", syntax="proto3")
    many = {"label": kinds.LABEL_REPEATED}
    file.message_type.add(name="Token").field.add(
        name="ids", number=2, type=kinds.TYPE_STRING, **many
    )
    fields = file.message_type.add(name="Request").field
    fields.add(name="instance", number=1, type=kinds.TYPE_STRING)
    fields.add(name="tokens", number=2, type=kinds.TYPE_MESSAGE, type_name="Token", **many)
    fields.add(name="x", number=3, type=kinds.TYPE_BYTES)
    file.message_type.add(name="Reply").field.add(name="rows", number=1, type=kinds.TYPE_BYTES)
    classes = message_factory.GetMessages([file])
    return classes["Request"], classes["Reply"]


Request, Reply = _message_classes()


def pack(tensor):
    return safetensors.numpy.save({"data": np.ascontiguousarray(tensor)})


def pack_bfloat16(tensor):
    """By hand, like `unpack`, since importing ml_dtypes would cost each worker a second."""
    values = ((tensor.astype("f4").view("u4") + 0x8000) >> 16).astype("u2").tobytes()
    entry = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [0, len(values)]}
    header = json.dumps({"data": entry}).encode()
    return len(header).to_bytes(8, "little") + header + values


def unpack(blob):
    """Returns the name of the dtype, and the values in float32."""
    ((name, entry),) = safetensors.deserialize(blob)
    assert name == "data"
    values = np.frombuffer(entry["data"], {"F32": "f4", "F16": "f2", "BF16": "u2"}[entry["dtype"]])
    values = (values.astype("u4") << 16).view("f4") if entry["dtype"] == "BF16" else values
    return entry["dtype"], values.astype("f4").reshape(entry["shape"])


def request_of(names, blob):
    return Request(instance="test", tokens=[{"ids": each} for each in names], x=blob)


def request_for(layer, x, ids, model="m"):
    names = [[f"{model}/l{layer}-e{each}" for each in row] for row in ids]
    return request_of(names, pack(x)).SerializeToString()


def exact_rows(weights, x, ids):
    gates, ups, downs = weights
    rows = np.zeros((*ids.shape, x.shape[1]))
    for expert in np.unique(ids):
        tokens, choices = np.nonzero(ids == expert)
        chosen = x[tokens].astype(float)
        gate, up = chosen @ gates[expert].T, chosen @ ups[expert].T
        rows[tokens, choices] = (up * gate / (1 + np.exp(-gate))) @ downs[expert].T
    return rows


class Client:
    def __init__(self, address):
        options = {
            "grpc.max_receive_message_length": -1,
            "grpc.enable_http_proxy": 0,
            "grpc.use_local_subchannel_pool": 1,
        }
        self.channel = grpc.insecure_channel(address, list(options.items()))
        self.call = self.channel.unary_unary(f"/{SERVICE}/Forward", response_deserializer=self.read)

    def read(self, reply):
        self.last_dtype, rows = unpack(Reply.FromString(reply).rows)
        return rows

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()


class Worker(Process):
    program = __file__

    def __init__(self, model, folder, *flags):
        file = folder / "weights.pickle"
        file.write_bytes(pickle.dumps(model.exact))
        super().__init__(sys.executable, self.program, file, *map(str, flags))
        self.port = int(self.process.stdout.readline())
        self.address = f"grpc://127.0.0.1:{self.port}"

    def calls(self):
        return [json.loads(line) for line in self.log().splitlines() if line.startswith("{")]

    def misbehave(self, how):
        print(how, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline().strip() == how


def serve(options):
    """Like Expert Kit's worker, it takes one dtype, and all rows go through the first expert."""
    layers, fault, logging = pickle.loads(options.weights.read_bytes()), "", threading.Lock()

    def forward(request, context):
        dtype, x = unpack(request.x)
        seen = {"rows": len(x), "dtype": dtype, "seconds": context.time_remaining()}
        seen |= {key: value for key, value in context.invocation_metadata() if "trace" in key}
        with logging:
            print(json.dumps(seen), file=sys.stderr, flush=True)
        name, layer, index = re.fullmatch(r"(.*)/l(\d+)-e(\d+)", request.tokens[0].ids[0]).groups()
        if name != options.name or int(index) not in options.ids or dtype != options.dtype:
            context.abort(grpc.StatusCode.INTERNAL, "it cannot")
        assert len(request.tokens) == len(x)
        if fault in grpc.StatusCode.__members__:
            context.abort(grpc.StatusCode[fault], "on purpose")
        ids = np.full((len(x), 1), (int(index) + options.shift) % 4)
        rows = exact_rows(layers[int(layer)], x, ids).astype("f4")
        rows = rows if options.middle_axis else rows[:, 0]
        blob = (pack_bfloat16 if dtype == "BF16" else pack)(
            rows[..., 1:] if fault == "narrow" else rows
        )
        reply = Reply(rows=blob[:-1] if fault == "cut" else blob).SerializeToString()
        return b"\x0a\xff\xff" if fault == "garbage" else reply

    handler = grpc.unary_unary_rpc_method_handler(forward, Request.FromString)
    server = grpc.server(
        ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler(SERVICE, {"Forward": handler})]
    )
    port = server.add_insecure_port(f"127.0.0.1:{options.port}")
    server.start()
    print(port, flush=True)
    for line in sys.stdin:
        fault = line.strip()
        print(fault, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("weights", type=Path)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--name", default="m")
    parser.add_argument("--dtype", default="BF16")
    parser.add_argument("--ids", type=int, nargs="+", default=range(4))
    parser.add_argument("--shift", type=int, default=0, help="to have other weights")
    parser.add_argument("--middle-axis", action="store_true", help="as its controller replies")
    serve(parser.parse_args())
