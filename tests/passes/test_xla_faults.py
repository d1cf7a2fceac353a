import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import ROOT, assert_close, assert_layout, export, normal

import tenzr_mlir as tz
from tenzr_mlir.ir.ops import nested_ops
from tenzr_mlir.passes import InjectConstraints
from tenzr_mlir.passes.guards.xla_faults import FAULTS


def pad(x, *config):
    return lax.pad(x, 0.5, [config, *[(0, 0, 0)] * (x.ndim - 1)])


def pool(x, size, stride, padding, dilation=1):
    return lax.reduce_window(x, 0.0, lax.add, [size], [stride], [padding], [dilation])


def convolve(x, size, stride, padding, dilation=1):
    kernel, numbers = normal(size, 1, 1), ("HNC", "HIO", "HNC")
    x = x[:, None, None]
    return lax.conv_general_dilated(x, kernel, [stride], [padding], [dilation], None, numbers)


def spread(x):
    return pad(x, 0, 3, 1)


def split_result(op, devices, *given):
    """A plan that splits the op's first dimension, however it divides."""
    rule = tz.Rule(op=op, spec=["a"], phase="any")
    return tz.Plan({"a": devices}, {"#0": list(given)}, {"**": []}, [rule])


def guards(program):
    module = program.to_module()
    marked = (op for op in nested_ops(module.operation) if "tenzr.guard" in op.attributes)
    return {name for op in marked for name in op.attributes["tenzr.guard"].value.split(",")}


def index_pairs():
    return np.array([[1, 2], [3, 0], [2, 2]], "int32")


