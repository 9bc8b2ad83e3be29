"""`Product`: a matmul or a convolution, which expands to use the CPU's dot products of bytes or of bfloat16."""

from collections.abc import Sequence

from tilery.graph.builder import Value
from tilery.graph.node import Node
from tilery.graph.ops.bfloat16_products import bfloat16_source, paired_product
from tilery.graph.ops.composition import dtype_of, with_dtype
from tilery.graph.ops.integer_products import IntegerProduct
from tilery.support.dtypes import promote
from tilery.support.target import Target


class Product(IntegerProduct):
    def may_expand(self, operands: Sequence[Node]) -> bool:
        return super().may_expand(operands) or all(bfloat16_source(each) is not None for each in operands)

    def cpu_steps(self, target: Target, *operands: Value) -> Value | None:
        a, b = map(bfloat16_source, operands)
        if a is None or b is None or not target.bfloat16_dot_product:
            return self.steps(*operands)
        total = paired_product(self.name, self.attrs, a, b)
        return None if total is None else with_dtype(total, promote(*map(dtype_of, operands)))
