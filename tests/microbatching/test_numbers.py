"""Steps in microbatches on eight devices, against their unsplit numbers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generated.microbatches import KINDS, REFUSED, SKIPPED, outcome
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from steps import BATCH, dropout, language_inputs, language_model
from support import MESH, assert_close, assert_layout, export, normal, plan, slow

import tenzr_mlir as tz
from tenzr_mlir.ir.ops import nested_ops
from tenzr_mlir.ir.serialization import read_module, to_portable
from tenzr_mlir.ir.values import shape_of

W, X = normal(6, 6), normal(BATCH, 4, 6)
LABELS = np.random.default_rng(0).integers(0, 6, (BATCH, 4), np.int32)
SPLIT = plan({"{x,labels}": ["data"]}, microbatches={"count": 4, "args": "{x,labels}"})


def checked(program, step, *inputs):
    """Returns the program's results, if they are the step's. LLVM is spared its optimizations."""
    jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
    results = jit(program.to_exported().call, in_shardings=program.in_shardings())(*inputs)
    assert_close(results, jit(step)(*inputs))
    return results


def shapes_in_loop(program):
    """Returns the shapes that the step's own ops make in the loop over microbatches."""
    module = program.to_module()
    (loop,) = (
        op for op in nested_ops(module.operation) if "tenzr.microbatch_count" in op.attributes
    )
    own = (op for op in nested_ops(loop) if "tenzr.microbatch_op" not in op.attributes)
    return {shape_of(result) for op in own for result in op.results}


@pytest.mark.parametrize(("scanned", "remat"), [slow(False, True), (True, False)])
def test_a_language_model(scanned, remat):
    step, inputs = language_model(scanned, remat), language_inputs()
    rules = {"{tokens,labels}": ["data"], "**/up": [None, None, "model"]}
    microbatches = tz.Microbatches(4, "{tokens,labels}")
    source = export(step, *inputs)
    program = tz.shard(source, plan(rules, {"result/2": ["data"]}, microbatches=microbatches))
    results = checked(program, step, *inputs)
    assert_layout(results[2], "data")
    # Not even the random bits exist for the whole batch, and no rows move between devices.
    module = program.to_module()
    every = {shape_of(v) for op in nested_ops(module.operation) for v in op.results}
    assert (12, 16) in every and (96, 16) not in every  # a microbatch of one of two replicas
    along_data = {each.kind for each in tz.explain(program).collectives if "data" in each.axes}
    assert along_data == {"all-reduce"}


def gradient(loss):
    return lambda w, x, labels: (jax.value_and_grad(loss)(w, x, labels), labels)


def masked_mean(w, x, labels):
    return (jnp.tanh(x @ w).sum(-1) * (labels > 0)).sum() / jnp.maximum((labels > 0).sum(), 1)


def rematerialized_head(w, x, labels):
    return jax.checkpoint(masked_mean)(w, jnp.tanh(x @ w), labels)


def chunked_loss(w, x, labels):
    def chunk(sums, inputs):
        mask = inputs[1] > 0
        return (sums[0] + (jnp.tanh(inputs[0] @ w).sum(-1) * mask).sum(), sums[1] + mask.sum()), ()

    (total, count), _ = lax.scan(chunk, (1.0, 1), (x.swapaxes(0, 1), labels.T))
    return total / count


def one_hot_loss(w, x, labels):
    wanted = jax.nn.one_hot(labels, 12)
    return (wanted * jnp.tile(x @ w, 2)).sum() / wanted.sum()


def indexed_loss(w, x, labels):
    logits = jax.nn.log_softmax(x @ w)
    flat = logits.reshape(-1, 6)[jnp.arange(labels.size), labels.ravel()]
    return flat.mean() + logits[:, 0][jnp.arange(BATCH), labels[:, 0]].sum()


def paired_loss(w, x, labels):
    scores = jnp.tanh(jnp.concatenate([x, x * labels[..., None]]) @ w).sum((1, 2))
    return jax.nn.log_sigmoid(scores[:BATCH] - scores[BATCH:]).mean()


def conditional_loss(w, x, labels):
    return lax.cond(w.sum() < 9, lambda: jnp.sin(x @ w).sum(), lambda: w.sum() * labels.sum())


def reparameterized_scan(w, x, labels):
    def layer(x, own):
        return jnp.tanh(x @ (w + own.T @ own / jnp.linalg.norm(own))), jnp.sum(own * own)

    y, penalties = lax.scan(layer, x, jnp.stack([w, -w]))
    return (y.sum(-1) * labels).mean() + penalties.sum()


