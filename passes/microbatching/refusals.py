"""Saying which op keeps a step from running in microbatches, and why."""

from tenzr_mlir.ir.locations import name_of, source_lines
from tenzr_mlir.ir.ops import attribute_value
from tenzr_mlir.kernels.lookup import kernel_of
from tenzr_mlir.model.call_graph import MANUAL
from tenzr_mlir.model.scopes import read_stack
from tenzr_mlir.passes.microbatching.dimensions import dimensions_of
from tenzr_mlir.passes.microbatching.op_kinds import RESHAPE, has_effect
from tenzr_mlir.passes.microbatching.op_tree import COMPOSITE, Node
from tenzr_mlir.plan.match.conditions import short_op
from tenzr_mlir.support.errors import TenzrError, quote


def describe(node: Node) -> str:
    """Returns the op's name, scope and source line. A decomposition's op is its composite."""
    around = [node]
    while around[-1].parent is not None:
        around.append(around[-1].parent)
    composites = [n for n, each in enumerate(around) if each.kind == COMPOSITE]
    node, *around = around[max(composites, default=0) :]
    named = [*(each for each in reversed(around) if each.kind == MANUAL), node]
    scope = "/".join(part for e in named for part in read_stack(name_of(e.op.location)).scope)
    lines = (line for each in (node, *around) for line in source_lines(each.op.location))
    source = next((f" at {file}:{line}" for file, line in lines), "")
    name = attribute_value(node.op, "name") if node.kind == COMPOSITE else short_op(node.kind)
    return f"{name} {f'in {quote(scope)}' if scope else 'at the top level'}{source}"


def refusal(node: Node, problem: str) -> TenzrError:
    return TenzrError(f"The step cannot run in microbatches: {describe(node)} {problem}")


def cannot_split(node: Node, position: int, dim: int) -> TenzrError:
    """Returns the error for an op that cannot be split along that dimension of that operand."""
    where = f"dimension {dim} of its operand {list(node.operands[position].shape)}"
    if node.kind == RESHAPE:
        shape = list(node.results[0].shape)
        problem = f"spreads each microbatch, in {where}, over several dimensions of {shape}."
        return refusal(node, f"{problem} Another count may fit.")
    if has_effect(node):
        return repeats_effect(node)
    if dimensions_of(node) is not None:
        return refusal(node, f"works across the batch, which is {where}. So examples interact.")
    if (kernel := kernel_of(node.op)) is not None and kernel.obstacle:
        return refusal(node, f"cannot be split, because {kernel.obstacle}. {kernel.remedy}".strip())
    return refusal(node, "reads the batch, and is not known to treat each example on its own.")


def repeats_effect(node: Node) -> TenzrError:
    return refusal(node, "has an effect, which every microbatch would repeat.")


def pairs_examples(node: Node) -> TenzrError:
    return refusal(
        node,
        "has the batch in different dimensions of its inputs, as a contrastive loss does. "
        "So examples interact.",
    )


def needs_total(reduction: Node, user: Node) -> TenzrError:
    """Returns the error for an op in the loop that needs a finished reduction."""
    top = user.top
    why = (
        "So examples interact, as in batch norm."
        if top is user
        else f"The microbatches would run around all of {describe(top)}, so that comes too late."
    )
    return refusal(
        reduction, f"reduces over the batch, and {describe(user)} needs the total.\n  {why}"
    )
