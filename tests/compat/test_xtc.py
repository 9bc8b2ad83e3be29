"""Programs with XTC's own import paths and keywords."""

import itertools
import math
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from helpers.harness import assert_matches, backend_class, check_module, integers, matmul_backend, python

import tilery
from tilery.codegen.registry import CPU_BACKENDS

A, B = integers((12, 6)), integers((6, 32))


def xtc(path):
    tilery.compat.install("xtc")
    return import_module(f"xtc.{path}")


def product(a=A, b=B):
    op = xtc("graphs.xtc.op")
    x, y = op.tensor(a.shape, "float32", name="A"), op.tensor(b.shape, "float32", name="B")
    with op.graph(name="product") as builder:
        op.matmul(x, y, "C")
    return builder.graph


def test_a_program_prints_what_it_does_under_xtc():
    printed = python("""
        import tilery; tilery.compat.install("xtc")
        import xtc.graphs.xtc.op as O, xtc.graphs.xtc.ty as T
        from xtc.utils.numpy import np_init

        image, weights = O.tensor(), O.tensor()
        with O.graph(name="whole") as whole:
            with O.graph(name="first"):
                padded = O.pad2d(image, padding=(1,))
            with O.graph(name="second") as second:
                O.relu(O.conv2d(padded, weights, stride=2, name="conv"), threshold=0.5)
            O.outputs(padded)
        print(second.graph)
        types = [T.TensorType((1, 1, 1, 1), "float32"), T.TensorType((3, 3, 1, 2), "float32")]
        print(whole.graph.forward_types(inputs_types=types))
        print(whole.graph)
        print(whole.graph.forward(inputs=[T.Tensor(np_init(t.constant_shape, t.constant_dtype)) for t in types]))
    """)
    assert printed.splitlines() == [
        *["graph:", "  name: second", "  inputs:", "  - %1", "  - %2", "  outputs:", "  - %4", "  nodes:"],
        "  - %3: conv2d(%2, %1, stride=(2, 2)) {name = 'conv'}",
        "  - %4: relu(%3, threshold=0.5)",
        "",
        "[1x3x3x1xfloat32, 1x1x1x2xfloat32]",
        *["graph:", "  name: whole", "  inputs:", "  - %0 : 1x1x1x1xfloat32", "  - %1 : 3x3x1x2xfloat32"],
        *["  outputs:", "  - %2 : 1x3x3x1xfloat32", "  - %4 : 1x1x1x2xfloat32", "  nodes:"],
        "  - %2: pad2d(%0, padding={-3: (1, 1), -2: (1, 1)}, constant_value=0) : "
        "[1x1x1x1xfloat32] -> [1x3x3x1xfloat32]",
        "  - %3: conv2d(%2, %1, stride=(2, 2)) {name = 'conv'} : "
        "[1x3x3x1xfloat32, 3x3x1x2xfloat32] -> [1x1x1x2xfloat32]",
        "  - %4: relu(%3, threshold=0.5) : [1x1x1x2xfloat32] -> [1x1x1x2xfloat32]",
        "",
        "[Tensor(type=1x3x3x1xfloat32, data=0 0 0 0...0 0 0 0), Tensor(type=1x1x1x2xfloat32, data=9 1)]",
    ]


def test_the_keywords_of_xtc_and_the_released_ones_mean_the_same():
    backend = matmul_backend(12, 32, 6)
    new, old = backend.get_scheduler(), backend.get_scheduler()
    new.set_dims(dims=["x", "y", "z"])
    new.interchange(permutation=["z", "x", "y"])
    old.set_dims(names=["x", "y", "z"])
    old.interchange(order=["z", "x", "y"])
    text = new.schedule().to_json()
    assert tilery.Schedule.from_json(text, backend) == old.schedule() and '"order"' in text and '"names"' in text
    node, tensors = backend.graph.outputs_nodes[0], [tilery.Tensor(A), tilery.Tensor(B)]
    for owner in (backend.graph, node, node.operator):
        for name in ("inputs", "tensors"):
            assert_matches(owner.forward(**{name: tensors})[0].numpy(), A @ B)
        for name in ("inputs_types", "types"):
            assert owner.forward_types(**{name: [each.type for each in tensors]})[0].nbytes == (A @ B).nbytes


@pytest.mark.parametrize(("width", "lanes"), [(1, 1), (3, 4), (64, 32)])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.sweep] * (name != "llvm")) for name in CPU_BACKENDS]
)
def test_a_vector_has_the_width_that_is_asked_for(name, width, lanes):
    backend = backend_class(name)(matmul_backend(12, 45, 6).graph)
    s, b = backend.get_scheduler(), integers((6, 45))
    s.tile("j", {"j1": 27})
    s.tile("i", {"i1": 2})
    s.interchange(["i", "j", "k", "i1", "j1"])
    s.vectorize({"i1": None, "j1": width})
    schedule = tilery.Schedule.from_json(s.schedule().to_json(), backend)
    assert f"vectorised, {lanes} lanes" in str(schedule) if lanes > 1 else "vectorised" not in str(schedule)
    check_module(backend.get_compiler().compile(schedule), [A, b], A @ b)


def test_a_graph_is_loaded_into_an_open_one(tmp_path):
    op, graph = xtc("graphs.xtc.op"), product(a := A.reshape(12, 2, 3), b := B.reshape(3, 2, 32))
    graph.dump(file_name=tmp_path / "new" / "graph.yaml")
    for load, source in [
        ("from_dict", graph.to_dict()),
        ("loads", graph.dumps()),
        ("load", tmp_path / "new/graph.yaml"),
    ]:
        with op.graph() as builder:
            getattr(builder, load)(source)
        assert builder.graph.to_dict() == graph.to_dict()
    assert builder.graph.ops_count() == 12 * 32 * 6
    check_module(tilery.compile(builder.graph), [a, b], A @ B)