def convolved(w, x, labels):
    dense = lax.conv(x[:, None], w[:, :4].reshape(6, 1, 2, 2), (1, 1), "SAME")
    depthwise = w[:, :2].reshape(6, 1, 2, 1)
    y = lax.conv_general_dilated(dense, depthwise, (1, 2), "SAME", feature_group_count=6)
    pooled = lax.reduce_window(y, -jnp.inf, lax.max, (1, 1, 2, 1), (1, 1, 2, 1), "VALID")
    return (pooled.sum((1, 2, 3)) * labels[:, 0]).mean()


def clipped_by_example(w, x, labels):
    each = jax.vmap(lambda x, y: jax.grad(convolved)(w, x[None], y[None]))(x, labels)
    return (each / jnp.maximum(jnp.linalg.norm(each, axis=(1, 2), keepdims=True), 1)).sum(0)


def reductions(w, x, labels):
    y = x @ w
    ints, small = labels * 7 - 50, (labels + 200).astype("uint8")
    return (
        *((each.max(0), each.min(0)) for each in (y - 9, y + 9, ints, small)),
        ((y > 0.3).any(0), (y > -0.3).all(0), (1 + y).prod(0), (y + 1j).sum(0)),
        (w.at[labels].add(y), w.at[labels].max(y), y.sum(0, initial=3.0)),
    )


def positions(w, x, labels):
    rows = jnp.arange(BATCH)[:, None] * labels + jnp.arange(labels.size).reshape(labels.shape)
    noise = jax.random.normal(jax.random.key(0, impl="rbg"), x.shape)
    return rows, x @ w * jnp.linspace(0, 1, BATCH)[:, None, None] + noise, x


def composites(w, x, labels):
    y = lax.erf(lax.erf(x @ w))
    square = jnp.einsum("bsd,bse->bde", y, y) + jnp.eye(6)
    return lax.top_k(y, 2), jnp.cumsum(y, 1), jnp.linalg.cholesky(square), jnp.sort(labels)


def under_shard_map(w, x, labels):
    spec = jax.P("data")

    @partial(jax.shard_map, mesh=MESH.to_jax(), in_specs=(jax.P(), spec), out_specs=spec)
    def layer(w, x):
        return dropout(x @ w, jax.random.fold_in(jax.random.key(0), lax.axis_index("data")))

    return (layer(w, x).sum(-1) * labels).mean()


def indexed_by_numpy(w, x, labels):
    return jax.nn.log_softmax(x[:, 0] @ w)[np.arange(BATCH), labels[:, 0]].mean()


def masked_mean_in_a_branch(w, x, labels):
    return lax.cond(w.sum() < 9, masked_mean, one_hot_loss, w, x, labels)


def masked_mean_of_each_chunk(w, x, labels):
    def chunk(total, inputs):
        return total + jax.checkpoint(masked_mean)(w, *inputs), ()

    return lax.scan(chunk, 0.0, (x.swapaxes(0, 1), labels.T))[0]


def counted_under_shard_map(w, x, labels):
    @partial(jax.shard_map, mesh=MESH.to_jax(), in_specs=jax.P("data"), out_specs=jax.P())
    def count(labels):
        return lax.psum((labels > 0).sum(), "data")

    return jnp.tanh(x @ w).sum() / count(labels)


def standardized_inputs(w, x, labels):
    return jnp.tanh((x - x.mean(0)) / x.std(0) @ w).sum()


def mixup(w, x, labels):
    shuffled = x[jax.random.permutation(jax.random.key(0), BATCH)]
    mixed = 0.2 * x + 0.3 * jnp.roll(x, 1, 0) + 0.5 * shuffled
    return (jnp.tanh(mixed @ w).sum(-1) * labels[::-1]).mean()


def neighbouring_pairs(w, x, labels):
    scores = jnp.tanh(x @ w).sum((1, 2)).reshape(-1, 2)
    return jax.nn.log_sigmoid(scores[:, 0] - scores[:, 1]).mean()


def advantages_in_groups(w, x, labels):
    scores = jnp.tanh(x @ w).sum((1, 2)).reshape(-1, 4)
    return jnp.square(scores - scores.mean(1, keepdims=True)).mean()


def called_as_a_unit(w, x, labels):
    @jax.jit
    def layer(w, x):
        return jax.nn.relu(x @ w)

    with set_xla_metadata(inlineable="false"):
        return layer(w, layer(w, x)).sum()


def barriers(w, x, labels):
    gradient = jnp.einsum("bsd,bse->de", x, x @ w)
    gradient, first = lax.optimization_barrier((gradient, w))
    norm, second = lax.optimization_barrier((jnp.linalg.norm(gradient), w))
    return gradient / norm, x @ first, x @ jnp.sin(second), labels


def regrouped(w, x, labels):
    """`x` is flattened, so it has four rows for each row of `labels`."""
    return (x @ w).reshape(BATCH, 4, 6) * labels[..., None]


def weakly_typed(w, x, labels):
    return lax.reduce_sum(jnp.where(x @ w > 0, 1j, 0j), (0,)).astype("complex64"), labels


