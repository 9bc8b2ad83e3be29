"""Prints a flat program as an LLVM module.

No name that a user chose appears in it. Its entry points are `tilery_main` and `tilery_prepare`:
`void entry(void **buffers, void *scratch, void *workers)`.
"""

from tilery.codegen.llvm.machine import NEXT_MODULE
from tilery.codegen.llvm.streams import streams
from tilery.codegen.llvm.syntax import value_type
from tilery.codegen.llvm.values import ZEROS, Values
from tilery.codegen.support import SERVICES
from tilery.ir import visit
from tilery.ir.expressions import SHARED, Buffer, Var
from tilery.ir.statements import (
    Allocate,
    Assign,
    Block,
    Break,
    Call,
    For,
    Function,
    If,
    Launch,
    Prefetch,
    Program,
    Repeat,
    Service,
    Statement,
    Store,
)
from tilery.target import Target


def module_text(program: Program, target: Target) -> str:
    symbols = {function: f"@function{number}" for number, function in enumerate(visit.functions(program))}
    parts = [ZEROS, "declare void @tilery_parallel(ptr, ptr, i64, ptr)"]
    parts += [f"declare void @tilery_{name}(ptr{', i64' * count})" for name, count in SERVICES.items()]
    helpers: dict[str, None] = {}
    for function in symbols:
        if function.foreign is None:
            parts += _FunctionPrinter(symbols, helpers).print(function)
        else:
            parts.append(f"declare hidden void {symbols[function]}({', '.join(map(_type_of, function.parameters))})")
    parts += helpers
    for name, entry in (("main", program.main), ("prepare", program.prepare)):
        if entry is not None:
            loads, arguments = _unpack(entry.parameters)
            parts += [
                f"define void @tilery_{name}(ptr %packed, ptr %scratch, ptr %workers) #0 {{",
                *loads,
                f"  call void {symbols[entry]}({arguments}ptr %scratch, ptr %workers)",
                "  ret void\n}",
            ]
    # Without the two widths LLVM splits 512-bit vectors in half.
    width = 8 * target.vector_bytes
    parts.append(
        f'attributes #0 = {{ nounwind "no-builtins" "tune-cpu"="{target.cpu}" '
        f'"prefer-vector-width"="{width}" "min-legal-vector-width"="{width}" }}'
    )
    foreign = [function.foreign.llvm_ir(symbol[1:]) for function, symbol in symbols.items() if function.foreign]
    return NEXT_MODULE.join(["\n".join(parts) + "\n", *foreign])


def _type_of(parameter: Buffer | Var) -> str:
    return "ptr" if isinstance(parameter, Buffer) else value_type(parameter.dtype)


def _unpack(parameters: tuple[Buffer | Var, ...]) -> tuple[list[str], str]:
    """Instructions that read arguments from the eight-byte slots at %packed, and the argument list."""
    lines, arguments = [], ""
    for slot, parameter in enumerate(parameters):
        lines.append(f"  %slot{slot} = getelementptr i64, ptr %packed, i64 {slot}")
        lines.append(f"  %argument{slot} = load {_type_of(parameter)}, ptr %slot{slot}")
        arguments += f"{_type_of(parameter)} %argument{slot}, "
    return lines, arguments


