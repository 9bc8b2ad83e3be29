import numpy as np
import pytest
import torch
from helpers.harness import normal
from helpers.models import assert_agrees, exported, model_of, operators_of
from helpers.paths import SAMPLES

import tilery
from tilery.backends.llvm import Backend


def test_a_residual_block_is_two_convolutions_between_two_transpositions():
    weights = {
        "w": normal((16, 16, 3, 3)),
        "v": normal((16, 16, 1, 1)),
        "s": normal((16,)),
        "r": normal((16,)) ** 2 + 1,
    }
    text = """(float[2,16,9,7] x) => (float[2,16,9,7] y) {
        unused = Exp(x)
        a = Conv<pads=[1,1,1,1]>(x, w)
        b = BatchNormalization(a, s, s, s, r)
        c = Relu(b)
        d = Conv(c, v, s)
        e = Add(d, c)
        y = Relu(e)
    }"""
    module = assert_agrees(model_of(text, **weights), x := normal((2, 16, 9, 7)))
    assert [name for name in operators_of(module, x) if name not in ("transpose", "reshape")] == ["conv2d", "conv2d"]
    assert len(operators_of(module, x)) <= 4
    fused = [node.operator.name for kernel in module.compilation.lowered.layers for node in kernel.consumers]
    assert fused.count("relu") == 2 and "mul" not in fused  # the batch norm's scale is in the weights


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project = torch.nn.LayerNorm(24), torch.nn.Linear(24, 24)
        torch.nn.init.normal_(self.norm.weight), torch.nn.init.normal_(self.norm.bias)

    def forward(self, x, mask):
        q = torch.nn.functional.gelu(self.project(self.norm(x)))
        return torch.softmax(q @ x.transpose(1, 2) / 5 + mask, -1) @ x


@pytest.mark.parametrize("opset", [11, 17, 20])
def test_spelled_out_layers_are_recognised(opset, tmp_path):
    torch.manual_seed(0)
    inputs = normal((2, 9, 24)), normal((2, 1, 9))
    module = assert_agrees(exported(Block(), inputs, tmp_path / "block.onnx", opset_version=opset), *inputs)
    assert operators_of(module, *inputs) == ["layer_norm", "matmul", "attention"]
    assert "gelu" in [node.operator.name for node in module.graph.nodes.values()]


@pytest.mark.parametrize(
    "body",
    [
        "m = ReduceMean<axes=[0]>(x)  d = Sub(x, m)  p = Mul(d, d)  v = ReduceMean<axes=[0]>(p)"
        "  e = Add(v, one)  r = Sqrt(e)  y = Div(d, r)",
        "m = ReduceMean<axes=[1]>(w)  d = Sub(x, m)  p = Mul(d, d)  v = ReduceMean<axes=[1]>(p)"
        "  e = Add(v, one)  r = Sqrt(e)  y = Div(d, r)",
        "e = Erf(x)  t = Add(e, one)  p = Mul(x, t)  y = Mul(p, half)",
        "s = MatMul(x, w)  p = Softmax<axis=0>(s)  y = MatMul(p, x)",
        "s = MatMul(x, w)  p = Softmax(s)  q = MatMul(p, x)  y = Add(q, p)",
        "s = MatMul(x, w)  t = Mul(s, column)  y = Add(t, s)",
    ],
)
def test_what_only_resembles_a_layer_keeps_its_meaning(body):
    weights = {"one": np.float32(1), "half": np.float32(0.5), "w": normal((8, 8), seed=1), "column": normal((8, 1))}
    assert_agrees(model_of(f"(float[8,8] x) => (float[8,8] y) {{ {body} }}", **weights), normal((8, 8)))


def test_an_infinite_scale_stays_out_of_the_weights():
    weights = {"w": normal((8, 2), seed=1), "one": np.float32(1), "gap": np.array([0, 2], "float32")}
    model = model_of(
        "(float[8,8] x) => (float[8,2] y) { s = MatMul(x, w)  r = Div(one, gap)  y = Mul(s, r) }", **weights
    )
    x = normal((8, 8))
    np.testing.assert_allclose(tilery.compile(tilery.from_onnx(model))(x), x @ weights["w"] * [np.inf, 0.5], 1e-4)


@pytest.mark.parametrize(
    ("plane", "pads"), [((7, 7), (1, 1, 1, 1)), ((16, 16), (1, 1, 1, 1)), ((23, 18), (0, 2, 1, 0)), ((6, 70), (0,) * 4)]
)
def test_winograd_keeps_its_error_bound(plane, pads):
    x, w = normal((2, 40, *plane)), normal((33, 40, 3, 3))
    model = model_of(f"(float[2,40,{plane[0]},{plane[1]}] x) => (float y) {{ y = Conv<pads={list(pads)}>(x, w) }}", w=w)
    padded = torch.nn.functional.pad(torch.from_numpy(x).double(), (pads[1], pads[3], pads[0], pads[2]))
    exact = torch.conv2d(padded, torch.from_numpy(w).double()).numpy()
    scale = np.abs(x).max() * np.abs(w).sum((1, 2, 3))[:, None, None]
    for winograd, bound in ((True, 2e-6), (False, 2e-7)):
        module = tilery.compile(tilery.from_onnx(model, winograd=winograd))
        assert ("winograd_patches" in operators_of(module, x)) == winograd
        assert (np.abs(module(x) - exact) / scale).max() < bound