LOSSES = (
    *(indexed_by_numpy, masked_mean_in_a_branch, masked_mean_of_each_chunk, called_as_a_unit),
    *(counted_under_shard_map, standardized_inputs, mixup, neighbouring_pairs),
    advantages_in_groups,
    *(rematerialized_head, chunked_loss, indexed_loss, paired_loss, conditional_loss),
    *(reparameterized_scan, convolved, under_shard_map),
)
OTHERS = (clipped_by_example, reductions, positions, composites, barriers, weakly_typed)
STEPS = {loss.__name__: gradient(loss) for loss in LOSSES} | {s.__name__: s for s in OTHERS}


@pytest.mark.parametrize("name", STEPS)
def test_a_kind_of_step(name):
    source = export(STEPS[name], W, X, LABELS)
    program = tz.shard(source, SPLIT)
    checked(program, STEPS[name], W, X, LABELS)
    assert not any(
        shape[:1] == (BATCH,) and shape[1:] == (4, 6) for shape in shapes_in_loop(program)
    )
    assert tz.shard(program, SPLIT).to_bytes() == program.to_bytes()


@pytest.mark.parametrize("step", [gradient(chunked_loss), composites])
def test_a_lowered_module_is_split_and_survives_serialization(step):
    """It still has CHLO ops, and serializing merges and moves constants."""
    program = tz.shard(jax.jit(step).lower(W, X, LABELS), SPLIT)
    stored = read_module(to_portable(program.to_module()))
    again = tz.shard(stored, plan(microbatches={"count": 2, "args": "{x,labels}"}))
    assert_close(jax.tree.leaves(again(W, X, LABELS)), jax.tree.leaves(jax.jit(step)(W, X, LABELS)))


def test_a_large_value_behind_a_total_is_not_stored_for_the_whole_batch():
    source = export(gradient(one_hot_loss), W, X, LABELS)
    program = tz.shard(source, SPLIT)
    checked(program, gradient(one_hot_loss), W, X, LABELS)
    assert program.to_text(names=False).count("stablehlo.dynamic_slice") == 2  # of x and labels
    assert tz.shard(program, SPLIT).to_bytes() == program.to_bytes()


def test_a_step_for_several_platforms_is_split_inside_its_wrapper():
    step = gradient(masked_mean)
    program = tz.shard(
        jax.export.export(jax.jit(step), platforms=["cuda", "cpu"])(W, X, LABELS), SPLIT
    )
    checked(program, step, W, X, LABELS)
    assert (2, 4, 6) in shapes_in_loop(program)


@pytest.mark.parametrize("is_exported", [False, True])
def test_the_composites_of_a_gpu_are_resized(is_exported):
    def step(x):
        return jnp.cumsum(x, 1), lax.top_k(x, 2), lax.erf(x)

    def on_gpu(x):
        if is_exported:
            return jax.export.export(jax.jit(step), platforms=["cuda"])(x)
        return jax.jit(step).trace(x).lower(lowering_platforms=("cuda",))

    program = tz.shard(on_gpu(X), plan(microbatches={"count": 4, "args": "x"}))
    assert {shape[0] for shape in shapes_in_loop(program) if shape} == {BATCH // 4}


def test_arguments_may_have_several_rows_for_an_example():
    flat = X.reshape(-1, 6)
    checked(tz.shard(export(regrouped, W, flat, LABELS), SPLIT), regrouped, W, flat, LABELS)


def test_an_all_to_all_that_exchanges_examples_keeps_them_in_their_microbatch():
    @partial(jax.shard_map, mesh=MESH.to_jax(), in_specs=jax.P("data"), out_specs=jax.P("data"))
    def exchange(x):
        return lax.all_to_all(x, "data", 0, 0, tiled=True)

    def step(w, x, labels):
        return exchange(x @ w) * labels[..., None]

    source = export(step, W, X, LABELS)
    checked(tz.shard(source, SPLIT), step, W, X, LABELS)
    with pytest.raises(tz.TenzrError, match="all_to_all .* works across the batch"):
        tz.shard(source, plan(microbatches={"count": 8, "args": "x"}))


@pytest.mark.skipif(not hasattr(jax, "Inline"), reason="This JAX cannot ask XLA to inline.")
def test_a_call_that_xla_inlines_is_inlined():
    def step(w, x, labels):
        noisy = jax.jit(dropout, inline=jax.Inline.XLA_LATE)
        return noisy(x @ w, jax.random.key(0)).sum(0), labels

    checked(tz.shard(export(step, W, X, LABELS), SPLIT), step, W, X, LABELS)


@pytest.mark.parametrize("kind", KINDS)
def test_generated_programs_are_right_or_refused(kind):
    outcomes = [outcome(seed, kind) for seed in range(2)]
    assert all(each in (None, SKIPPED) or each.startswith(REFUSED) for each in outcomes), outcomes
    assert None in outcomes
