"""Prints expressions, loads and stores as LLVM instructions, with common subexpression elimination."""

from collections.abc import Iterator
from contextlib import contextmanager

from tilery.codegen.llvm import syntax
from tilery.codegen.llvm.libm_fallback import retry_function
from tilery.codegen.llvm.streaming import STREAMED_BYTES, streaming_store
from tilery.codegen.llvm.syntax import memory_type, value_type, vector_of
from tilery.codegen.passes.legalize import saturation
from tilery.ir import build, linear, visit
from tilery.ir.expressions import SHARED, TRUE, Buffer, Const, Expr, Lanes, Load, Op, Shuffle, Sum, Var
from tilery.ir.semantics import RETRIES
from tilery.ir.statements import Store
from tilery.support.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, DType

ZEROS = "@zeros = internal constant [2048 x i8] zeroinitializer, align 64"
"""A load whose scalar mask is false reads from here instead of its own address, which needs no branch."""


class InstructionBuilder:
    """Appends the instructions of one function, and tracks the available expressions, whose results it reuses."""

    def __init__(self, helpers: dict[str, None]) -> None:
        self._helpers = helpers
        """Other declarations and definitions that the module needs."""
        self.lines: list[str] = []
        self.bound: dict[Var | Buffer, str] = {}
        """The SSA names of loop counters, parameters and buffers' addresses."""
        self.slots: dict[Var, str] = {}
        """The alloca of each assigned variable; LLVM promotes them to registers."""
        self._available: dict[tuple[Expr | Buffer, int | Expr], str] = {}
        self._readers: dict[Var | Buffer, list[tuple[Expr | Buffer, int | Expr]]] = {}
        self._count = 0

    def fresh(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    def emit(self, instruction: str) -> str:
        """Appends an instruction, and returns the name of its result."""
        name = self.fresh()
        self.lines.append(f"  {name} = {instruction}")
        return name

    def do(self, instruction: str) -> None:
        """Appends an instruction that has no result."""
        self.lines.append(f"  {instruction}")

    def invalidate(self, changed: Var | Buffer) -> None:
        """Drops the available values that depend on a variable or a buffer, or on one that may alias it."""
        overlapping = [each for each in self._readers if _is_shared(each)] if _is_shared(changed) else [changed]
        for source in overlapping:
            for key in self._readers.pop(source, ()):
                self._available.pop(key, None)

    def place(self, buffer: Buffer, address: str) -> None:
        """Gives a buffer its address. After unrolling, the same one may be allocated again elsewhere."""
        self.bound[buffer] = address
        self._available = {key: name for key, name in self._available.items() if key[0] is not buffer}
        self.invalidate(buffer)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """For a loop body or a branch: values computed there do not dominate what follows, so they are dropped."""
        before = dict(self._available)
        yield
        self._available = {key: name for key, name in self._available.items() if before.get(key) == name}

    def _remember(self, key: tuple[Expr | Buffer, int | Expr], name: str, reads: frozenset[Var | Buffer]) -> str:
        self._available[key] = name
        for source in reads:
            self._readers.setdefault(source, []).append(key)
        return name

    def of(self, node: Expr, lanes: int = 0) -> str:
        """The SSA name or literal of a value, broadcast to `lanes`. It is computed unless it is available."""
        lanes = lanes or node.lanes
        if isinstance(node, Const):
            return syntax.literal(node, lanes)
        known = self._available.get((node, lanes))
        if known is None:
            if node.depth > visit.SAFE_DEPTH:
                for inner in visit.subexpressions(
                    *node.operands, stop=lambda each: (each, each.lanes) in self._available
                ):
                    self.of(inner)
            name = self._compute(node) if lanes == node.lanes else self._broadcast(node, lanes)
            known = self._remember((node, lanes), name, node.reads)
        return known

    def typed(self, node: Expr, lanes: int = 0) -> str:
        return f"{value_type(node.dtype, lanes or node.lanes)} {self.of(node, lanes)}"

    def _broadcast(self, node: Expr, lanes: int) -> str:
        single = vector_of(value_type(node.dtype), lanes)
        first = self.emit(f"insertelement {single} poison, {self.typed(node)}, i32 0")
        return self.emit(f"shufflevector {single} {first}, {single} poison, <{lanes} x i32> zeroinitializer")

    def _compute(self, node: Expr) -> str:
        if isinstance(node, Op):
            return self._operation(node)
        if isinstance(node, Load):
            return self._load(node)
        if isinstance(node, Sum):
            return self._sum(node)
        if isinstance(node, Var):
            if node in self.slots:
                return self.emit(f"load {value_type(node.dtype, node.lanes)}, ptr {self.slots[node]}")
            return self.bound[node]
        if isinstance(node, Lanes):
            return syntax.integer_vector("i64", range(node.lanes))
        assert isinstance(node, Shuffle)
        lanes = max(operand.lanes for operand in node.operands)
        first, second = self.typed(node.operands[0], lanes), self.typed(node.operands[-1], lanes)
        if node.lanes == 1:
            return self.emit(f"extractelement {first}, i32 {node.picks[0]}")
        picks = syntax.integer_vector("i32", node.picks)
        return self.emit(f"shufflevector {first}, {second}, <{node.lanes} x i32> {picks}")

    def _sum(self, node: Sum) -> str:
        """Adds the last term to the sum of the others, so that sums share their common prefixes."""
        terms = sorted(node.terms, key=lambda item: item[0].lanes)
        for count in range(visit.SAFE_DEPTH, len(terms), visit.SAFE_DEPTH):  # so that the recursion stays shallow
            self.of(linear.combine(terms[:count]))
        if node.constant:
            name, left, right = "add", linear.combine(terms), build.index(node.constant)
        elif len(terms) > 1:
            name, left, right = "add", linear.combine(terms[:-1]), linear.combine(terms[-1:])
        else:
            name, left, right = "mul", terms[0][0], build.index(terms[0][1])
        return self.emit(f"{name} {self.typed(left, node.lanes)}, {self.of(right, node.lanes)}")

    def _operation(self, node: Op) -> str:
        name, lanes, first = node.name, node.lanes, node.operands[0]
        if name in ("cast", "bitcast"):
            return self._cast(node)
        if name == "streamed":
            return self.of(first, lanes)
        if name == "select":
            arms = ", ".join(self.typed(arm, lanes) for arm in node.operands[1:])
            return self.emit(f"select {self.typed(first)}, {arms}")
        kind = value_type(first.dtype, lanes)
        operands = [self.of(operand, lanes) for operand in node.operands]
        plain, arguments = f"{kind} {', '.join(operands)}", ", ".join(f"{kind} {value}" for value in operands)
        if name in syntax.FIELD_BITS:
            return self._on_fields(name, operands, lanes)
        if name in syntax.PAIR_PRODUCTS:
            halves = vector_of("bfloat", 2 * lanes)
            left, right = (f"{halves} {self.emit(f'bitcast {kind} {each} to {halves}')}" for each in operands[:2])
            intrinsic = syntax.PAIR_PRODUCTS[name].format(bits=32 * lanes)
            return self.emit(f"call {kind} @llvm.{intrinsic}({kind} {operands[2]}, {left}, {right})")
        if name in RETRIES:
            symbol, texts = retry_function(RETRIES[name], node.dtype, lanes, len(operands) - 1)
            self._helpers.update(dict.fromkeys(texts))
            return self.emit(f"call {kind} {symbol}({arguments})")
        if first.dtype.is_float:
            if name in syntax.FLOAT_INTRINSICS:
                return self.emit(f"call {kind} @llvm.{syntax.FLOAT_INTRINSICS[name]}({arguments})")
            if name in syntax.FLOAT_COMPARISONS:
                return self.emit(f"fcmp {syntax.FLOAT_COMPARISONS[name]} {plain}")
            return self.emit(f"{'fneg' if name == 'neg' else syntax.FLOAT_INSTRUCTIONS[name]} {plain}")
        sign = "s" if first.dtype.kind == "signed" else "u"
        match name:
            case "min" | "max":
                return self.emit(f"call {kind} @llvm.{sign}{name}({arguments})")
            case "abs":
                return self.emit(f"call {kind} @llvm.abs({arguments}, i1 false)") if sign == "s" else operands[0]
            case "neg":
                return self.emit(f"sub {kind} zeroinitializer, {operands[0]}")
            case "lt" | "le" | "eq" | "ne":
                return self.emit(f"icmp {sign * name.startswith('l')}{name} {plain}")
            case "floordiv" | "mod":
                return self.emit(f"{'udiv' if name == 'floordiv' else 'urem'} {plain}")
            case "quotient" | "remainder":
                return self.emit(f"{sign}{'div' if name == 'quotient' else 'rem'} {plain}")
            case "shr":
                return self.emit(f"{'ashr' if sign == 's' else 'lshr'} {plain}")
        return self.emit(f"{name} {plain}")

    def _on_fields(self, name: str, operands: list[str], lanes: int) -> str:
        """An instruction that takes each 32-bit word of its first two operands as several narrower integers."""
        words, bits = vector_of("i32", lanes), syntax.FIELD_BITS[name]
        fields = vector_of(f"i{bits}", lanes * 32 // bits)
        factors = [f"{fields} {self.emit(f'bitcast {words} {each} to {fields}')}" for each in operands[:2]]
        if name == "psraw8":
            return self.emit(f"bitcast {fields} {self.emit(f'ashr {factors[0]}, splat (i16 8)')} to {words}")
        arguments = ", ".join([*(f"{words} {total}" for total in operands[2:]), *factors])
        result = vector_of("i16", 2 * lanes) if name == "pmaddubsw" else words
        call = self.emit(f"call {result} @llvm.{syntax.dot_product_intrinsic(name, lanes)}({arguments})")
        return self.emit(f"bitcast {result} {call} to {words}")

    def _cast(self, node: Op) -> str:
        (source,) = node.operands
        value, result = self.typed(source), value_type(node.dtype, node.lanes)
        half = vector_of("half", node.lanes)
        if node.name == "bitcast":
            return self.emit(f"bitcast {value} to {result}")
        if node.dtype is BOOL:
            return self.of(build.op("ne", source, 0))
        if source.dtype is FLOAT16:
            return self.emit(f"fpext {half} {self.emit(f'bitcast {value} to {half}')} to {result}")
        if node.dtype is FLOAT16:
            return self.emit(f"bitcast {half} {self.emit(f'fptrunc {value} to {half}')} to {result}")
        if source.dtype.is_float and node.dtype.is_integer:
            return self._saturating_cast(source, node.dtype)
        return self.emit(f"{syntax.conversion(source.dtype, node.dtype)} {value} to {result}")

    def _saturating_cast(self, source: Expr, dtype: DType) -> str:
        """LLVM has an intrinsic for it, but on x86 it converts a vector lane by lane."""
        result, instruction = value_type(dtype, source.lanes), "fptosi" if dtype.kind == "signed" else "fptoui"
        if source.lanes == 1:
            return self.emit(f"call {result} @llvm.{instruction}.sat({self.typed(source)})")
        fits, end = saturation(source, dtype)
        converted = self.emit(f"{instruction} {self.typed(source)} to {result}")  # poison where it does not fit
        return self.emit(f"select {self.typed(fits)}, {result} {converted}, {self.typed(end)}")

    def address(self, buffer: Buffer, offset: Expr) -> str:
        """An element's address. The constant is added last, so that it becomes the instruction's displacement."""
        terms, constant = linear.terms_of(offset)
        if not terms and not constant:
            return self.bound[buffer]
        known = self._available.get((buffer, offset))
        if known is not None:
            return known
        base, step = (
            (self.address(buffer, offset - constant), build.index(constant))
            if constant
            else (self.bound[buffer], offset)
        )
        name = self.emit(f"getelementptr {memory_type(buffer.dtype)}, ptr {base}, {self.typed(step)}")
        return self.set_address(buffer, offset, name)

    def set_address(self, buffer: Buffer, offset: Expr, name: str) -> str:
        return self._remember((buffer, offset), name, offset.reads)

    def _pointer(self, buffer: Buffer, offset: Expr, lanes: int) -> tuple[str, bool]:
        """One pointer and True if the lanes are consecutive; otherwise a vector of pointers and False."""
        uniform, varying = linear.uniform_and_varying(offset)
        base = self.address(buffer, uniform)
        if lanes == 1 or varying is Lanes(lanes):
            return base, True
        steps = self.typed(varying, lanes)
        if max(-varying.low, varying.high) < 1 << 31:  # gathers are twice as wide with 32-bit indices
            steps = f"<{lanes} x i32> {self.emit(f'trunc {steps} to <{lanes} x i32>')}"
        return self.emit(f"getelementptr {memory_type(buffer.dtype)}, ptr {base}, {steps}"), False

    def _load(self, node: Load) -> str:
        lanes, align = node.lanes, node.dtype.size
        kind = memory_type(node.dtype, lanes)
        pointer, dense = self._pointer(node.buffer, node.indices[0], lanes)
        # Even with every lane masked, a load from an unmapped page takes hundreds of cycles.
        uniform = [each for each in build.conjuncts(node.mask) if each.lanes == 1]
        is_wanted = node.mask if node.mask.lanes == 1 else build.all_of(uniform)
        if dense and is_wanted is not TRUE:
            pointer = self.emit(f"select {self.typed(is_wanted)}, ptr {pointer}, ptr @zeros")
        if dense and node.mask.lanes == 1:
            value = self.emit(f"load {kind}, ptr {pointer}, align {align}")
        else:
            how = "load(ptr" if dense else f"gather(<{lanes} x ptr>"
            rest = f"{self.typed(node.mask, lanes)}, {kind} zeroinitializer"
            value = self.emit(f"call {kind} @llvm.masked.{how} align {align} {pointer}, {rest})")
        return self.emit(f"icmp ne {kind} {value}, zeroinitializer") if node.dtype is BOOL else value

    def store(self, store: Store) -> None:
        dtype, lanes = store.buffer.dtype, store.indices[0].lanes
        kind, value = memory_type(dtype, lanes), self.of(store.value, lanes)
        if dtype is BOOL:
            value = self.emit(f"zext {value_type(BOOL, lanes)} {value} to {kind}")
        pointer, dense = self._pointer(store.buffer, store.indices[0], lanes)
        is_streamed = isinstance(store.value, Op) and store.value.name == "streamed"
        if dense and store.mask is TRUE and is_streamed and lanes * dtype.size % STREAMED_BYTES == 0:
            symbol, text = streaming_store(kind, lanes * dtype.size, dtype.size)
            self._helpers[text] = None
            self.do(f"call void {symbol}({kind} {value}, ptr {pointer})")
        elif dense and store.mask is TRUE:
            if lanes > 1 and dtype.size >= 4 and _is_conditional_update(store):
                value = self._behind_fence(value, dtype, lanes)
            self.do(f"store {kind} {value}, ptr {pointer}, align {dtype.size}")
        else:
            assert lanes > 1, "a scalar store is made conditional with If"
            if dense and dtype not in (FLOAT32, FLOAT64):
                # With AVX-512, LLVM 22 merges a truncation into a masked store. If one lane is left in the mask, it
                # then stores that lane at its full width, over its neighbours.
                value = self._behind_fence(value, dtype, lanes)
            how = f"store({kind} {value}, ptr" if dense else f"scatter({kind} {value}, <{lanes} x ptr>"
            self.do(f"call void @llvm.masked.{how} align {dtype.size} {pointer}, {self.typed(store.mask, lanes)})")
        self.invalidate(store.buffer)

    def _behind_fence(self, value: str, dtype: DType, lanes: int) -> str:
        """The same value, behind an optimisation barrier. That takes only floats."""
        kind, size = memory_type(dtype, lanes), dtype.size * lanes
        if size % 4:  # Repeated until it fills floats: LLVM's AArch64 back end aborts on casting two bytes to a half.
            repeated = self._cycled(value, dtype, lanes, 4 * lanes)
            return self._cycled(self._behind_fence(repeated, dtype, 4 * lanes), dtype, 4 * lanes, lanes)
        floats = vector_of("float", size // 4)
        given = self.emit(f"bitcast {kind} {value} to {floats}")
        fenced = self.emit(f"call {floats} @llvm.arithmetic.fence({floats} {given})")
        return self.emit(f"bitcast {floats} {fenced} to {kind}")

    def _cycled(self, value: str, dtype: DType, lanes: int, count: int) -> str:
        """The first `count` of its lanes, repeated as needed."""
        kind, picks = memory_type(dtype, lanes), syntax.integer_vector("i32", [place % lanes for place in range(count)])
        return self.emit(f"shufflevector {kind} {value}, {kind} poison, <{count} x i32> {picks}")


def _is_conditional_update(store: Store) -> bool:
    """Whether it is like `y[i] = select(c, x, y[i])`, which LLVM would turn into a masked store.

    A masked store is slow on many CPUs, and defeats store-to-load forwarding.
    """
    return isinstance(store.value, Op) and store.value.name == "select" and store.buffer in store.value.reads


def _is_shared(source: Var | Buffer) -> bool:
    return isinstance(source, Buffer) and source.space == SHARED