ALONG_ROWS = lax.ScatterDimensionNumbers((), (1,), (1,), (0,), (0,))
INTO_A_VECTOR = lax.ScatterDimensionNumbers((), (0,), (0,))
# Without its guard, each fails on some jaxlib: the fault, a function, its inputs, and a plan.
CASES = [
    ("interior_pad", spread, [normal(8, 6)], split_result("pad", 2)),
    ("interior_pad", lambda x: pad(x, -2, 0, 2), [normal(8)], split_result("pad", 2, "a")),
    (
        "fft_layouts",
        lambda x: jnp.fft.irfft(jnp.fft.rfft(x) * 1j),
        [normal(4, 8, 16)],
        tz.Plan({"a": 8}, {"x": [None, "a"]}, {"**": [None, "a"]}),
    ),
    (
        "fft_layouts",
        jnp.fft.fft,
        [normal(4, 2, 8)],
        tz.Plan({"a": 2}, {"#0": ["a"]}, values=[tz.Rule(op="fft", spec=[None, None, "a"])]),
    ),
    (
        "fft_layouts",
        lambda x: jnp.fft.fft(x) * 3,
        [normal(4, 4, 8)],
        tz.Plan({"a": 2}, {"x": []}, {"**": []}, [tz.Rule(op="multiply", spec=[None, "a"])]),
    ),
    (
        "fft_layouts",
        lambda x: jnp.fft.fft(x, axis=0) * 3,
        [normal(6, 7, 2)],
        tz.Plan(
            {"a": 3},
            {"x": ["a"]},
            values=[tz.Rule(op="convert", spec=["a"]), tz.Rule(op="fft", spec=[None, "a"])],
        ),
    ),
    (
        "dilated_pool",
        lambda x: pool(x, 1, 1, (0, 3), dilation=2),
        [normal(8)],
        split_result("reduce_window", 2),
    ),
    (
        "dilated_convolution",
        lambda x: convolve(x, 5, 1, (4, 1), dilation=2),
        [normal(2)],
        split_result("convolution", 2),
    ),
    ("shifted_window", lambda x: pad(x, -1, 0, 0), [normal(4)], split_result("pad", 2)),
    (
        "shifted_window",
        lambda x: pool(x, 2, 2, (1, 0)),
        [normal(8)],
        split_result("reduce_window", 2),
    ),
    (
        "shifted_window",
        lambda x: convolve(x, 3, 3, (1, 0)),
        [normal(3)],
        split_result("convolution", 3),
    ),
    ("cropped_window", lambda x: pad(x, -7, 0, 0), [normal(8)], split_result("pad", 2)),
    (
        "oversized_window",
        lambda x: pool(x, 7, 1, (3, 0)),
        [normal(4)],
        split_result("reduce_window", 2, "a"),
    ),
    (
        "overlapping_scatter",
        jax.grad(lambda x: lax.reduce_window(x, -np.inf, lax.max, [2], [1], "VALID").sum()),
        [np.arange(8, dtype="float32")],
        tz.Plan({"a": 2}, {"#0": ["a"]}, {"**": ["a"]}),
    ),
    (
        "grouped_convolution",
        lambda x, y: lax.conv_general_dilated(x, y, [1], "VALID", batch_group_count=2),
        [normal(4, 5, 6), normal(4, 5, 5)],
        tz.Plan({"a": 4, "b": 2}, {"x": [], "y": ["a"]}, {"**": ["b", "a"]}),
    ),
    (
        "spatial_convolution",
        lambda x, y: lax.conv_general_dilated(x, y, [1], "SAME"),
        [normal(2, 4, 8), normal(4, 4, 3)],
        tz.Plan({"a": 2, "b": 2}, {"x": [None, None, "a"], "y": ["a"]}, {"**": [None, None, "a"]}),
    ),
    (
        "gathered_window",
        lambda x, at: lax.gather(
            x, at, lax.GatherDimensionNumbers((0,), (), (0,)), (6,), mode="clip"
        ),
        [normal(8), np.array([7], "int32")],
        tz.Plan({"a": 3}, {"x": []}, {"**": ["a"]}),
    ),
    (
        "constant_update",
        lambda x: x.at[1:-1].add(x[2:]),
        [normal(32)],
        tz.Plan({"a": 4}, {"x": ["a"]}, {"**": ["a"]}),
    ),
    (
        "single_update",
        lambda x, many, y, one: x.at[many].add(y).at[one].add(3.0),
        [normal(8), np.arange(8, dtype="int32") // 2, normal(8, seed=1), np.int32(2)],
        tz.Plan({"a": 4}, {"{x,many,y}": ["a"]}, {"**": ["a"]}),
    ),
    (
        "slice_out_of_bounds",
        lambda x, at: lax.dynamic_slice(x, [at], [6]),
        [normal(9), np.int32(7)],
        tz.Plan({"a": 3}, {"x": []}, {"**": ["a"]}),
    ),
    (
        "grouped_convolution",
        lambda x, y: lax.conv_general_dilated(
            x, y, [2], "VALID", None, None, ("CNH", "IOH", "NHC"), 2
        ),
        [normal(2, 16, 12), normal(1, 4, 2)],
        tz.Plan({"a": 2}, {"x": [], "y": [None, "a"]}, {"**": [None, None, "a"]}),
    ),
    (
        "batch_groups",
        lambda x, y: lax.conv_general_dilated(x, y, [1], "VALID", batch_group_count=2),
        [normal(2, 8, 12), normal(2, 8, 4)],
        tz.Plan({"a": 2, "b": 4}, {"*": [None, "b"]}, {"**": []}),
    ),
    (
        "strided_slice",
        lambda x: lax.slice(x, [3], [4], [4]),
        [normal(4)],
        split_result("slice", 4, "a"),
    ),
    (
        "trimmed_end",
        lambda x: (x[:-1], jnp.sort(x)),
        [normal(8)],
        tz.Plan({"a": 2}, {"x": ["a"]}, {"**": []}),
    ),
    (
        "unusual_reducer",
        lambda x: lax.reduce_xor(x, (0,)),
        [np.arange(3, 11, dtype="int32")],
        tz.Plan({"a": 2}, {"x": ["a"]}),
    ),
    (
        "unusual_reducer",
        lambda x: lax.reduce(x, 0.0, lambda a, b: jnp.maximum(abs(a), abs(b)), (0,)),
        [normal(8, 2)],
        tz.Plan({"a": 2}, {"x": ["a"]}),
    ),
    (
        "repeated_init",
        lambda x: lax.reduce(x, 5.0, lambda a, b: a + b, (0,)),
        [normal(8, 2)],
        tz.Plan({"a": 2}, {"x": ["a"]}),
    ),
    (
        "repeated_init",
        lambda x, start: lax.reduce(x, start, lambda a, b: a + b, (0,)),
        [normal(8, 2), np.float32(5)],
        tz.Plan({"a": 2}, {"x": ["a"]}),
    ),
    (
        "repeated_init",
        lambda x: lax.scan(
            lambda start, row: (lax.reduce(row, start, lambda a, b: a * b, (0,)), None), 2.0, x
        )[0],
        [normal(2, 4) + 1],
        tz.Plan({"a": 2}, {"x": [None, "a"]}),
    ),
    (
        "repeated_init",
        lambda x: lax.reduce((x, x), (0.0, 5.0), lambda a, b: (a[0] + b[0], a[1] + b[1]), (0,)),
        [normal(8, 2)],
        tz.Plan({"a": 2}, {"x": ["a"]}),
    ),
    (
        "repeated_init",
        lambda x: lax.reduce(x, np.complex64(5j), lambda a, b: a + b, (0,)),
        [normal(8, 2) * 1j],
        tz.Plan({"a": 2}, {"x": ["a"]}),
    ),
    (
        "repeated_init",
        lambda x, start: lax.reduce_window(x, start, lambda a, b: a + b, [3], [1], "SAME"),
        [normal(8), np.float32(5)],
        tz.Plan({"a": 2}, {"x": ["a"]}, {"**": ["a"]}),
    ),
    (
        "dropped_init",
        lambda x, start: lax.reduce(x, start, lambda a, b: lax.max(a, b), (0,)),
        [normal(2, 3), np.float32(5)],
        tz.Plan({"a": 2}, {"x": ["a"]}),
    ),
    (
        "lost_nan",
        lambda x: jnp.isnan(x.max(0)),
        [np.array([[1, np.nan, 3], [np.nan, 2, 4]], "float32")],
        tz.Plan({"a": 2}, {"x": ["a"]}),
    ),
    (
        "long_iota",
        lambda x: x * lax.iota("float32", 2**32)[:: 2**29],
        [np.full(8, 2**-29, "float32")],
        split_result("iota", 4, "a"),
    ),
    (
        "index_type",
        lambda x, at, y: lax.scatter_add(x, at, y[1:], INTO_A_VECTOR),
        [normal(4), np.array([[1], [3], [2**32 - 1]], "uint32"), normal(4, seed=1)],
        tz.Plan({"a": 2}, {"y": ["a"]}, values=[tz.Rule(op="scatter", operand=1, spec=["a"])]),
    ),
    (
        "index_type",
        lambda x, at: lax.gather(x, at, lax.GatherDimensionNumbers((), (0,), (0,)), (1,)),
        [normal(8), np.array([[1], [6]], "uint16")],
        tz.Plan({"a": 2}, {"x": ["a"], "at": []}),
    ),
    (
        "index_type",
        jax.grad(lambda x: (lax.sort_key_val(x[:, :3], x[:, 1:])[1] * jnp.arange(3)).sum()),
        [normal(2, 4)],
        tz.Plan({"a": 2}, {"#0": [None, "a"]}),
    ),
    (
        "update_out_of_bounds",
        lambda x, row, at: lax.dynamic_update_slice(x, row, (at, 0)),
        [normal(8, 4), normal(1, 4), np.int32(8)],
        tz.Plan({"a": 2}, {"x": ["a"]}, {"**": ["a"]}),
    ),
    (
        "update_out_of_bounds",
        lambda x, rows: lax.dynamic_update_slice(x, rows, (8, 0)),
        [normal(8, 4), normal(4, 4)],
        tz.Plan({"a": 2}, {"x": ["a"]}, {"**": ["a"]}),
    ),
    (
        "index_vector",
        lambda x, at: lax.gather(x, at, lax.GatherDimensionNumbers((), (0, 1), (0, 1)), (1, 1)),
        [normal(4, 4), index_pairs()],
        tz.Plan({"a": 2, "b": 2}, {"x": ["b"], "at": [None, "a"]}),
    ),
    (
        "index_vector",
        lambda x, at, y: lax.scatter_add(x, at, y, lax.ScatterDimensionNumbers((), (0, 1), (0, 1))),
        [normal(4, 4), index_pairs(), normal(3)],
        tz.Plan({"a": 2, "b": 2}, {"x": ["b"], "at": [None, "a"]}, {"**": ["b"]}),
    ),
    (
        "batched_scatter",
        lambda x, at, y: jnp.cos(lax.scatter_add(jnp.sin(x), at, y, ALONG_ROWS)),
        [normal(4, 8), np.arange(24, dtype="int32").reshape(4, 6, 1) % 8, normal(4, 6)],
        tz.Plan({"a": 2, "b": 2}, {"at": ["a", "b"], "y": ["a", "b"]}, {"**": [("a", "b")]}),
    ),
    (
        "padded_index",
        lambda x, at, y: lax.scatter_add(jnp.sin(x), at, y, INTO_A_VECTOR, mode="clip")[None],
        [normal(4), np.arange(42, dtype="int32").reshape(7, 6, 1) % 4, normal(7, 6)],
        tz.Plan(
            {"a": 2, "b": 2},
            {"at": [None, "b"], "y": [None, "b"]},
            {"**": [None, "a"]},
            [tz.Rule(op="clamp", spec=[None, "b", "a"]), tz.Rule(op="scatter", spec=[None])],
        ),
    ),
]
each_case = pytest.mark.parametrize(
    ("fault", "function", "inputs", "plan"), CASES, ids=[case[0] for case in CASES]
)
X = normal(8, 6)
ROWS = tz.Plan({"a": 2}, {"#0": []}, {"**": ["a"]})


@each_case
def test_a_guard_gives_the_unsharded_numbers(fault, function, inputs, plan):
    exported = export(function, *inputs)
    sharded = tz.shard(exported, plan)
    (entry,) = (each for each in FAULTS if each.name == fault)
    assert (fault in guards(sharded)) == entry.applies_to(plan.mesh)
    assert_close(sharded(*inputs), exported.call(*inputs))


@each_case
def test_guards_leave_no_trace_in_plans_or_names(fault, function, inputs, plan):
    exported = export(function, *inputs)
    sharded = tz.shard(exported, plan)
    assert tz.shard(sharded, plan).to_bytes() == sharded.to_bytes()
    assert tz.extract_plan(sharded).values == plan.values
    assert sharded.values == tz.load(exported).values
    assert not guards(tz.shard(sharded, tz.Plan({"a": 1}, existing="replace")))


def test_every_fault_has_a_case_and_a_row_in_the_manual():
    assert {fault.name for fault in FAULTS} == {case[0] for case in CASES}
    rows = (ROOT / "docs" / "limits.md").read_text().splitlines()
    for fault in FAULTS:
        (row,) = (each for each in rows if each.startswith(f"| `{fault.name}`"))
        assert row.endswith(f"| {fault.symptom} | {', '.join(fault.seen_on)} |")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.jit(spread)(x) * jax.jit(spread)(x + 1),
        lambda x: lax.scan(lambda y, _: (y + spread(x), None), jnp.zeros((18, 6)), length=2)[0],
        lambda x: lax.cond(x[0, 0] < 9, spread, lambda x: pad(x, 5, 5, 0), x),
        lambda x: jax.vjp(lambda y: y[::2], jnp.ones((16, 6)))[1](x)[0],
    ],
    ids=["call", "loop", "branch", "gradient"],
)
def test_guards_hold_inside_a_program(function):
    exported = export(function, X)
    plan = split_result("pad", 2)
    sharded = tz.shard(exported, plan)
    assert guards(sharded) == {"interior_pad"}
    assert_close(sharded(X), exported.call(X))
    assert tz.shard(sharded, plan).to_bytes() == sharded.to_bytes()