def test_a_short_list_of_paddings_is_for_the_last_axes():
    op, x = xtc("graphs.xtc.op"), integers((2, 3, 4))
    with op.graph() as builder:
        op.reshape(op.unpad(op.pad(op.tensor(x.shape, "float32"), padding=[(1, 2), 3]), padding=[1]))
    expected = np.pad(x, [(0, 0), (1, 2), (2, 2)]).ravel()
    assert_matches(builder.graph.forward([x])[0].numpy(), expected)


def test_the_loop_nest_prints_with_its_segments():
    s = xtc("backends.mlir").Backend(product()).get_scheduler()
    s.split("i", {"low": 0, "high": 8})
    s.interchange(["k", "low", "high"])
    s.pack_at("k", 1, pad=True)
    s.tile("j", {"j1": 16}, root="./low")
    s.interchange(["i", "j", "j1"], root="./low")
    s.unroll({"i": 2}, root="./low")
    s.vectorize(["j1"], root="./low")
    assert s.get_loop_nest().root_node.pretty_print().splitlines() == [
        "loop k  // pack(1, pad)",
        *["  split(i, 0, 8)", "    loop i  // unroll(2)", "      loop j", "        tile(j, 16)  // vectorized"],
        *["          ...", "  split(i, 8, ...)", "    loop i", "      loop j", "        ..."],
    ]


def test_the_loop_nest_shows_a_tile_that_is_split():
    s = xtc("backends.tvm").Backend(product()).get_scheduler()
    spec = "{j: , k: , i: , i#6: , 'i[:4]': {i#2: unroll}, 'i[4:]': {i: }}"
    xtc("schedules.descript").descript_scheduler(s, "C", ["i", "j", "k"], spec)
    assert [line.strip() for line in s.get_loop_nest().root_node.pretty_print().splitlines()[2:]] == [
        *["loop i", "tile(i, 6)", "split(i, 0, 4)", "loop i", "tile(i, 2)  // unroll(2)", "..."],
        *["split(i, 4, ...)", "loop i", "..."],
    ]


@pytest.mark.filterwarnings("ignore:.*is compiled by llvm")
def test_an_evaluator_takes_the_arrays_and_the_reference_of_xtc():
    NDArray, backend = xtc("runtimes.types.ndarray").NDArray, xtc("backends.mlir").Backend(product(), no_alias=True)
    schedule = backend.get_scheduler().schedule()
    module, result = backend.get_compiler().compile(schedule), NDArray(np.zeros((12, 32), "float32"))
    options = {"validate": True, "parameters": ([NDArray(A), B], [result]), "init_zero": True}
    right = module.get_evaluator(number=0, min_repeat_ms=0, reference_impl=np.matmul, **options)
    assert right.evaluate()[1:] == (0, "") and result.data % 64 == 0
    assert_matches(result.numpy(), A @ B)
    wrong = {"reference_impl": lambda a, b, c: np.matmul(a, b + 1, c), "min_repeat_ms": 0}
    assert "differs from reference_impl" in backend.evaluate(schedule, evaluate_args=wrong)
    assert backend.evaluate(schedule, evaluate_args={"min_repeat_ms": 0}) > 0
    assert "def main" in backend.get_compiler().get_source_ir(schedule)


@pytest.mark.sweep
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["mlir", "tvm"])
def test_a_back_end_uses_the_compiler_that_it_is_named_for_and_can_emit_c(name, tmp_path):
    own, backend = backend_class(name), xtc(f"backends.{name}").Backend(graph := product())
    assert backend.get_compiler().compile().assembly() == own(graph).get_compiler().compile().assembly()
    module = backend.get_compiler(emit_c=True, dump_file=tmp_path / "product").compile()
    assert module.file_type == "csrc" and "void product(" in Path(module.file_name).read_text()
    assert module.get_executor(validate=True).execute() == 0


@pytest.mark.sweep
def test_the_peak_is_a_rate():
    assert 0 < xtc("runtimes.host").HostRuntime.get().evaluate_flops("float32") < math.inf


def test_a_tiling_strategy_lists_the_factors_that_its_limits_allow():
    strategy = xtc("search.strategies").Strategy_PRP(product(), vec_size=8, max_unroll=4)
    expected = [
        [rows, columns]
        for rows, columns in itertools.product([1, 2, 3, 4, 6, 12], [1, 2, 4, 8, 16, 32])
        if rows * math.ceil(columns / 8) <= 4
    ]
    assert list(strategy.exhaustive()) == expected and strategy.stats == {"filtered": len(expected), "all": 36}
    assert sorted(strategy.sample(100)) == expected
    assert [strategy.default_schedule(level) for level in (0, 2, 3)] == [[1, 1], [2, 8], [4, 8]]


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    "name",
    [
        *("tile_oo", "tile_prp", "tile_p1", "tile4dv", "tile_goto", "tile_goto_r"),
        *(f"tile{levels}d{limits}" for levels in (7, 8, 9) for limits in ("", "v", "vr")),
    ],
)
def test_the_samples_of_each_strategy_are_right_schedules(name):
    op = xtc("graphs.xtc.op")
    with op.graph() as builder:
        op.matmul(op.relu(op.tensor(A.shape, "float32")), op.tensor(B.shape, "float32"))
    backend = tilery.Backend(builder.graph)
    strategy = xtc("search.strategies").Strategies.create(name, builder.graph, threads=2, max_unroll=16)
    for sample in (strategy.default_schedule(3), *strategy.sample(2)):
        strategy.generate(s := backend.get_scheduler(), sample)
        check_module(backend.get_compiler().compile(s.schedule()), [A, B], np.maximum(A, 0) @ B)
