"""The attention operator: its types, and the choice between `flash_attention`, `flash_decoding` and plain products."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from tilery.codegen.triton.targets import GpuTarget
from tilery.graph.builder import Value, apply
from tilery.graph.conditions import holds
from tilery.graph.expansion import ExpandingOperator, Outputs
from tilery.graph.operator import register
from tilery.graph.ops import checks
from tilery.graph.ops.composition import along, composite, dtype_of, shape_of, typed, widened, with_dtype, with_shape
from tilery.graph.ops.creation import iota, size_node
from tilery.graph.ops.elementwise import exp, log, rsqrt, where
from tilery.graph.ops.gather import take
from tilery.graph.ops.indices import check_index_dtype, source_of
from tilery.graph.ops.movement import broadcast_to, swapaxes
from tilery.graph.ops.reduction import extreme_or_identity, sum_
from tilery.graph.ops.spans import checked_lengths
from tilery.graph.parallel_steps import Launches
from tilery.graph.types import TensorType, buffer_for, type_of
from tilery.ir import build
from tilery.ir.expressions import Buffer, Size, plain, product
from tilery.kernels import flash_attention, flash_decoding, gpu_attention
from tilery.kernels.attention_tiles import Operands
from tilery.support.dtypes import BOOL, FLOAT32, INT64
from tilery.support.errors import GraphError
from tilery.tile.launching.operators import TileOperator, has_results
from tilery.tile.launching.placeholders import RunTimeSize, formula_of

_TILE_LIMITS = ((64, 192), (64, 64), (32, 32), (16, 16), (8, 8))
"""The most queries and keys in a tile. The first suits a CPU; the others are for chips with less room."""
_FEW_QUERIES = 2
"""Up to this many go to flash-decoding, which reads the keys for each. Twice as many do if heads share that work."""
_FEW_KEYS = 16
"""No more than this are not worth dividing."""


@register("attention")
class _Attention(TileOperator, ExpandingOperator):
    """Its operands are q, k, v, perhaps a mask, and with `lengths` those."""

    def __init__(
        self, scale: Any = None, causal: Any = False, grouped: Any = False, lengths: Any = False, logsumexp: Any = False
    ) -> None:
        self._scale = None if scale is None else float(checks.number(scale, "scale"))
        self._is_causal, self._is_grouped, self._has_lengths = bool(causal), bool(grouped), bool(lengths)
        self._gives_logsumexp = bool(logsumexp)
        flags = {"grouped": grouped, "lengths": lengths, "logsumexp": logsumexp}
        options = {name: True for name, is_on in flags.items() if is_on}
        attrs = {"scale": self._scale, "causal": self._is_causal, **options}
        choices = [partial(self._launch, most) for most in _TILE_LIMITS]
        super().__init__("attention", attrs, self._output_type, choices, is_built_in=True)

    def _split(self, operands: Sequence[Any]) -> tuple[Any, Any, Any, Any, Any]:
        """q, k, v, the mask and the lengths, with None for what is not given."""
        q, k, v, *rest = operands
        lengths = rest.pop() if self._has_lengths else None
        return q, k, v, rest[0] if rest else None, lengths

    def _output_type(self, *types: TensorType) -> TensorType | tuple[TensorType, ...]:
        given = [buffer_for("operand", each) for each in types]
        if len(given) - self._has_lengths not in (3, 4) or any(len(each.shape) < 2 for each in given[:3]):
            raise GraphError("takes q, k and v of two axes or more, and perhaps a mask")
        (q, k, v, mask, lengths), described = self._split(given), ", ".join(map(str, types))
        is_narrow_cache = q.dtype is FLOAT32 and k.dtype.is_float and k.dtype.arithmetic is FLOAT32
        if not q.dtype.is_float or k.dtype is not v.dtype or not (q.dtype is k.dtype or is_narrow_cache):
            raise GraphError(
                f"q, k and v need one float dtype, or k and v a narrower one than float32; got {described}"
            )
        if (
            checks.differ(q.shape[-1], k.shape[-1])
            or checks.differ(k.shape[-2], v.shape[-2])
            or not holds(q.shape[-1] > 0)
        ):
            raise GraphError(
                f"the shapes must be [..., L, E], [..., S, E] and [..., S, F] with E above 0, got {described}"
            )
        batches = self._batches(q, k, v, described)
        scores = (*batches, q.shape[-2], k.shape[-2])
        if mask is not None and not (repeats_to(mask.shape, scores) and (mask.dtype is BOOL or mask.dtype.is_float)):
            raise GraphError(f"the mask must be bool or float, and broadcast to [..., L, S]; got {described}")
        if lengths is not None:
            check_index_dtype(lengths.dtype)
            if not repeats_to(lengths.shape, batches[:1]):
                raise GraphError(f"lengths must be a scalar, or have one entry for each sample; got {described}")
        result = type_of((*batches, q.shape[-2], v.shape[-1]), q.dtype)
        return (result, type_of(scores[:-1], q.dtype.arithmetic)) if self._gives_logsumexp else result

    def _batches(self, q: Buffer, k: Buffer, v: Buffer, described: str) -> tuple[Size, ...]:
        """The leading axes of the result."""
        leading = [each.shape[:-2] for each in (q, k, v)]
        if self._is_grouped:
            is_alike = all(leading) and not checks.differ(k.shape[-3], v.shape[-3]) and holds(k.shape[-3] > 0)
            if not is_alike or checks.differ(q.shape[-3] % k.shape[-3], 0):
                raise GraphError(
                    f"k and v need the same number of heads on axis -3, which divides q's; got {described}"
                )
            leading[1:] = [(*each[:-1], 1) for each in leading[1:]]
        batches = checks.broadcast(leading, (q, k, v))
        if not all(repeats_to(each, batches) for each in leading):
            raise GraphError(f"the batch axes do not broadcast, got {described}")
        return batches

    def _decoded_queries(self, queries: Size, keys: Size) -> Size:
        """How many queries flash-decoding takes: all or none. None if the keys would be few too."""
        if self._gives_logsumexp or queries == keys or (isinstance(keys, int) and keys <= _FEW_KEYS):
            return 0
        count = build.index(queries)
        return plain(build.select(count <= _FEW_QUERIES * (1 + self._is_grouped), count, 0))

    def workspace(self, operands: Sequence[Buffer]) -> list[Buffer]:
        q, k, v = operands[:3]
        batches, queries = product(self._batches(q, k, v, "")), self._decoded_queries(q.shape[-2], k.shape[-2])
        elements = flash_decoding.partials_size(batches, queries, k.shape[-2], v.shape[-1])
        return [] if queries == 0 else [Buffer("partials", q.dtype.arithmetic, (elements,))]

    def _launch(self, most: tuple[int, int], *tensors: Any) -> None:
        q, k = tensors[:2]
        few = RunTimeSize.of(self._decoded_queries(formula_of(q.shape[-2]), formula_of(k.shape[-2])))
        decodes = not isinstance(few, int) or few > 0
        *inputs, out = tensors[:-1] if decodes or self._gives_logsumexp else tensors
        operands, many = Operands(*self._split(inputs), out), q.shape[-2] - few
        group, scale = self._group_and_scale(q, k)
        options = group, most, scale, self._is_causal
        if decodes:
            flash_decoding.launch(operands, tensors[-1], few, *options)
        if not isinstance(many, int) or many > 0:
            flash_attention.launch(operands, tensors[-1] if self._gives_logsumexp else None, many, *options)

    def _group_and_scale(self, q: Any, k: Any) -> tuple[Any, float]:
        group = q.shape[-3] // k.shape[-3] if self._is_grouped else 1
        return group, q.shape[-1] ** -0.5 if self._scale is None else self._scale

    def parallel_steps(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], target: GpuTarget) -> list[Launches]:
        def launch(*tensors: Any) -> None:
            out, logsumexp = (*tensors[len(inputs) :], None)[:2]
            operands = Operands(*self._split(tensors[: len(inputs)]), out)
            gpu_attention.launch(operands, logsumexp, *self._group_and_scale(*tensors[:2]), self._is_causal, target)

        return [Launches(launch, inputs, outputs, when=has_results(outputs))]

    def steps(self, *operands: Value) -> Outputs | None:
        """A tile holds whole rows of q, k and v. If their lengths are open, it is two matrix products instead."""
        q, k, v, mask, lengths = self._split(operands)
        if all(isinstance(shape_of(each)[-1], int) for each in (q, k, v)):
            return None
        dtype, (q, k, v) = dtype_of(q), map(widened, (q, k, v))
        if self._is_grouped:
            shared_heads = iota(shape_of(q)[-3]) // size_node(shape_of(q)[-3] // shape_of(k)[-3])
            k, v = take(k, shared_heads, -3), take(v, shared_heads, -3)
        scale = rsqrt(with_dtype(size_node(shape_of(q)[-1]), dtype.arithmetic)) if self._scale is None else self._scale
        scores = (q * scale) @ swapaxes(k, -1, -2)
        if mask is not None:
            is_bool = dtype_of(mask) is BOOL
            scores = where(mask, scores, -math.inf) if is_bool else scores + with_dtype(mask, dtype.arithmetic)
        keys, diagonal = iota(shape_of(k)[-2]), along(iota(shape_of(q)[-2]), 0, 2)
        if lengths is not None:
            rank = max(len(shape_of(each)) for each in (q, k, v))
            lengths = with_shape(with_dtype(lengths, INT64), [*shape_of(lengths), *[1] * (rank - 1)])
            scores, v = where(keys < lengths, scores, -math.inf), where(along(keys, 0, 2) < lengths, v, 0)
            diagonal = diagonal + lengths - size_node(shape_of(q)[-2])
        if self._is_causal:
            scores = where(keys <= diagonal, scores, -math.inf)
        peak = extreme_or_identity("max", scores, [-1])
        weights = exp(scores - where(peak == -math.inf, 0, peak))
        total = sum_(weights, -1, True)
        result = with_dtype((weights @ v) * where(total == 0, 0, 1 / total), dtype)
        if not self._gives_logsumexp:
            return result
        logsumexp = broadcast_to(where(total == 0, 0, peak + log(total)), [*shape_of(result)[:-1], 1])
        return result, with_shape(logsumexp, shape_of(result)[:-1])


def repeats_to(shape: Sequence[Size], whole: Sequence[Size]) -> bool:
    """Broadcasting as the kernels do it: only along a size that is known to be 1."""
    pairs = zip(shape[::-1], whole[::-1], strict=False)
    return len(shape) <= len(whole) and not any(own != 1 and checks.differ(own, size) for own, size in pairs)


@composite
def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    grouped: bool = False,
    lengths: Any = None,
    logsumexp: bool = False,
    name: str | None = None,
) -> Any:
    """softmax(q @ kᵀ * scale + mask) @ v, as torch's scaled_dot_product_attention. Leading axes broadcast.

    A bool mask is true where a query may attend. With `causal`, query i sees the keys up to i. A query that
    sees no key gives zeros. The scale defaults to 1 / sqrt(q.shape[-1]).

    With `grouped`, k and v may have fewer heads on axis -3, and neighbouring heads of q share one. `lengths` is a
    tensor of how many keys count, for all samples or for each on the first axis. The rest may hold anything, and
    `causal` aligns the last query with the last key that counts. With a float32 q, k and v may be narrower floats.

    With `logsumexp` it also returns that of each query's scores, which `attention_gradient` takes.
    """
    if lengths is not None:
        keys = shape_of(k := typed(k))[-2:-1] or (0,)
        lengths = checked_lengths(typed(lengths), keys[0], source_of(lengths, name or "attention"))
    attrs = {
        "scale": scale,
        "causal": causal,
        "grouped": grouped,
        "lengths": lengths is not None,
        "logsumexp": logsumexp,
    }
    return apply("attention", [q, k, v, *(each for each in (mask, lengths) if each is not None)], attrs, name)
