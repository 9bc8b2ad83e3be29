"""Compiles the hand schedule with XTC, and multiplies the arrays in a folder once for each byte that it reads."""

import ctypes
import importlib
import os
import sys

import numpy as np
import xtc.graphs.xtc.op as O

from benchmarks.gemm_schedule import schedule_by_hand

name, packs, folder = sys.argv[1:]
replies = os.dup(1)
os.dup2(2, 1)  # whatever XTC prints is no reply
arrays = [np.load(f"{folder}/{each}.npy", "r+") for each in "abc"]
operands = [O.tensor(array.shape, "float32") for array in arrays[:2]]
with O.graph(name="matmul") as builder:
    O.matmul(*operands, name="C")
backend = importlib.import_module(f"xtc.backends.{name}").Backend(builder.graph)
scheduler = backend.get_scheduler()
schedule_by_hand(scheduler, packs=packs == "1")
module = backend.get_compiler(shared_lib=True, dump_file=f"{folder}/{name}", bare_ptr=True).compile(
    scheduler.schedule()
)
library = ctypes.CDLL(module.file_name)
if name == "tvm":
    library.xtc_tvm_init_runtime()
while os.read(0, 1):
    library.matmul(*(ctypes.c_void_p(array.ctypes.data) for array in arrays))
    os.write(replies, b"!")