class _FunctionPrinter:
    def __init__(self, symbols: dict[Function, str], helpers: dict[str, None]) -> None:
        self._symbols = symbols
        self._values = Values(helpers)
        self._exits: dict[Var, str] = {}
        self._stack: list[str] = []
        self._tasks: dict[Function, None] = {}
        self._label = "%entry"

    def print(self, function: Function) -> list[str]:
        parameters = ""
        for parameter in function.parameters:
            name = self._values.bound[parameter] = self._values.fresh()
            is_alone = isinstance(parameter, Buffer) and parameter.space != SHARED
            parameters += f"{_type_of(parameter)}{' noalias' * is_alone} {name}, "
        self._block(function.body)
        signature = f"{self._symbols[function]}({parameters}ptr noalias %scratch, ptr %workers)"
        lines = [
            f"define internal void {signature} noinline #0 {{\nentry:",
            *self._stack,
            *self._values.lines,
        ]
        return [*lines, "  ret void\n}", *(line for task in self._tasks for line in self._task_range(task))]

    def _task_range(self, task: Function) -> list[str]:
        """What a worker calls: runs the tasks from %begin up to %end, of which there is at least one."""
        loads, arguments = _unpack(task.parameters[1:])
        return [
            f"define internal void {self._symbols[task]}.range(ptr %packed, i64 %begin, i64 %end, ptr %scratch) #0 {{",
            "entry:",
            *loads,
            "  br label %next\nnext:",
            "  %task = phi i64 [%begin, %entry], [%following, %next]",
            f"  call void {self._symbols[task]}(i64 %task, {arguments}ptr %scratch, ptr null)",
            "  %following = add i64 %task, 1",
            "  %more = icmp slt i64 %following, %end",
            "  br i1 %more, label %next, label %done\ndone:",
            "  ret void\n}",
        ]

    def _reserve(self, kind: str) -> str:
        name = self._values.fresh()
        self._stack.append(f"  {name} = alloca {kind}")
        return name

    def _begin(self, label: str) -> None:
        self._values.lines.append(f"{label[1:]}:")
        self._label = label

    def _block(self, block: Block) -> None:
        values = self._values
        for statement in block:
            match statement:
                case Store():
                    values.store(statement)
                case Assign(variable, value):
                    if variable not in values.slots:
                        values.slots[variable] = self._reserve(value_type(variable.dtype, variable.lanes))
                    values.do(f"store {values.typed(value, variable.lanes)}, ptr {values.slots[variable]}")
                    values.forget(variable)
                case For():
                    self._loop(statement)
                case If():
                    self._branch(statement)
                case Repeat():
                    self._repeat(statement)
                case Break(label):
                    values.do(f"br label {self._exits[label]}")
                    self._begin(values.fresh())
                case Prefetch(buffer, (offset,), level):
                    address = values.address(buffer, offset)
                    values.do(f"call void @llvm.prefetch(ptr {address}, i32 0, i32 {4 - level}, i32 1)")
                case Allocate(buffer, offset):
                    values.place(buffer, values.emit(f"getelementptr i8, ptr %scratch, i64 {offset}"))
                case Call(function, buffers, offset):
                    addresses = [values.bound[buffer] for buffer in buffers]
                    if function.foreign is None:
                        addresses += [values.emit(f"getelementptr i8, ptr %scratch, i64 {offset}"), "%workers"]
                    values.do(f"call void {self._symbols[function]}({', '.join(f'ptr {each}' for each in addresses)})")
                    self._forget_changes(statement)
                case Service(name, buffer, given):
                    arguments = "".join(f", {values.typed(value)}" for value in given)
                    values.do(f"call void @tilery_{name}(ptr {values.bound[buffer]}{arguments})")
                    values.forget(buffer)
                case Launch():
                    self._launch(statement)

    def _forget_changes(self, outer: Statement) -> None:
        for statement in visit.statements((outer,)):
            if isinstance(statement, Store | Service):
                self._values.forget(statement.buffer)
            elif isinstance(statement, Call | Launch):
                for argument in statement.arguments:
                    self._values.forget(argument)
            elif (defined := visit.defined_by(statement)) is not None:
                self._values.forget(defined)

    def _loop(self, loop: For) -> None:
        values = self._values
        count, before = values.of(loop.count), self._label
        body, latch, done, counter, following = (values.fresh() for _ in range(5))
        pointers = []
        for stream in streams(loop):
            start = values.address(stream.buffer, stream.offset - loop.counter * stream.step)
            pointers.append((stream, start, values.fresh(), values.fresh()))
        values.do(f"br i1 {values.of(loop.count > 0)}, label {body}, label {done}")
        self._begin(body)
        values.do(f"{counter} = phi i64 [0, {before}], [{following}, {latch}]")
        self._forget_changes(loop)
        values.bound[loop.counter] = counter
        with values.scope():
            for stream, start, current, advanced in pointers:
                values.do(f"{current} = phi ptr [{start}, {before}], [{advanced}, {latch}]")
                values.set_address(stream.buffer, stream.offset, current)
            self._block(loop.body)
        values.do(f"br label {latch}")
        self._begin(latch)
        for stream, _, current, advanced in pointers:
            moved = values.emit(f"getelementptr i8, ptr {current}, i64 {stream.step * stream.buffer.dtype.size}")
            # Empty assembly hides the increment from LLVM, which would turn it back into an index.
            values.do(f'{advanced} = call ptr asm "", "=r,0"(ptr {moved}) nounwind memory(none)')
        values.do(f"{following} = add nuw nsw i64 {counter}, 1")
        values.do(f"br i1 {values.emit(f'icmp ne i64 {following}, {count}')}, label {body}, label {done}")
        self._begin(done)

    def _repeat(self, repeat: Repeat) -> None:
        values = self._values
        body, done = values.fresh(), values.fresh()
        self._exits[repeat.label] = done
        values.do(f"br label {body}")
        self._begin(body)
        self._forget_changes(repeat)
        with values.scope():
            self._block(repeat.body)
        values.do(f"br label {body}")
        self._begin(done)

    def _branch(self, branch: If) -> None:
        values = self._values
        then, otherwise, done = (values.fresh() for _ in range(3))
        values.do(f"br i1 {values.of(branch.condition)}, label {then}, label {otherwise}")
        for label, arm in ((then, branch.then), (otherwise, branch.otherwise)):
            self._begin(label)
            with values.scope():
                self._block(arm)
            values.do(f"br label {done}")
        self._begin(done)

    def _launch(self, launch: Launch) -> None:
        values = self._values
        packed = self._reserve(f"[{len(launch.arguments)} x i64]")
        for slot, argument in enumerate(launch.arguments):
            value = f"ptr {values.bound[argument]}" if isinstance(argument, Buffer) else values.typed(argument)
            values.do(f"store {value}, ptr {values.emit(f'getelementptr i64, ptr {packed}, i64 {slot}')}")
        self._tasks[launch.function] = None
        task, count = self._symbols[launch.function], values.typed(launch.count)
        values.do(f"call void @tilery_parallel(ptr {task}.range, ptr {packed}, {count}, ptr %workers)")
        self._forget_changes(launch)
