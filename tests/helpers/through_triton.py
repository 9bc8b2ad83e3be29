"""Sends what a test would compile for the CPU through the triton back end, for `pytest --triton`.

It runs on a GPU if there is one, and else in Triton's interpreter.
"""

from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import torch

from tilery.backends import llvm, triton
from tilery.backends.compiler import Compiler
from tilery.backends.triton import loading
from tilery.backends.triton.module import GpuModule
from tilery.codegen.device import CPU
from tilery.codegen.llvm.generator import LLVM
from tilery.runtime.gpu import cuda, interpreted
from tilery.sparse import on_gpu, torch_ops
from tilery.sparse.adapters import ArrayAdapter
from tilery.tile.launching.kernel import Kernel

SPARSE_PRIMITIVES = [
    "add", "scatter_rows", "gather_rows", "reduce_segments", "edge_dots",
    "expand_pointers", "compress_indices", "sort_edges",
]  # fmt: skip


def prefer_a_real_gpu(patch):
    if cuda.why_no_gpu() is None:
        patch.setattr(interpreted, "gpu_for_host_arrays", partial(cuda.gpu_named, "cuda"))


def redirect(patch):
    _redirect_tile_kernels(patch)
    _redirect_graphs(patch)
    for name in SPARSE_PRIMITIVES:
        patch.setattr(ArrayAdapter, name, staticmethod(partial(_primitive_on_arrays, name)))
        getattr(torch_ops, name).register_kernel("cpu", partial(_primitive_on_tensors, name))


def _redirect_tile_kernels(patch):
    initialise = Kernel.__init__

    def with_triton(kernel, python, *given):
        initialise(kernel, python, *given)
        kernel._prints_triton |= kernel._generator is LLVM

    patch.setattr(Kernel, "__init__", with_triton)


def _redirect_graphs(patch):
    """Hand schedules, other CPUs, and the operators that the back end leaves to the host keep the CPU's code."""
    recipe_for, compiled_for_host = Compiler._recipe, loading.compiled_for_host

    def triton_recipe(compiler, *given):
        recipe = recipe_for(compiler, *given)
        if type(recipe.backend) is not llvm.Backend or recipe.plans or recipe.device != CPU:
            return recipe
        options = replace(recipe.options, device=interpreted.gpu_for_host_arrays())
        return replace(recipe, backend=triton.Backend(recipe.graph), options=options)

    def with_llvm(node):
        with mock.patch.object(Compiler, "_recipe", recipe_for):
            return compiled_for_host(node)

    def compilation_for_the_cpu(module):
        with mock.patch.object(Compiler, "_recipe", recipe_for):
            return llvm.Backend(module.graph).get_compiler().compile().compilation

    # A test that checks the numbers and then looks into the CPU's code still gets that code.
    patch.setattr(GpuModule, "compilation", property(compilation_for_the_cpu))
    patch.setattr(Compiler, "_recipe", triton_recipe)
    patch.setattr(loading, "compiled_for_host", with_llvm)


def _primitive(name, given, to_gpu, from_gpu):
    results = getattr(on_gpu, name)(*map(to_gpu, given))
    interpreted.gpu_for_host_arrays().synchronise()
    return tuple(map(from_gpu, results)) if isinstance(results, tuple) else from_gpu(results)


def _primitive_on_arrays(name, *given):
    gpu = interpreted.gpu_for_host_arrays()
    return _primitive(
        name, given, lambda each: gpu.upload(each) if isinstance(each, np.ndarray) else each, gpu.download
    )


def _primitive_on_tensors(name, *given):
    device = interpreted.gpu_for_host_arrays().name
    return _primitive(name, given, lambda each: each.to(device) if torch.is_tensor(each) else each, torch.Tensor.cpu)