def test_an_op_that_reads_a_guarded_op_gets_its_own_guard():
    x = normal(8, 6)
    twice = export(lambda x: spread(spread(x)), x)
    sharded = tz.shard(twice, tz.Plan({"a": 2}, values=[tz.Rule(op="pad", spec=["a"])]))
    assert sharded.to_text().count("tenzr.guard") == 4
    assert_close(sharded(x), spread(spread(x)))


def test_a_rule_applies_after_the_guard_and_other_dimensions_stay_split():
    exported = export(spread, X)
    plan = tz.Plan(
        {"a": 2, "b": 2}, {"x": [None, "b"]}, values=[tz.Rule(op="pad", spec=["a", "b"])]
    )
    sharded = tz.shard(exported, plan)
    assert_close(sharded(X), exported.call(X))
    assert_layout(sharded(X), "a", "b", mesh=plan.mesh)
    assert not tz.explain(sharded, compiled=True).collectives


def test_a_constraint_that_is_injected_later_stays_outside_the_guard():
    module = tz.shard(export(spread, X), ROWS).to_module()
    InjectConstraints(op="pad", spec=["a"]).run(module)
    assert_close(jax.tree.leaves(tz.load(module)(X)), [spread(X)])


def test_the_planner_keeps_to_a_guard():
    inputs = X, normal(18, 6, 3)
    exported = export(lambda x, w: spread(x)[..., None] * w, *inputs)
    plan = tz.autoshard(exported, {"a": 2, "b": 2}, hardware=tz.Hardware(1e8, 1e9))
    assert_close(tz.shard(exported, plan)(*inputs), exported.call(*inputs))


