"""Saying which op keeps a part of a step from running in a loop, and why."""

from typing import NamedTuple

from tenzr_mlir.graph.graph import Op, Region, enclosing_regions
from tenzr_mlir.graph.op_table import has_effect, info_of
from tenzr_mlir.ir.op_kinds import COMPOSITE, CUSTOM_CALL, MANUAL, RESHAPE, TERMINATORS
from tenzr_mlir.ir.ops import attribute_value
from tenzr_mlir.kernels.targets import target_of
from tenzr_mlir.model.call_graph import Site
from tenzr_mlir.model.model import source_line
from tenzr_mlir.support.errors import TenzrError, quote


class Refusals(NamedTuple):
    """The errors of one kind of loop, in its own words."""

    failure: str
    whole: str
    """What the loop splits, such as "the batch"."""
    item: str
    """What that consists of."""
    piece: str
    """What one iteration works on."""
    pairing: str = "as a contrastive loss does"
    normalizing: str = "as in batch norm"

    def of(self, op: Op, problem: str) -> TenzrError:
        return TenzrError(f"{self.failure}: {describe(op)} {problem}")

    def cannot_split(self, op: Op, position: int, dim: int, block: int, count: int) -> TenzrError:
        """Returns the error for an op that cannot read a slice of that operand's dimension."""
        where = f"dimension {dim} of its operand {list(op.operands[position].shape)}"
        if op.kind == RESHAPE:
            shape = list(op.results[0].shape)
            problem = f"spreads each {self.piece}, in {where}, over several dimensions of {shape}."
            return self.of(op, f"{problem} Another count may fit.")
        if op.kind == MANUAL:
            rows = op.results[0].shape[dim] // block
            return self.of(op, f"has {rows} rows a device, which {count} does not divide.")
        if has_effect(op):
            return self.repeats_effect(op)
        if info_of(op).dimensions(op) is not None:
            problem = f"works across {self.whole}, which is {where}."
            return self.of(op, f"{problem} So {self.item}s interact.")
        if op.kernel is not None and op.kernel.obstacle:
            problem = f"cannot be split, because {op.kernel.obstacle}. {op.kernel.remedy}"
            return self.of(op, problem.strip())
        problem = f"reads {self.whole}, and is not known to treat each {self.item} on its own."
        return self.of(op, problem)

    def repeats_effect(self, op: Op) -> TenzrError:
        return self.of(op, f"has an effect, which every {self.piece} would repeat.")

    def pairs_items(self, op: Op) -> TenzrError:
        problem = f"has {self.whole} in different dimensions of its inputs, {self.pairing}."
        return self.of(op, f"{problem} So {self.item}s interact.")

    def needs_total(self, reduction: Op, user: Op, home: Region | None) -> TenzrError:
        """Returns the error for an op that needs a finished reduction. The loop is in `home`."""
        why = f"So {self.item}s interact, {self.normalizing}."
        inner = [region for region in enclosing_regions(user.region) if region.outer is home]
        if inner and user.site:
            *_, top_level = user.site.callers()
            around = _describe_site(Site(top_level.frame, inner[0].owner))
            why = f"The loop would run around all of {around}, so that comes too late."
        problem = f"reduces over {self.whole}, and {describe(user)} needs the total."
        return self.of(reduction, f"{problem}\n  {why}")


def describe(op: Op, name: str = "") -> str:
    assert op.site is not None
    frame, node = op.site
    if node.kind in TERMINATORS and node.parent:  # the user wrote the loop, and not its return
        return _describe_site(Site(frame, node.parent))
    return _describe_site(op.site, name)


def _describe_site(site: Site, called: str = "") -> str:
    """Returns an op's name, scope and source line."""
    name = site.node.kind.rpartition(".")[2]
    if site.node.kind == COMPOSITE:
        name = attribute_value(site.node.op, "name")
    elif site.node.kind == CUSTOM_CALL:
        name = f"@{target_of(site.node.op)}"
    scope, line = "/".join(site.stack.scope), source_line(site)
    where = f"in {quote(scope)}" if scope else "at the top level"
    return f"{called or name} {where}" + (f" at {line}" if line else "")
