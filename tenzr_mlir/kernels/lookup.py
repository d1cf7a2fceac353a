"""Finding out what is known of a custom call."""

from tenzr_mlir.factors.sharding_rule import (
    RULE_ATTRIBUTE,
    factors_in,
    rule_from_attribute,
    rule_to_attribute,
)
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.ops import attribute, nested_ops
from tenzr_mlir.kernels import cudnn, linear_algebra, pallas, scaled_matmul
from tenzr_mlir.kernels.attributes import suspects
from tenzr_mlir.kernels.declaration import declaration_of
from tenzr_mlir.kernels.kernel import Handling, Kernel, rule_of
from tenzr_mlir.kernels.targets import is_ffi, is_kernel, is_linear_algebra, target_of
from tenzr_mlir.model.collectives import RAGGED_ALL_TO_ALL

KNOWN_TARGETS = (*cudnn.TARGETS, *pallas.TARGETS, scaled_matmul.TARGET, RAGGED_ALL_TO_ALL)
"""JAX's own custom calls that are known here, and that `jax.export` refuses unless it is told."""
TO_BE_SPLIT = "tenzr.to_be_split"
"""On a call in a scratch copy: treat it as `shard` will split it, and not as XLA would run it."""


def kernel_of(op: ir.Operation) -> Kernel | None:
    """Returns None for an op that is no kernel."""
    if op.name in linear_algebra.OPS:
        return linear_algebra.describe(op)
    if not is_kernel(op):
        return None
    known = _undeclared(op)
    if (declaration := declaration_of(op)) is None:
        return known
    declared = declaration.describe(op, known.name)
    flops = known.flops if declared.flops is None else declared.flops
    return declared._replace(flops=flops, bytes_accessed=known.bytes_accessed)


def kernel_name(call: ir.Operation) -> str:
    return pallas.name_of_kernel(call) if target_of(call) in pallas.TARGETS else target_of(call)


def update_sizes(call: ir.Operation) -> None:
    """Makes the sizes in a kernel's attributes agree with its shapes, after those have changed."""
    if target_of(call) in cudnn.TARGETS:
        cudnn.update_config(call)
    elif declaration := declaration_of(call):
        declaration.update_sizes(call)


def attach_rules(module: ir.Operation) -> None:
    """Lets Shardy propagate through the kernels of a scratch copy, whose shapes are static."""
    for op in nested_ops(module):
        if (kernel := kernel_of(op)) and kernel.handling is Handling.SPLIT:
            # To Shardy, a reduction factor is one that no result has.
            rule = kernel.rule.updated(reduction=frozenset())
            op.attributes[RULE_ATTRIBUTE] = rule_to_attribute(rule, op.context)
            op.attributes[TO_BE_SPLIT] = ir.UnitAttr.get(op.context)


def _undeclared(call: ir.Operation) -> Kernel:
    target = target_of(call)
    if target in cudnn.TARGETS:
        return cudnn.describe(call)
    if target in pallas.TARGETS:
        return pallas.describe(call)
    if target == scaled_matmul.TARGET and (kernel := scaled_matmul.describe(call)):
        return kernel
    if is_linear_algebra(call):
        return linear_algebra.describe(call)
    # A manual computation cannot hold a tuple.
    has_tuples = any(isinstance(v.type, ir.TupleType) for v in (*call.operands, *call.results))
    if not has_tuples and RULE_ATTRIBUTE in call.attributes:
        return _by_stated_rule(call)
    if not has_tuples and is_ffi(call):
        return Kernel(
            target,
            Handling.REPLICATED,
            rule_of(call),
            obstacle="nothing says along which dimensions its pieces are independent",
            remedy="To split it, give its `dims` and `split` in a [[kernels]] table, with the "
            "`sizes` that it reads from attributes.",
        )
    return Kernel(target, Handling.LEFT_TO_XLA, rule_of(call))


def _by_stated_rule(call: ir.Operation) -> Kernel:
    """Splits only the factors that every result has. A rule does not say how a reduction adds."""
    rule = rule_from_attribute(attribute(call, RULE_ATTRIBUTE))
    free = factors_in(rule.operands) - rule.reduction - rule.permutation - rule.need_replication
    free = free.intersection(*(factors_in([result]) for result in rule.results))
    rest = frozenset(range(len(rule.factor_sizes))) - free
    rule = rule.updated(reduction=frozenset(), permutation=frozenset(), need_replication=rest)
    if not (found := suspects(call, [rule.factor_sizes[factor] for factor in free])):
        return Kernel(target_of(call), Handling.SPLIT, rule)
    return Kernel(
        target_of(call),
        Handling.REFUSED,
        rule_of(call),
        obstacle=f"its attributes may hold the size of a split dimension: {', '.join(found)}",
        remedy="To split it, give its `dims`, `split` and `sizes` in a [[kernels]] table.",
    )