def test_the_vjp_is_guarded():
    y = normal(18, 6)
    exported = export(lambda y: lax.slice(y, (0, 0), (15, 6), (2, 1)), y)
    sharded = tz.shard(exported, tz.Plan({"a": 2}, {"y": ["a"]}, {"**": []}))
    assert not guards(sharded)
    vjp = tz.load(sharded.to_exported().vjp())
    assert guards(vjp) == {"interior_pad"}
    assert_close(vjp(y, X), exported.vjp().call(y, X))


@pytest.mark.parametrize("shape", ["b + 5, 6", "8, b"])
@pytest.mark.parametrize(
    "function",
    [
        spread,
        lambda x: pad(x, 0, x.shape[0] - 5, 1),
        lambda x: lax.reduce_window(
            x, 0.0, lax.add, (1, 1), (1, 1), ((0, x.shape[0] - 5), (0, 0)), (2, 1)
        ),
        lambda x: lax.dynamic_update_slice(x, x[:1] + 1, (jnp.sum(x < 9), 0)),
        lambda x: lax.dynamic_slice(x, (jnp.sum(x < 9), 0), (4, 1)),
        lambda x: jnp.fft.fft(x[..., None] * jnp.arange(4)) * 3,
        lambda x: lax.reduce(x[..., None] * jnp.arange(4), x.sum(), lambda a, b: a + b, (2,)),
    ],
    ids=["pad", "dynamic_pad", "dynamic_pool", "update", "slice", "fft", "init"],
)
def test_guards_hold_with_symbolic_shapes(function, shape):
    exported = export(function, jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), X.dtype))
    sharded = tz.shard(exported, ROWS)
    assert guards(sharded)
    assert_close(sharded(X), exported.call(X))
    assert tz.shard(sharded, ROWS).to_bytes() == sharded.to_bytes()


