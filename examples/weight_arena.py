"""One buffer on the emulated NPU holds the weights of all layers. Changing a layer moves only that layer."""

import numpy as np

import tilery
import tilery.op as O
from tilery import runtime

LAYERS, WIDTH, BATCH = 8, 64, 4
LAYER_BYTES = WIDTH * WIDTH * 4  # a multiple of runtime.COHERENCE_GRANULE


def main() -> None:
    with O.graph("layer") as builder:
        O.tanh(O.tensor((BATCH, WIDTH), "float32") @ O.tensor((WIDTH, WIDTH), "float32"))
    layer = tilery.compile(builder.graph, device="npu")

    arena = runtime.zeros(LAYERS * LAYER_BYTES, dtype="uint8")
    weights = [arena.subview(number * LAYER_BYTES, (WIDTH, WIDTH), "float32") for number in range(LAYERS)]
    random = np.random.default_rng(0)
    for weight in weights:
        with weight.overwrite() as array:
            array[...] = random.normal(0, WIDTH**-0.5, array.shape)
    stats = arena.to("npu").storage.stats
    print(f"{LAYERS} layers went to the device in {stats.transfers} transfer of {stats.bytes_to_device:,} bytes")

    before = stats.bytes_to_device
    weights[3].fill_(1 / WIDTH)
    x = runtime.rand(BATCH, WIDTH, generator=random)
    expected = x.numpy()
    for weight in weights:
        x = layer(x, weight)  # it stays on the device
    print(f"after one layer changed, a pass moved {stats.bytes_to_device - before:,} bytes of the arena")

    for weight in weights:
        expected = np.tanh(expected @ weight.numpy())
    np.testing.assert_allclose(x.numpy(), expected, atol=1e-5)


if __name__ == "__main__":
    main()
