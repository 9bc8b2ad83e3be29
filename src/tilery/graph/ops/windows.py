"""Convolution and pooling: operators that slide a window over channels-last tensors.

A tensor is [batch, spatial axes..., channels], which for images is NHWC. A *tap* is one position within the window.
`conv2d` and the 2-D pools are what the rewrite rules know, so the general functions use them where they can.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

from tilery.graph.builder import Value, apply, isolated
from tilery.graph.conditions import holds
from tilery.graph.operator import Operator, register
from tilery.graph.ops import checks
from tilery.graph.ops.checks import shape_text
from tilery.graph.ops.composition import (
    LookupTable,
    as_float,
    composite,
    dtype_of,
    lookup_table,
    named,
    shape_of,
    typed,
    widened,
    with_dtype,
    with_shape,
)
from tilery.graph.ops.contraction import contraction
from tilery.graph.ops.fast_convolution import by_winograd
from tilery.graph.ops.padding import as_padding, margins_of, padded_read, plane_padding
from tilery.graph.ops.products import Product
from tilery.graph.ops.reduction import reduction
from tilery.graph.sizes import dimension_of, size_of
from tilery.graph.types import as_shape, buffer_for
from tilery.ir import build
from tilery.ir.compute.definition import Axis, Compute, axes_over
from tilery.ir.expressions import Buffer, Expr, Size, plain
from tilery.support.dtypes import as_dtype
from tilery.support.errors import GraphError

_SAME_PADDINGS = ("same", "same_lower")


def spatial_names(letters: str, rank: int) -> list[str]:
    """Names for the loops over `rank` spatial axes, such as "h" and "w" from "dhw"."""
    return list(letters[-rank:]) if rank <= len(letters) else [f"{letters[-1]}_{axis}" for axis in range(rank)]


class _Sweep(NamedTuple):
    """How the window moves along one axis: tap t of result i reads the input at i * stride + t * dilation - low."""

    size: Size
    taps: Size
    stride: int
    dilation: int
    low: Size
    high: Size
    results: Size

    @property
    def overhang(self) -> Size:
        """How far the last window reaches past the padding, which it can with `ceil_mode`."""
        end = (self.results - 1) * self.stride + (self.taps - 1) * self.dilation + 1
        return build.larger(end - self.low - self.size - self.high, 0)


class _WindowOptions:
    """The stride, padding and dilation of a window, checked, for any number of spatial axes."""

    def __init__(self, stride: Any, padding: Any, dilation: Any, ceil_mode: Any = False) -> None:
        self.stride, self.dilation = checks.integers(stride, "stride", 1), checks.integers(dilation, "dilation", 1)
        is_named = isinstance(padding, str)
        self.padding = checks.option(padding, "padding", _SAME_PADDINGS) if is_named else as_padding(padding)
        self.ceil_mode = checks.flag(ceil_mode, "ceil_mode")

    @property
    def attrs(self) -> dict[str, Any]:
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}

    def sweeps(self, x: Buffer, window: Sequence[Size]) -> list[_Sweep]:
        rank, sizes = len(window), x.shape[1:-1]
        strides, gaps = checks.per_axis(self.stride, rank, "stride"), checks.per_axis(self.dilation, rank, "dilation")
        reaches = [(taps - 1) * gap + 1 for taps, gap in zip(window, gaps, strict=True)]
        margins: Sequence[tuple[Size, Size]]
        if isinstance(self.padding, str):
            margins = list(map(self._same_margins, sizes, strides, reaches))
        else:
            margins = margins_of(self.padding, replace(x, shape=sizes))
        counts = list(map(self._count, sizes, strides, reaches, margins))
        if not all(holds(size >= 1) for size in (*window, *counts)):
            spans = "x".join(str(dimension_of(reach)) for reach in reaches)
            raise GraphError(
                f"the window must not be empty and must fit the padded input: it spans {spans}, "
                f"and the input is {shape_text(x)} with padding {tuple(margins)}"
            )
        return list(map(_Sweep, sizes, window, strides, gaps, *zip(*margins, strict=True), counts))

    def _same_margins(self, size: Size, stride: int, reach: Size) -> tuple[Size, Size]:
        """Just enough for ceil(size / stride) results. An odd total has its larger half last, or first if "lower"."""
        total = build.larger((build.ceildiv(size, stride) - 1) * stride + reach - size, 0)
        return (total // 2, total - total // 2) if self.padding == "same" else (total - total // 2, total // 2)

    def _count(self, size: Size, stride: int, reach: Size, margins: tuple[Size, Size]) -> Size:
        if isinstance(self.padding, str):
            return plain(build.ceildiv(size, stride))
        slack = size + sum(margins) - reach
        if not self.ceil_mode:
            return slack // stride + 1
        # As in torch, the extra window counts only if it starts before the padding at the end.
        rounded_up = build.op("min", build.ceildiv(slack, stride) + 1, build.ceildiv(size + margins[0], stride))
        return build.larger(rounded_up, slack // stride + 1)


def _loops(
    x: Buffer, sweeps: Sequence[_Sweep], reduces: bool = True
) -> tuple[tuple[Axis, ...], list[Axis], list[Expr]]:
    """The axes over the batch and the results, those over the taps, and the pixel of `x` that they name."""
    places = axes_over([x.shape[0], *(each.results for each in sweeps)], ["b", *spatial_names("dhw", len(sweeps))])
    names = spatial_names("qrs", len(sweeps))
    taps = [Axis(name, each.taps, reduces=reduces) for name, each in zip(names, sweeps, strict=True)]
    triples = zip(places[1:], taps, sweeps, strict=True)
    return places, taps, [places[0], *(i * each.stride + tap * each.dilation - each.low for i, tap, each in triples)]


def _check_nhwc(x: Buffer) -> None:
    if len(x.shape) != 4:
        raise GraphError(f"the input must be NHWC, got the shape {shape_text(x)}")


def check_convolution(x: Buffer, w: Buffer, groups: int) -> None:
    """The shape rules that a convolution and a transposed convolution share."""
    if len(x.shape) < 3 or len(w.shape) != len(x.shape):
        raise GraphError(
            "the input is [batch, spatial axes..., channels] and the weights are [window..., C, F], "
            f"of the same rank; got {shape_text(x)} and {shape_text(w)}"
        )
    if checks.differ(x.shape[-1], w.shape[-2] * groups) or checks.differ(w.shape[-1] % groups, 0):
        raise GraphError(
            f"the input's channels must be groups ({groups}) times the weights' C, and groups must divide their F; "
            f"got the channels-last input {shape_text(x)} and the [window..., C, F] weights {shape_text(w)}"
        )


def _convolution(x: Buffer, w: Buffer, options: _WindowOptions, groups: int, words: Any) -> Compute:
    check_convolution(x, w, groups)
    *window, channels, filters = w.shape
    places, taps, pixel = _loops(x, options.sweeps(x, window))
    f, c = Axis("f", filters), Axis("c", channels, reduces=True)
    channel = c if groups == 1 else f // (filters // groups) * channels + c
    value = padded_read(x, [*pixel, channel], build.const(0, x.dtype))
    return contraction([*places, f, *taps, c], [value, w[(*taps, c, f)]], bool(words))


@register("conv")
def _conv(stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1, words: Any = False) -> Operator:
    options, count = _WindowOptions(stride, padding, dilation), checks.integer(groups, "groups", 1)
    attrs = options.attrs | {"groups": count} | ({"words": True} if words else {})
    return Product("conv", attrs, lambda x, w: _convolution(x, w, options, count, words))


@register("conv2d")
def _conv2d(stride: Any = (1, 1), padding: Any = 0, dilation: Any = 1, groups: Any = 1, words: Any = False) -> Operator:
    steps, sides, gaps = checks.pair(stride, "stride", 1), plane_padding(padding), checks.pair(dilation, "dilation", 1)
    options, count = _WindowOptions(steps, sides, gaps), checks.integer(groups, "groups", 1)

    def define(x: Buffer, w: Buffer) -> Compute:
        if len(w.shape) != 4:
            raise GraphError(f"the weights must be RSCF, got the shape {shape_text(w)}")
        _check_nhwc(x)
        return _convolution(x, w, options, count, words)

    return Product("conv2d", options.attrs | {"groups": count} | ({"words": True} if words else {}), define)


@register("patches")
def _patches(extents: Any, stride: Any, padding: Any, dilation: Any) -> Operator:
    """im2col: each window of these `extents`, as [batch, results..., taps..., channels]."""
    window, options = as_shape(extents), _WindowOptions(stride, padding, dilation)

    def define(x: Buffer) -> Compute:
        if len(x.shape) != len(window) + 2:
            raise GraphError(f"a window of {window} needs [batch, as many axes, channels], got {shape_text(x)}")
        places, taps, pixel = _loops(x, options.sweeps(x, list(map(size_of, window))), reduces=False)
        c = Axis("c", x.shape[-1])
        return Compute.of([*places, *taps, c], padded_read(x, [*pixel, c], build.const(0, x.dtype)))

    return Operator("patches", {"extents": window, **options.attrs}, define)


def window_margins(x: Value, window: Sequence[Any], *options: Any) -> list[tuple[Any, Any]]:
    """The padding of each spatial axis, with what `ceil_mode` adds. `options` are those of `max_pool`."""
    sweeps = _WindowOptions(*options).sweeps(buffer_for("x", x.type), list(map(size_of, window)))
    return [(dimension_of(each.low), dimension_of(each.high + each.overhang)) for each in sweeps]


def _pool_sweeps(x: Buffer, window: Sequence[int], options: _WindowOptions) -> list[_Sweep]:
    if len(x.shape) < 3:
        raise GraphError(f"the input must be [batch, spatial axes..., channels], got the shape {shape_text(x)}")
    return options.sweeps(x, checks.per_axis(window, len(x.shape) - 2, "kernel_size"))


def _pooling(kind: str, x: Buffer, window: Sequence[int], options: _WindowOptions) -> Compute:
    places, taps, pixel = _loops(x, _pool_sweeps(x, window, options))
    c = Axis("c", x.shape[-1])
    fill = build.const(x.dtype.lowest if kind == "max" else 0, x.dtype)
    return reduction(kind, [*places, c, *taps], padded_read(x, [*pixel, c], fill))


def _pool(
    name: str, kind: str, /, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any
) -> Operator:
    window = checks.integers(kernel_size, "kernel_size", 1)
    options = _WindowOptions(stride, padding, dilation, ceil_mode)
    attrs = {"kernel_size": window, **options.attrs, "ceil_mode": options.ceil_mode}
    return Operator(name, attrs, lambda x: _pooling(kind, x, window, options))


def _pool2d(name: str, kind: str, /, kernel_size: Any, stride: Any = None, padding: Any = 0) -> Operator:
    window, sides = checks.pair(kernel_size, "kernel_size", 1), plane_padding(padding)
    steps = window if stride is None else checks.pair(stride, "stride", 1)
    if any(max(margins) >= size for margins, size in zip(sides, window, strict=True)):
        raise GraphError(f"padding must be smaller than the window {window}, got {sides}")

    def define(x: Buffer) -> Compute:
        _check_nhwc(x)
        return _pooling(kind, x, window, _WindowOptions(steps, sides, 1))

    return Operator(name, {"kernel_size": window, "stride": steps, "padding": sides}, define)


register("max_pool")(partial(_pool, "max_pool", "max"))
register("sum_pool")(partial(_pool, "sum_pool", "sum"))
register("max_pool2d")(partial(_pool2d, "max_pool2d", "max"))
register("avg_pool2d")(partial(_pool2d, "avg_pool2d", "mean"))


@register("pool_divisors")
def _pool_divisors(extents: Any, count_include_pad: Any, dtype: Any, **pool: Any) -> Operator:
    """How many taps of each window an average counts, as [results..., 1]. `extents` are the input's spatial sizes."""
    sizes, element, attrs = as_shape(extents), as_dtype(dtype), dict(_pool("sum_pool", "sum", **pool).attrs)
    counts_padding = checks.flag(count_include_pad, "count_include_pad")
    options = _WindowOptions(attrs["stride"], attrs["padding"], attrs["dilation"], attrs["ceil_mode"])

    def counted_taps(result: Expr, sweep: _Sweep) -> Expr:
        first, end = (-sweep.low, sweep.size + sweep.high) if counts_padding else (0, sweep.size)
        start = result * sweep.stride - sweep.low
        skipped, within = (build.ceildiv(limit - start, sweep.dilation) for limit in (first, end))
        return build.op("max", build.op("min", within, sweep.taps) - build.op("max", skipped, 0), 0)

    def define() -> Compute:
        sweeps = _pool_sweeps(Buffer("x", element, (1, *map(size_of, sizes), 1)), attrs["kernel_size"], options)
        axes = axes_over([*(each.results for each in sweeps), 1])
        return Compute.of(axes, build.cast(reduce(Expr.__mul__, map(counted_taps, axes, sweeps)), element))

    own = {"extents": sizes, "count_include_pad": counts_padding, "dtype": element.name}
    return LookupTable("pool_divisors", own | attrs, define)