def test_identical_layers_are_compiled_once():
    layers = "  ".join(f"m{n} = MatMul(x{n}, w{n})  x{n + 1} = Tanh(m{n})" for n in range(4))
    weights = {f"w{n}": normal((32, 32), seed=n) / 8 for n in range(4)}
    module = assert_agrees(model_of(f"(float[5,32] x0) => (float[5,32] x4) {{ {layers} }}", **weights), normal((5, 32)))
    assert module.explain().count("it runs the code of") == 3


def test_sizes_specialise_per_call_and_share_the_packed_weights():
    text = """(float[batch,tokens,96] x) => (float[rows,80] y) {
        sizes = Shape(x)
        outer = Slice(sizes, zero, two)
        rows = ReduceProd(outer)
        flat = Concat<axis=0>(rows, rest)
        table = Reshape(x, flat)
        y = MatMul(table, w)
    }"""
    model = model_of(text, w=normal((96, 80)), zero=np.array([0]), two=np.array([2]), rest=np.array([-1]))
    module, packed = tilery.compile(tilery.from_onnx(model)), set()
    for x in (normal((1, 3, 96)), normal((2, 50, 96)), normal((7, 1, 96))):
        assert_agrees(model, x, module=module)
        assert operators_of(module, x) == ["matmul"]
        packed |= {weight.array.ctypes.data for weight in module.specialised([x]).executable.weights}
    assert len(packed) == 1


def test_a_schedule_saved_for_an_earlier_import_keeps_the_plans_that_fit():
    """When the sample was saved, the Relu ran between two transpositions."""
    text = "(float[1, 4, 20] x) => (float[1, 8, 16] y) { a = Conv(x, w)  b = Relu(a)  y = Conv(b, v) }"
    model = model_of(text, w=normal((8, 4, 3)), v=normal((8, 8, 3)))
    backend = Backend(tilery.from_onnx(model))
    saved = (SAMPLES / "schedule_v1_model.json").read_text()
    with pytest.warns(UserWarning, match="3 of its 4 plans still fit"):
        schedule = tilery.Schedule.from_json(saved, backend)
    assert [backend.graph.nodes[uid].operator.name for uid in schedule.plans].count("conv2d") == 2
    assert_agrees(model, normal((1, 4, 20)), module=tilery.compile(backend.graph, schedule=schedule))


_BILINEAR = '{1} = Resize<mode="linear">({0}, , scales)'
_GROUP_NORM = "{1} = GroupNormalization<num_groups=4>({0}, gamma, beta)"
_EXPORTED_GROUP_NORM = """rows = Reshape({0}, grouped)  normal = InstanceNormalization(rows, ones, ones)
    whole = Reshape(normal, sizes)  {1} = Mul(whole, column)"""


@pytest.mark.parametrize(
    ("nodes", "kernels"),
    [
        (_BILINEAR, ["interpolate"]),
        (_GROUP_NORM, ["group_statistics", "add"]),
        (_EXPORTED_GROUP_NORM, ["group_statistics", "mul"]),
    ],
)
def test_resize_and_group_norm_take_few_kernels_in_either_layout(nodes, kernels):
    x, gamma = normal((2, 16, 9, 7)), normal((16,))
    weights = {"scales": np.float32([1, 1, 2, 1.5]), "gamma": gamma, "beta": gamma + 1, "column": gamma[:, None, None]}
    weights |= {"grouped": np.array([0, 4, -1]), "sizes": np.array(x.shape), "ones": np.ones(4, "float32")}

    def operators(body):
        model = model_of(f"(float[2,16,9,7] x) => (float y) {{ {body} }}", 21, w=normal((16, 16, 1, 1)), **weights)
        return operators_of(assert_agrees(model, x), x)

    assert operators(nodes.format("x", "y")) == kernels
    between = operators(f"a = Conv(x, w)  {nodes.format('a', 'b')}  y = Conv(b, w)")
    assert between == ["conv2d", *kernels, "conv2d", "transpose"]


def test_an_instance_norm_of_no_channels_is_empty():
    model = model_of("(float[2,0,3] x) => (float y) { y = InstanceNormalization(x, s, s) }", s=normal((0,)))
    assert tilery.compile(tilery.from_onnx(model))(normal((2, 0, 3))).shape == (2, 0, 3)
