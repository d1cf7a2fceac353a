"""Generated steps in pipelines, over stages, interleaving, counts and the other kinds of axis."""

import math
import warnings
from dataclasses import replace

import jax

import tenzr_mlir as tz
from generated.draw import Draw
from generated.training import counted
from generated.training.model import random_model
from generated.training.plans import random_save
from generated.training.properties import FAILURE, REFUSED, Finding

DEVICES = 8
LAYOUTS = {
    "stages alone": ({}, (), {}),
    "data": ({"data": 2}, (), {}),
    "FSDP": ({"data": 2}, "data", {}),
    "tensor": ({"model": 2}, "model", {"features": "model"}),
    "sequence": ({"data": 2, "model": 2}, "data", {"features": "model", "sequence": "model"}),
    "context": ({"data": 2, "context": 2}, "context", {"sequence": "context"}),
}
"""Each one's other axes, the axis that splits its weights, and what it adds to `[activations]`."""


def staged_model(seed):
    """Returns a `random_model` that can run in stages, in many counts."""
    draw, model = Draw(seed), random_model(seed)

    def scanned(stack):
        is_nested = "_of_" in stack.form and stack.form != "pair_of_scans"
        blocks = [block for block in stack.blocks if block not in ("iterated", "effect")]
        return replace(
            stack,
            form="scan_of_pairs" if is_nested else "scanned",
            layers=draw.choice((8, 10, 12) if is_nested or stack.unroll > 1 else range(4, 11)),
            blocks=tuple(blocks) or ("mlp",),
            reverse=False,
            unroll=1 if is_nested else stack.unroll,
            weights="own" if stack.weights == "shared" else stack.weights,
        )

    return replace(model, stacks=tuple(map(scanned, model.stacks)), accumulations=1, batch=48)


def staged_plan(draw, model, source, is_training):
    mesh, weight_axis, activations = LAYOUTS[draw.choice(tuple(LAYOUTS))]
    stages = draw.choice([n for n in (2, 2, 3, 4, 4) if n * math.prod(mesh.values()) <= DEVICES])
    axes = [*mesh.items()]
    axes.insert(draw.choice((0, 0, len(axes))), ("stage", stages))
    iterations = min(s.layers // (2 if s.form != "scanned" else s.unroll) for s in model.stacks)
    weights = {"largest": weight_axis} if weight_axis else {"spec": []}
    args = {"tokens": ["data"], "labels": ["data"]} if "data" in mesh else {}
    if all(stack.layers % stages == 0 for stack in model.stacks) and draw.chance(0.7):
        args["params/stacks/**"] = ["stage", weight_axis or None] if draw.chance(0.5) else ["stage"]
    args |= {"params/**": weights | {"optional": True}, "state/**": weights | {"optional": True}}
    tables = {}
    if activations or (mesh and draw.chance(0.5)):
        of_batch = {"batch": "data"} if "data" in mesh else {}
        tables["activations"] = {
            **activations,
            **of_batch,
            "batch_args": "tokens",
            "optional": True,
        }
    if is_training and draw.chance(0.5):
        tables["remat"] = {"save": random_save(draw, source)}
    if draw.chance(0.3):
        tables["head"] = {"chunks": 2}
    declared = {"target": counted.TARGET, "dims": "b s d -> b s d", "split": ["b", "s"]}
    return tz.Plan(
        dict(axes),
        args,
        kernels=[declared | {"optional": True}],
        indivisible="replicate",
        microbatches={"count": draw.choice((2, 3, 4, 6, 8, 12)), "args": "{tokens,labels}"},
        pipeline={"axis": "stage", "interleave": draw.randint(1, max(iterations // stages, 1))},
        **tables,
    )


def stages(model, seed):
    """In a random pipeline, `tz.check` passes. One step in five only evaluates the loss."""
    draw = Draw(seed)
    is_training = draw.chance(0.8)
    source = model.export() if is_training else _evaluation(model)
    plan = staged_plan(draw, model, source, is_training)
    try:
        with warnings.catch_warnings(action="ignore", category=tz.TenzrWarning):
            program = tz.shard(source, plan)
    except tz.TenzrError as error:
        raise Finding(REFUSED, " ".join(str(error).split())) from error
    if not (report := tz.check(source, program, seed=seed)):
        wrong = next(result for result in report.results if not result.ok)
        reason = f"{wrong.path} is off by {wrong.error:.1e}: {wrong.problems[0]}\n{plan.dumps()}"
        raise Finding(FAILURE, reason)


def _evaluation(model):
    def evaluate(params, tokens, labels, seed):
        return model.loss(params, tokens, labels, jax.random.key(seed, impl=model.generator))

    _, (params, _, *batch) = model.traceable()
    return tz.export(evaluate, params, *batch, kernels=[counted.TARGET])