def _known_margins(sweeps: Sequence[_Sweep]) -> list[tuple[int, int]] | None:
    """The padding as numbers, with any overhang added to it; or None if it depends on a symbol."""
    margins = [(each.low, each.high + each.overhang) for each in sweeps]
    return margins if all(isinstance(side, int) for sides in margins for side in sides) else None  # type: ignore[return-value]


@composite
def conv(
    x: Any, w: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1, *, name: str | None = None
) -> Value:
    """The convolution of a channels-last input, over any number of spatial axes.

    The weights are [window..., C / groups, F]. `padding` has `pad`'s forms for the spatial axes, or is "same" for
    ceil(size / stride) results. That puts an odd pixel of padding at the end, and "same_lower" at the start.
    """
    x, w, options = typed(x), typed(w), _WindowOptions(stride, padding, dilation)
    image, weights = buffer_for("x", x.type), buffer_for("w", w.type)
    check_convolution(image, weights, checks.integer(groups, "groups", 1))
    sweeps = options.sweeps(image, weights.shape[:-2])
    if len(sweeps) > 2 or (margins := _known_margins(sweeps)) is None:
        return apply("conv", [x, w], options.attrs | {"groups": groups}, name)
    steps, gaps = [each.stride for each in sweeps], [each.dilation for each in sweeps]
    if len(sweeps) == 2:
        return conv2d(x, w, steps, margins, gaps, groups, name=name)
    # A sequence is an image of one row.
    x, w = with_shape(x, [shape_of(x)[0], 1, *shape_of(x)[1:]]), with_shape(w, [1, *shape_of(w)])
    batch, _, *rest = shape_of(row := conv2d(x, w, [1, *steps], [(0, 0), *margins], [1, *gaps], groups))
    return named(with_shape(row, [batch, *rest]), name)


