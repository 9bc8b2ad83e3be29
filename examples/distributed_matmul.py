"""A matmul spread over a mesh of eight processors on the emulated NPU, and its timeline.

Open the timeline.json that it writes at https://ui.perfetto.dev.
"""

import argparse
import sys
import tempfile

import numpy as np

import tilery.op as O
from tilery import runtime
from tilery.backends.llvm import Backend
from tilery.runtime import arguments

M, N, K = 384, 512, 256


def distributed_matmul():
    with O.graph("matmul") as builder:
        O.matmul(O.tensor((M, K), "float32", name="A"), O.tensor((K, N), "float32", name="B"), name="C")
    backend = Backend(builder.graph)
    s = backend.get_scheduler()
    s.define_memory_mesh({"memory": 4})
    s.define_processor_mesh({"column": 4, "core": 2})  # two processors share each memory
    s.tile("i", {"i1": 6})
    s.tile("j", {"j1": 32})
    s.interchange(["j", "i", "k", "i1", "j1"])
    s.distribute("j", "column")
    s.distribute("i", "core")
    s.distributed_buffer_at("j", 1, ["*", "memory"])  # each memory gets the columns of B that its processors use
    s.pack_at("j", 1)
    s.unroll({"i1": 6})
    s.vectorize(["j1"])
    return backend.get_compiler(device="npu").compile(s.schedule())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-d", "--dev", default="npu", help="the NPU")
    args = parser.parse_args()
    runtime.set_current_device(arguments.device_from_args(args))
    module = distributed_matmul()
    print(module.explain())

    a, b, c = runtime.rand(M, K), runtime.rand(K, N), runtime.zeros(M, N)
    trace = runtime.TraceConfig(8192, enable_ctrl_pkts=True)
    with tempfile.TemporaryDirectory() as folder:
        kernel = module.export_npu(folder, trace)
        if runtime.default_runtime().run_test(kernel, [a, b, c], {2: np.matmul(a, b)}):
            sys.exit("the result is wrong")
    slices = [event for event in trace.trace_to_json("timeline.json")["traceEvents"] if event["ph"] == "X"]
    print(f"\nwrote timeline.json: {len(slices)} slices on {len({event['tid'] for event in slices})} cores")


if __name__ == "__main__":
    main()
