"""The built-in operators, one file for each family. `tilery.op` exports their public functions.

A *registered* operator is one node: a factory checks its attributes, and its definition maps input buffers to a
`Compute`. A *composite* is a function that adds several nodes. Importing this package registers every operator.

Read `movement` first, for the shape of an operator, and then:

- `formulas`, `functions`, `elementwise`, `activations`, `custom`: scalar functions, and operators made of them;
- `inverse_functions`: more scalar functions, by polynomials;
- `reduction`, `extrema`, `contraction`, `windows`, `resizing`: reductions, matmul, convolution and pooling;
- `quantisation`, then `quantised_operands`, `words`, `integer_products` and `block_products`: products of bytes;
- `bfloat16_products`, `products`: products of bfloat16 pairs, and the operator that chooses among all those;
- `slicing`, `padding`, `concatenation`, `creation`, `gather`: operators that only move or make data;
- `indices`, `spans`, `scatter`, `scan`, `state`: opaque operators, which write their own loops with `tasks`;
- `ordering`, `sorting`, `suppression`, `regions`, `linear_attention`: more opaque operators;
- `sampling`, `pooling`, `fourier`: samples at given coordinates, more kinds of pooling, and Fourier transforms;
- `selection`: operators whose sizes depend on data;
- `loops`, `iteration`, `batch_blocks`: loops over a body of operators;
- `gradients`: composites for backward passes;
- `random_numbers`: a counter-based generator, and distributions;
- `transposed`, `polyphase`: the transposed convolution;
- `winograd`, `fast_convolution`: Winograd's transforms, and the convolution that is made of them.

`checks`, `composition` and `layouts` are shared helpers. The package may import `graph`, `ir` and `support`.
"""

from tilery.graph.ops import (
    activations,
    batch_blocks,
    concatenation,
    contraction,
    creation,
    cumulative,
    custom,
    elementwise,
    fourier,
    gather,
    indices,
    iteration,
    linear_attention,
    movement,
    padding,
    pooling,
    quantisation,
    random_numbers,
    reduction,
    regions,
    resizing,
    sampling,
    scatter,
    selection,
    slicing,
    sorting,
    spans,
    state,
    suppression,
    transposed,
    windows,
    winograd,
)

__all__ = [
    "activations", "batch_blocks", "concatenation", "contraction", "creation", "cumulative", "custom", "elementwise",
    "fourier", "gather", "indices", "iteration", "linear_attention", "movement", "padding", "pooling", "quantisation",
    "random_numbers", "reduction", "regions", "resizing", "sampling", "scatter", "selection", "slicing", "sorting",
    "spans", "state", "suppression", "transposed", "windows", "winograd",
]  # fmt: skip
