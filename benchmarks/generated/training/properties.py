"""What must hold of a rewritten training step. Each property raises a `Finding` where it does not.

A step that was left as it is has the right numbers too. So `remat` and `head` ask XLA whether the
rewrite did what its table says, and only `numbers` compares results.
"""

import warnings
from functools import lru_cache

import tenzr_mlir as tz
from generated.draw import Draw
from generated.training.plans import random_layout, random_save, with_rewrites
from generated.training.work import work_of

FAILURE, SHORT, REFUSED, SKIPPED = "failures", "short", "refused", "skipped"
_SLACK = 1.25  # two forms of one step pack their buffers differently


class Finding(Exception):
    """Its arguments are a verdict and the reason. A rewrite is `SHORT` if it is safe, but weak."""


def numbers(model, seed):
    """Under a random layout and random rewrites, `tz.check` passes."""
    draw, source = Draw(seed), _exported(model)
    layout = random_layout(draw, source)
    plan = with_rewrites(draw, layout, source)
    sharded, _ = _rewrite(model, plan, through_jit=draw.chance(0.2))
    if not (report := tz.check(source, sharded, seed=seed)):
        wrong = next(result for result in report.results if not result.ok)
        reason = f"{wrong.path} is off by {wrong.error:.1e}: {wrong.problems[0]}\n{plan.dumps()}"
        if not tz.check(source, _rewrite(model, layout)[0], seed=seed):
            reason = f"also with no rewrite, {reason}"
        raise Finding(FAILURE, reason)


def remat(model, seed, save=None):
    """With and without checkpoints in its source, a model reaches the step that `save` names."""
    plain = model.under("none")
    checkpointed = model.under("full") if model == plain else model
    save = save or random_save(Draw(seed), _exported(plain))
    first, said = _work_with(plain, remat={"save": save})
    second, also_said = _work_with(checkpointed, remat={"save": save})

    def expect(holds, claim, reference):
        if not holds:
            notes = " ".join(dict.fromkeys(said + also_said))
            raise Finding(SHORT, f"save = {save}: {claim}: {first}, {reference}. {notes}")

    expect(first.flops == second.flops, "the two sources reach other flops", second)
    least, most = sorted((first.temporaries, second.temporaries))
    expect(most <= _SLACK * least, "the two sources reach other temporaries", second)
    if save == "none":
        full = _work(model.under("full"))
        expect(first.temporaries <= _SLACK * full.temporaries, "it saves more than JAX", full)
        expect(first.flops <= full.flops, "it recomputes more than JAX", full)
    elif save in ("matmuls", "all"):
        expect(first.flops <= _work(plain).flops, "it recomputes a matmul", _work(plain))


def head(model, seed):
    """Where the logits are most of the memory, chunks lower it, and add no flops."""
    model = model.resized(vocabulary=1024, batch=32)
    before = _work(model)
    after, said = _work_with(model, head={"chunks": 4})
    if after.flops > before.flops:
        raise Finding(FAILURE, f"it repeats a matmul: {after}, from {before}")
    if after.temporaries > 0.75 * before.temporaries:
        raise Finding(SHORT, f"it saves too little: {after}, from {before}. {' '.join(said)}")


PROPERTIES = {function.__name__: function for function in (numbers, remat, head)}


def outcome(make_model, seed, holds):
    """Returns the verdict and the reason of a `Finding`, or None if the property holds."""
    try:
        return holds(make_model(seed), seed)
    except Finding as finding:
        return finding.args
    except ImportError as error:
        return SKIPPED, str(error)


@lru_cache(maxsize=4)
def _exported(model):
    return model.export()


@lru_cache(maxsize=4)
def _work(model):
    with warnings.catch_warnings(action="ignore", category=tz.TenzrWarning):
        return work_of(tz.shard(_exported(model), tz.Plan({"data": 1})))


def _work_with(model, **tables):
    program, said = _rewrite(model, tz.Plan({"data": 1}, **tables))
    work = work_of(program)
    if work.kernel_calls and work.kernel_calls > _work(model).kernel_calls:
        raise Finding(FAILURE, f"{tables} repeats a kernel: {work}, from {_work(model)}")
    return work, said


def _rewrite(model, plan, through_jit=False):
    """Returns the sharded program, and the warnings about it."""
    with warnings.catch_warnings(record=True, action="always", category=tz.TenzrWarning) as caught:
        try:
            if through_jit:
                step, shapes = model.traceable()
                program = tz.jit(step, plan, donate_argnums=(0, 1)).program(*shapes)
            else:
                program = tz.shard(_exported(model), plan)
        except tz.TenzrError as error:
            raise Finding(REFUSED, " ".join(str(error).split())) from error
    return program, [str(w.message) for w in caught if w.category is tz.TenzrWarning]
