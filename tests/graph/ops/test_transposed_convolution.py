"""Transposed convolutions, against torch and ONNX Runtime."""

import os
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers.harness import RUNNABLE_CPUS, check, check_module, graph_of, integers, normal
from helpers.models import assert_agrees, exported, model_of, operators_of

import tilery
import tilery.op as O
from tilery.backends.llvm import Backend


@dataclass
class Layer:
    """In torch's layouts."""

    x: np.ndarray
    w: np.ndarray
    stride: list
    padding: list
    dilation: list
    groups: int
    output_padding: list

    @property
    def operands(self):
        depth, width, *window = self.w.shape
        grouped = self.w.reshape(self.groups, depth // self.groups, width, -1).transpose(3, 1, 0, 2)
        return [np.moveaxis(self.x, 1, -1).copy(), grouped.reshape(*window, depth // self.groups, -1).copy()]

    def apply(self, x, w):
        return O.conv_transpose(x, w, self.stride, self.padding, self.dilation, self.groups, self.output_padding)

    def expected(self):
        """Channels last. torch has no uneven padding, so its whole result is cut."""
        x, w = (torch.from_numpy(each.astype(np.float64)) for each in (self.x, self.w))
        function = getattr(F, f"conv_transpose{len(self.stride)}d")
        whole = function(x, w, None, self.stride, 0, 0, self.groups, self.dilation).numpy()
        whole = np.pad(whole, [(0, 0), (0, 0), *((0, extra) for extra in self.output_padding)])
        kept = [slice(low, size - high) for size, (low, high) in zip(whole.shape[2:], self.padding, strict=True)]
        return np.moveaxis(whole[(..., *kept)], 1, -1)


def random_layer(seed, dtype="float32"):
    random, rank = np.random.default_rng(seed), (1, 2, 2, 3)[seed % 4]

    def each_axis(*options):
        return random.choice(options, rank).tolist()

    groups, channels, filters = (int(random.choice(each)) for each in ((1, 1, 1, 2, 9), (1, 2, 3, 12), (1, 3, 8, 17)))
    sizes = [*each_axis(1, 2, 5)[1:], int(random.choice([1, 4, 9, 21]))]
    stride, dilation = each_axis(1, 2, 2, 3, 4, *[17] * (rank == 1)), each_axis(1, 1, 1, 2, 3)
    window = each_axis(1, 2, 3, 4, *[11, 40] * (rank == 1))
    wholes = [(n - 1) * s + (k - 1) * d for n, s, k, d in zip(sizes, stride, window, dilation, strict=True)]
    padding = [tuple(random.integers(0, min(3, whole // 2) + 1, 2).tolist()) for whole in wholes]
    extra = [int(random.integers(step)) for step in stride]
    if seed % 7 == 0:  # windows that lie end to end
        window, dilation, padding, extra = stride, [1] * rank, [(0, 0)] * rank, [0] * rank
    x = integers((1 + seed % 2, groups * channels, *sizes), dtype)
    return Layer(x, integers((groups * channels, filters, *window), dtype, 1), stride, padding, dilation, groups, extra)


SEEDS = range(int(os.environ.get("TEST_SEEDS", "24")))


@pytest.mark.sample(8)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_layers_agree_with_torch(seed):
    layer, cpu = random_layer(seed), RUNNABLE_CPUS[seed % len(RUNNABLE_CPUS)]
    (x, w), expected = layer.operands, layer.expected().astype("float32")
    bias = integers(expected.shape[-1:])
    if seed % 3:
        check(lambda x: O.relu(layer.apply(x, w) + bias), [x], np.maximum(expected + bias, 0), cpu=cpu)
    else:
        check(layer.apply, [x, w], expected, cpu=cpu)


@pytest.mark.sample(6)
@pytest.mark.parametrize("seed", [100 + each for each in SEEDS[::2]] + [201 + each for each in SEEDS[::4]])
def test_random_models_agree_with_onnx_runtime(seed):
    layer = random_layer(seed)
    pads = [sides[end] for end in range(2) for sides in layer.padding]
    call = (
        f"ConvTranspose<strides={layer.stride}, pads={pads}, dilations={layer.dilation}, group={layer.groups}, "
        f"output_padding={layer.output_padding}>(x, w, b)"
    )
    constants = {"x": layer.x, "w": layer.w, "b": integers((layer.w.shape[1] * layer.groups,))}
    inputs = {name: constants.pop(name) for name in ("x" if seed % 3 else "xw")}
    declared = ", ".join(f"float{list(array.shape)} {name}" for name, array in inputs.items())
    assert_agrees(model_of(f"({declared}) => (float y) {{ y = {call} }}", **constants), *inputs.values(), tolerance=0)


@pytest.mark.parametrize(
    "size", ['auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"', "output_shape=[10,8]", "output_shape=[12,10]"]
)
def test_onnx_pads_that_follow_from_a_size(size):
    text = f"(float[1,3,5,4] x) => (float y) {{ y = ConvTranspose<strides=[2,2], {size}>(x, w) }}"
    assert_agrees(model_of(text, w=normal((3, 2, 3, 3))), normal((1, 3, 5, 4)))


@pytest.mark.parametrize(("channels", "filters"), [(1, 9), (4, 9), (4, 1)])
@pytest.mark.parametrize("stride", [1, 2, 4])
def test_an_infinity_reaches_only_the_results_that_it_lands_on(channels, filters, stride):
    x, w = np.ones((1, channels, 3, 9), "float32"), np.ones((channels, filters, 3, 3), "float32")
    x[0, 0, 1, 4], w[0, 0, 0, 0] = np.inf, np.inf
    expected = np.zeros((1, filters, 2 * stride + 3, 8 * stride + 3), "float32")
    for h, v in np.ndindex(3, 9):
        expected[0, :, h * stride : h * stride + 3, v * stride : v * stride + 3] += (x[0, :, h, v] * w.T).sum(-1).T
    model = model_of(
        f"(float{list(x.shape)} x) => (float y) {{ y = ConvTranspose<strides={[stride] * 2}>(x, w) }}", w=w
    )
    check_module(tilery.compile(tilery.from_onnx(model)), [x], expected)


@pytest.mark.parametrize(("dtype", "result"), [("float16",) * 2, ("float64",) * 2, ("int8", "int32"), ("int64",) * 2])
@pytest.mark.parametrize("channels", [1, 5])
def test_other_dtypes_round_once(dtype, result, channels):
    x, w = (31 * integers(shape, dtype) for shape in ((1, channels, 3, 9), (channels, 9, 3, 4)))
    layer = Layer(x, w, [2, 2], [(1, 0), (1, 1)], [1, 1], 1, [0, 1])
    check(layer.apply, layer.operands, layer.expected().astype(result))


@pytest.mark.parametrize("seed", SEEDS[1::8])
def test_a_schedule_gets_the_single_nest(seed):
    layer = random_layer(seed)
    backend = Backend(graph_of(layer.apply, *layer.operands))
    scheduler = backend.get_scheduler()
    scheduler.tile("f", {"f1": 4})
    scheduler.pack_at("b", 0)
    for schedule in (scheduler.schedule(), backend.default_schedule()):
        check_module(backend.get_compiler().compile(schedule), layer.operands, layer.expected().astype("float32"))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_scales_fold_activations_fuse_and_layers_stay_channels_last(rank, tmp_path):
    torch.manual_seed(0)
    transposed, norm = getattr(torch.nn, f"ConvTranspose{rank}d"), getattr(torch.nn, f"BatchNorm{rank}d")(12)
    torch.nn.init.normal_(norm.weight), torch.nn.init.normal_(norm.running_mean)
    network = torch.nn.Sequential(
        transposed(5, 12, 4, 2, 1), norm, torch.nn.LeakyReLU(), transposed(12, 8, 2, 2), torch.nn.Tanh()
    )
    x = normal((1, 5, *[3] * rank))
    module = assert_agrees(exported(network, [x], tmp_path / "decoder.onnx"), x)
    assert operators_of(module, x) == ["stored", "einsum", "overlap_add", "einsum", "transpose"]
    consumers = module.specialised([x]).compilation.lowered.layers[2].consumers
    assert [node.operator.name for node in consumers] == ["add", "leaky_relu", "reshape"]  # the norm's mul has folded


def test_a_depthwise_stride_of_one_becomes_a_convolution_of_a_stored_image():
    x, w = integers((1, 9, 7, 6)), integers((9, 1, 3, 2), seed=1)
    model = model_of(f"(float{list(x.shape)} x) => (float y) {{ y = ConvTranspose<group=9>(x, w) }}", w=w)
    assert operators_of(assert_agrees(model, x, tolerance=0), x) == ["stored", "conv2d", "transpose"]


@pytest.mark.parametrize("pads", [[1, 1, 1, 1], [0, 2, 2, 0]])
def test_a_stride_of_one_becomes_a_convolution(pads):
    text = f"(float[1,6,7,5] x) => (float y) {{ y = ConvTranspose<pads={pads}, dilations=[1,2], group=2>(x, w) }}"
    module = assert_agrees(model_of(text, w=normal((6, 8, 3, 2))), x := normal((1, 6, 7, 5)))
    assert operators_of(module, x) == ["conv2d", "transpose"]


@pytest.mark.parametrize(
    ("side", "window", "kernels"),
    [
        (1, 4, ["stored", "einsum", "transpose"]),
        (4, 3, ["stored", "einsum", "overlap_add", "transpose"]),
        (14, 3, ["winograd_patches", "einsum", "winograd_results", "transpose"]),
    ],
)
def test_a_growing_image_becomes_a_convolution_only_for_winograd(side, window, kernels):
    x, w = normal((2, 32, side, side)), normal((32, 32, window, window)) / 16
    module = assert_agrees(model_of(f"(float{list(x.shape)} x) => (float y) {{ y = ConvTranspose(x, w) }}", w=w), x)
    assert operators_of(module, x) == kernels


@pytest.mark.parametrize(("channels", "filters", "stride"), [(1, 2, 2), (2, 1, 3), (2, 8, 2), (4, 3, 4)])
def test_small_groups_run_channels_first(channels, filters, stride):
    x, w = integers((2, 9 * channels, 3, 19)), integers((9 * channels, filters, 3, stride + 2), seed=1)
    call = f"ConvTranspose<strides=[2,{stride}], pads=[0,1,0,1], group=9>(x, w)"
    module = assert_agrees(model_of(f"(float{list(x.shape)} x) => (float y) {{ y = {call} }}", w=w), x, tolerance=0)
    assert operators_of(module, x) == ["einsum", "overlap_add"]


@pytest.mark.parametrize(("stride", "window", "padding"), [(2, 2, 0), (2, 4, 1), (1, 3, 1)])
@pytest.mark.large
def test_a_large_image_that_arrives_channels_first_stays_so(stride, window, padding):
    x, w = integers((2, 5, 30, 35)), integers((5, 9, window, window), seed=1)
    call = f"ConvTranspose<strides={[stride] * 2}, pads={[padding] * 4}>(x, w)"
    model = model_of(f"(float{list(x.shape)} x, float{list(w.shape)} w) => (float y) {{ y = {call} }}")
    module = assert_agrees(model, x, w, tolerance=0)
    assert operators_of(module, x, w)[-2:] == ["einsum", "overlap_add"]


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ((3, 4, 4), {}, "of the same rank"),
        ((3, 3, 3, 4), {}, r"channels must be groups \(1\) times"),
        ((3, 3, 4, 4), {"stride": (1, 2, 3)}, "one for each of 2 spatial axes"),
        ((3, 3, 4, 4), {"stride": 0}, "stride"),
        ((3, 3, 4, 4), {"padding": 4}, "padding must not exceed the result"),
    ],
)
def test_mistakes_are_named(weights, options, message):
    with pytest.raises(tilery.GraphError, match=f"conv_transpose: .*{message}"):
        O.conv_transpose(O.tensor((1, 5, 5, 4), "float32"), O.tensor(weights, "float32"), **options)


def test_a_users_own_sum_along_diagonals():
    x, k = integers((40, 300, 9)), O.reduce_axis(9)

    def diagonals(x):
        return O.compute((292, 40), lambda i, c: O.sum(x[c, i + 8 - k, k] - x[c, i + k, 0], k))

    check(diagonals, [x], sum(x[:, 8 - k : 300 - k, k] - x[:, k : 292 + k, 0] for k in range(9)).T)