def _pool_attrs(kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any) -> dict[str, Any]:
    steps = kernel_size if stride is None else stride
    return {
        "kernel_size": kernel_size,
        "stride": steps,
        "padding": padding,
        "dilation": dilation,
        "ceil_mode": ceil_mode,
    }


@composite
def max_pool(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    *,
    name: str | None = None,
) -> Value:
    """The largest element of each window of a channels-last input, over any number of spatial axes.

    The stride defaults to the window, and `padding` is as for `conv`. `ceil_mode` adds a last, partial window.
    """
    x, attrs = typed(x), _pool_attrs(kernel_size, stride, padding, dilation, ceil_mode)
    window = checks.integers(kernel_size, "kernel_size", 1)
    sweeps = _pool_sweeps(
        buffer_for("x", x.type), window, _WindowOptions(attrs["stride"], padding, dilation, ceil_mode)
    )
    if len(sweeps) == 2 and (margins := _known_margins(sweeps)):
        pairs = zip(sweeps, margins, strict=True)
        if all(each.dilation == 1 and max(sides) < each.taps for each, sides in pairs):
            return max_pool2d(x, window, attrs["stride"], margins, name=name)
    return apply("max_pool", [x], attrs, name)


@composite
def avg_pool(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    name: str | None = None,
) -> Value:
    """The mean of each window, with the options of `max_pool`.

    With `count_include_pad` the padding counts as zeros. What a partial window has beyond the padding never counts.
    """
    x, attrs = as_float(typed(x)), _pool_attrs(kernel_size, stride, padding, dilation, ceil_mode)
    sums = apply("sum_pool", [widened(x)], attrs, None)
    attrs |= {"extents": shape_of(x)[1:-1], "count_include_pad": count_include_pad, "dtype": sums.dtype}
    return named(with_dtype(sums / lookup_table("pool_divisors", attrs), dtype_of(x)), name)


def conv2d(
    x: Any,
    w: Any,
    stride: Any = (1, 1),
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    name: str | None = None,
    winograd: bool = False,
) -> Value:
    """The 2-D convolution: an NHWC input and RSCF weights give NHWF. `padding` has `pad2d`'s forms.

    With `winograd`, 3×3 constant weights use Winograd's algorithm where that is faster, as in an imported model.
    It rounds a little more, and is several nodes.
    """
    attrs = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if checks.flag(winograd, "conv2d: winograd"):
        x, w = typed(x), typed(w)
        with isolated():
            direct = apply("conv2d", [x, w], attrs)
        if (faster := by_winograd(direct)) is not None:
            return named(faster, name)
    return apply("conv2d", [x, w], attrs, name)


def max_pool2d(x: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, *, name: str | None = None) -> Value:
    """The largest element of each window of an NHWC input. The stride defaults to the window."""
    return apply("max_pool2d", [x], {"kernel_size": kernel_size, "stride": stride, "padding": padding}, name)


def avg_pool2d(x: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, *, name: str | None = None) -> Value:
    """The mean of each window of an NHWC input, with padding counted as zeros."""
    return apply("avg_pool2d", [x], {"kernel_size": kernel_size, "stride": stride, "padding": padding}, name)
