"""What a caller of `autoshard` has settled already: pinned rules, shared ones, and microbatches."""

import math
from collections.abc import Iterator
from functools import cached_property

from tenzr_mlir.api.artifact import Artifact
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.model.compiler_options import CompilerOptions, recorded_options
from tenzr_mlir.model.signature import read_signature
from tenzr_mlir.passes.microbatching.batch_arguments import BatchArguments, infer_batch_arguments
from tenzr_mlir.plan.microbatches import Microbatches, batch_slots, recorded_microbatches
from tenzr_mlir.plan.plan import Plan, as_plan, revised
from tenzr_mlir.plan.shared_arguments import with_arguments_from
from tenzr_mlir.sharding.mesh import describe_mesh, same_axes
from tenzr_mlir.support.errors import TenzrError, located, quote


class Pins:
    """Takes the arguments of `autoshard` that have the same names.

    Attributes:
        plan: All the rules that stay, or None if none were given.
        microbatches: The count, or None if the planner may choose it.
    """

    def __init__(
        self,
        artifact: Artifact,
        module: ir.Operation,
        pinned: Plan | None,
        args_from: Plan | None,
        microbatches: int | None,
        batch_args: str | None,
    ) -> None:
        self._module = module
        self._signature = read_signature(module, artifact.export_signature)
        self._is_replacing = pinned is None and artifact.signature.mesh is not None
        self.plan = None if pinned is None else as_plan(pinned)
        self._notes: list[str] = []
        if args_from is not None:
            self._share(as_plan(args_from))
        table = self.plan.microbatches if self.plan else None
        if table and microbatches not in (None, table.count):
            raise TenzrError(
                f"The pinned plan has count = {table.count}, but {microbatches} microbatches are "
                "asked for. Give only one of the two."
            )
        self.microbatches = table.count if table else microbatches
        self._batch_args = batch_args or (table.args if table else None)
        with located("microbatches"):
            Microbatches(1 if microbatches is None else microbatches, "**")
        if batch_args is not None:  # a slip in it must show even if no microbatches are needed
            self._named_batch(batch_args)

    @property
    def compiler_options(self) -> CompilerOptions:
        """The pinned plan's options, and those of the model that it keeps."""
        if self.plan is None:
            return {}
        kept = recorded_options(self._module) if self.plan.existing == "keep" else {}
        return {**kept, **self.plan.compiler_options}

    def with_count(self, start: Plan) -> Plan:
        """Adds the table for a count that was asked for."""
        if self.microbatches is None:
            return start
        if self.microbatches > 1:
            return revised(start, microbatches=Microbatches(self.microbatches, self.batch.pattern))
        is_split = recorded_microbatches(self._module) is not None
        return revised(start, microbatches=Microbatches(1)) if is_split else start

    @cached_property
    def batch(self) -> BatchArguments:
        if self._batch_args is not None:
            return self._named_batch(self._batch_args)
        try:
            return infer_batch_arguments(self._module, self._signature)
        except TenzrError as refusal:
            raise TenzrError(f"{refusal} --batch-args names the batch's arguments.") from refusal

    def describe_microbatches(self, plan: Plan) -> Iterator[str]:
        if (table := plan.microbatches) and table.count > 1:
            how = "" if self._batch_args else ", which were inferred to hold the batch"
            yield f"It runs in {table.count} microbatches of {table.args}{how}."

    def caveats(self) -> Iterator[str]:
        yield from self._notes
        if self._is_replacing:
            yield (
                "The model's own shardings are replaced. To plan around them, pin a plan with "
                'existing = "keep".'
            )
        if self.plan is not None and self.plan.unmatched != "open":
            policy = quote(self.plan.unmatched)
            yield f"unmatched = {policy} is dropped: those arguments are planned."

    def _share(self, other: Plan) -> None:
        pinned = self.plan or Plan(other.mesh, existing="replace")
        if not same_axes(pinned.mesh, other.mesh):
            raise TenzrError(
                f"The pinned rules speak of the mesh {describe_mesh(pinned.mesh)}, and the shared "
                f"arguments of {describe_mesh(other.mesh)}. Both need the same one."
            )
        self.plan, self._notes = with_arguments_from(other, pinned, self._signature)

    def _named_batch(self, text: str) -> BatchArguments:
        with located("--batch-args"):
            slots = batch_slots(self._signature.arguments, Microbatches(1, text))
        sizes = (slot.type.shape[0] if slot.type.shape else 1 for slot in slots)
        return BatchArguments(text, math.gcd(*(n if isinstance(n, int) else 1 for n in sizes)))
