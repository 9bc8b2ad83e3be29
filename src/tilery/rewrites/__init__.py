"""Graph rewrites that turn a model, as an exporter wrote it, into an equivalent graph that compiles better.

Read `engine` first: it applies a rule and has the helpers for pattern matching. Each other file is one rule, and
`optimised` lists them in order. They judge open sizes by their hints, and may import `tilery.op` and the
layers below it.
"""

from functools import partial

from tilery.graph.graph import Graph
from tilery.rewrites import folding, layers, layout, logarithms, requantisation, transposed, winograd
from tilery.rewrites.engine import Rule, rewritten


def optimised(graph: Graph, *, uses_winograd: bool, finds_attention: bool = True) -> Graph:
    """Applies each rule once. Constant folding, fusion and weight packing come later, as for any graph.

    Attention gives zeros for a query that sees no key, where a plain softmax gives NaN.
    """
    rules: list[Rule] = [
        partial(layers.recognise, finds_attention=finds_attention),
        logarithms.recognise,
        layout.keep_channels_last,
        folding.fold_scales,
    ]
    if any(node.operator.name == "quantize" for node in graph.nodes.values()):
        rules += [requantisation.make_unsigned, requantisation.simplify]
    as_convolution: Rule = partial(transposed.as_convolution, uses_winograd=uses_winograd)
    for rule in [*rules, as_convolution, *[winograd.convolve] * uses_winograd]:
        graph = rewritten(graph, rule)
    return graph