def test_guards_follow_the_mesh():
    """The window is faulty only where 6 rounds up to 8, as it does for 4 shards but not for 3."""
    x = normal(8)
    exported = export(lambda x: pad(x, -2, 0, 0), x)
    on_three = tz.shard(exported, split_result("pad", 3))
    assert not guards(on_three)
    rules = [tz.Rule(op="pad", spec=["b"])]
    plan = tz.Plan({"b": 4}, {"x": []}, {"**": []}, rules, existing="replace")
    on_four = tz.shard(on_three, plan)
    assert guards(on_four) == {"shifted_window"}
    for each in (on_three, on_four):
        assert_close(each(x), exported.call(x))


@pytest.mark.parametrize(("manual", "wanted"), [("ab", set()), ("b", {"interior_pad"})])
def test_a_shard_map_is_guarded_only_if_it_leaves_an_axis_free(manual, wanted):
    mesh = tz.Mesh([2, 2], ["a", "b"])
    columns = jax.P(None, "b")
    mapped = jax.shard_map(
        jax.jit(spread),
        mesh=mesh.to_jax(),
        in_specs=columns,
        out_specs=columns,
        axis_names=set(manual),
    )
    sharded = tz.shard(export(mapped, X), tz.Plan(mesh, {"#0": [None, "b"]}, {"**": ["a", "b"]}))
    assert guards(sharded) == wanted
    assert_close(sharded(X), spread(X))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lax.scan(lambda y, row: (y + row, y), x[0], x),
        lambda x: lax.scan(lambda y, row: (y + row, y), x[0], x, reverse=True),
        lambda x: lax.while_loop(
            lambda state: state[0] < 4,
            lambda state: (
                state[0] + 1,
                lax.dynamic_update_slice(state[1], x[:2], (2 * state[0], 0)),
            ),
            (0, x),
        ),
        lambda x: (x[1:], x[-1], x[::2], pad(x, 1, 1, 0), jnp.cumsum(x, 0), x[jnp.arange(3)]),
        lambda x: x.at[jnp.arange(3)].add(x[:3]),
        lambda x: (
            x.astype("int32").max(0),
            abs(x).astype("uint32").min(0),
            (x > 0).all(0),
            lax.cummax(x),
            pool(x[:, 0], 3, 1, (1, 1)),
        ),
        lambda x: jax.grad(lambda y: (convolve(y, 3, 2, (0, 1)) ** 2).sum())(x.ravel()),
        lambda x: (x.sum(0), x.prod(0), x.argmax(0), (x > 0).any(0), (x * 1j).sum(0)),
    ],
    ids=[
        "scan",
        "reverse_scan",
        "blocks",
        "slices",
        "scatter",
        "extremes",
        "strided_convolution",
        "reductions",
    ],
)
def test_ordinary_ops_get_no_guard(function):
    exported = export(function, X)
    sharded = tz.shard(exported, tz.Plan({"a": 4}, {"#0": ["a"]}))
    assert not guards(sharded)
    assert_close(sharded(X), exported.call(X))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, at, y: lax.scatter(jnp.sin(x), at, y, ALONG_ROWS),
        lambda x, at, y: x + lax.scatter_add(jnp.zeros_like(x), at, y, ALONG_ROWS),
    ],
    ids=["write", "gradient"],
)
def test_a_batched_scatter_with_nothing_to_lose_gets_no_guard(function):
    inputs = normal(4, 8), np.arange(24, dtype="int32").reshape(4, 6, 1) % 8, normal(4, 6)
    plan = tz.Plan({"a": 2, "b": 2}, {"{at,y}": ["a", "b"]}, {"**": [("a", "b")]})
    sharded = tz.shard(export(function, *inputs), plan)
    assert not guards(sharded)
    assert_close(sharded(*inputs), function(*inputs))


def test_a_long_sum_counts_its_initial_value_once_and_gathers_nothing():
    x, start = normal(8, 512), np.float32(5)
    exported = export(lambda x, start: lax.reduce(x, start, lambda a, b: a + b, (1,)), x, start)
    sharded = tz.shard(exported, tz.Plan({"a": 2, "b": 2}, {"x": ["a", "b"]}))
    assert_close(sharded(x, start), x.sum(1) + start)
    assert [collective.kind for collective in tz.explain(sharded).collectives] == ["all-reduce"]


def test_a_loop_that_runs_past_the_end_is_clamped():
    def fill(x):
        return lax.fori_loop(0, 9, lambda i, y: lax.dynamic_update_slice(y, x[:1] + i, (i, 0)), x)

    sharded = tz.shard(export(fill, X), tz.Plan({"a": 2}, {"x": ["a"]}, {"**": ["a"]}))
    assert guards(sharded) == {"update_out_of_bounds"}
    assert_close(sharded(X), fill(X))
