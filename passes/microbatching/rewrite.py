"""The [microbatches] table of a plan, and the pass that applies one."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self

from tenzr_mlir.cost.breakdown import Breakdown, Moment
from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.calls import check_calls
from tenzr_mlir.ir.op_index import OpIndex
from tenzr_mlir.ir.op_kinds import CALL
from tenzr_mlir.ir.serialization import verify
from tenzr_mlir.model.microbatch_records import LOOP_OP
from tenzr_mlir.model.signature import read_signature
from tenzr_mlir.model.tensors import Signature, Slot
from tenzr_mlir.model.types import describe_type
from tenzr_mlir.passes.base import Pass
from tenzr_mlir.passes.microbatching.merge import merge_microbatches
from tenzr_mlir.passes.microbatching.split import split_step
from tenzr_mlir.passes.options import NUMBER, PATTERN, option
from tenzr_mlir.passes.read_structure import matching_arguments
from tenzr_mlir.passes.rewrites import apply_rewrites, undo_rewrites
from tenzr_mlir.plan.folding import one_pattern
from tenzr_mlir.plan.match.conditions import op_fits
from tenzr_mlir.plan.match.value_rules import rule_label
from tenzr_mlir.plan.patterns import pattern
from tenzr_mlir.plan.plan import Plan
from tenzr_mlir.plan.resolution import Resolution
from tenzr_mlir.plan.rewrites import AnalysedStep, Baseline, ReversibleRewrite
from tenzr_mlir.sharding.coercion import is_integer, is_text
from tenzr_mlir.sharding.named import ways
from tenzr_mlir.structure.summary import summarize
from tenzr_mlir.support.errors import TenzrError, located, plural, quote, some
from tenzr_mlir.support.weak_cache import weakly_cached

_NAME = "microbatches"


@dataclass(frozen=True)
class Microbatches(ReversibleRewrite):
    """Says to run a step on its batch in `count` parts, one after another.

    `args` is a pattern for the arguments that hold the batch along their first dimension. Only a
    count of 1, which runs the whole batch, may go without it. Bad values raise a TenzrError.
    """

    count: int = field(metadata={"wanted": "a count, such as count = 8"})
    args: str | None = None

    marker = LOOP_OP

    def __post_init__(self) -> None:
        if not is_integer(self.count) or not 1 <= self.count < 2**31:
            raise TenzrError(f"count is a positive integer, such as 8; not {quote(self.count)}.")
        object.__setattr__(self, "count", int(self.count))
        if self.args is None and self.count == 1:
            return
        if self.args is None or not is_text(self.args):
            given = "" if self.args is None else f"; not {quote(self.args)}"
            raise TenzrError(
                f'args is a pattern for the batch\'s arguments, such as "{{tokens,labels}}"{given}.'
            )
        with located("args"):
            pattern(self.args)

    @classmethod
    def options(cls, step: AnalysedStep, **given: Any) -> list[Self]:
        """Lists each count that divides the batch, whose arguments are inferred if not given."""
        count, args, signature = given.get("count"), given.get("args"), step.signature
        if count is not None:
            cls(count, "**")  # a bad count should not have to wait for the inference
        if args is None and count != 1:
            try:
                args = _infer_batch_arguments(step)
            except TenzrError as refusal:
                raise TenzrError(f"{refusal} --batch-args names the batch's arguments.") from None
        size = _batch_size(matching_arguments(args, signature.arguments))
        counts = [count] if count else [n for n in range(1, size + 1) if size % n == 0]
        if count and count > 1:
            for slot in matching_arguments(args, signature.arguments):
                _check_divides(slot, count)
        return [cls(n, args) for n in counts]

    def estimate(self, baseline: Baseline) -> Breakdown | None:
        """The activations shrink with the microbatch, and all that concerns the weights repeats."""
        cost, count = baseline.cost, self.count
        if self.is_identity:
            return cost
        size = _batch_sizes(baseline.step)(self.args)
        # Each device must give the same number of its examples to every microbatch.
        examples_per_device = size // math.gcd(size, baseline.batch_shards)
        if examples_per_device % count:
            return None

        def in_one_pass(moment: Moment) -> Moment:
            saved, logits, activations, weights, others = moment
            others += cost.gradient_bytes  # their running total
            return Moment(saved / count, logits / count, activations / count, weights, others)

        repeated = 1 - cost.between_replicas / (cost.weight_traffic or 1)
        return cost.with_moments(in_one_pass)._replace(
            per_pass=(cost.per_pass + cost.accumulation) * count,
            weight_traffic=cost.weight_traffic * repeated * count,
            hideable=cost.hideable * repeated * count,
            update=cost.update + cost.between_replicas,
            passes=cost.passes * count,
        )

    def apply(self, module: ir.Operation, signature: Signature) -> None:
        batch = matching_arguments(self.args, signature.arguments)
        if not self.is_identity:
            for slot in batch:
                _check_divides(slot, self.count)
            split_step(module, batch, self.count)
            verify(module, "The step is not valid in microbatches")

    @property
    def is_identity(self) -> bool:
        return self.count == 1

    def warnings(self, signature: Signature, resolution: Resolution | None) -> Iterator[str]:
        names = {name for slot in signature.arguments for name in (slot.path, f"#{slot.number}")}
        if self.args and (idle := pattern(self.args).idle_choices(names)):
            yield f"[{_NAME}] args: in its braces, nothing matches {some(map(quote, idle))}."
        if resolution is None or self.is_identity:
            return
        for slot in matching_arguments(self.args, signature.arguments):
            spec = resolution.arguments[slot.number].spec
            shards = ways(resolution.mesh, spec.dims[0]) if spec is not None and spec.dims else 1
            examples = int(slot.type.shape[0]) // self.count
            if examples % shards:
                yield (
                    f"[{_NAME}]: A microbatch has {plural(examples, 'example')} of {slot.path}, "
                    f"which its {shards} shards do not divide. So examples move between devices, "
                    "and some devices idle or repeat work. Use fewer microbatches."
                )

    def for_vjp(self, signature: Signature) -> Iterator[Self]:
        """Splits the same arguments, and the cotangents of the results for each example."""
        # A VJP takes the step's arguments and then the cotangents. It has a result for each of
        # the former.
        primals = signature.arguments[: len(signature.results)]
        cotangents = signature.arguments[len(signature.results) :]
        batch = [] if self.is_identity else matching_arguments(self.args, primals)
        sizes = {slot.type.shape[:1] for slot in batch}
        per_example = [slot for slot in cotangents if slot.type.shape[:1] in sizes]
        if all(slot.position is None for slot in (*batch, *per_example)):
            yield replace(self, count=1, args=None)  # the VJP reads nothing that has the batch
            return
        if per_example:
            yield replace(self, args=_by_position([*batch, *per_example]))
        # A size may equal the batch's by chance. A cotangent that is not named is still sliced
        # wherever it meets the batch.
        yield replace(self, args=_by_position(batch))

    def title(self) -> str:
        return f"{self.count} microbatches"

    def comment(self, given: Collection[str]) -> str:
        how = "" if "args" in given else ", which were inferred to hold the batch"
        return f"It runs in {self.title()} of {self.args}{how}."

    def undo(self, op_index: OpIndex) -> None:
        merge_microbatches(op_index)

    def undo_warnings(self, plan: Plan) -> Iterator[str]:
        for number, rule in enumerate(plan.values, start=1):
            if op_fits(rule, CALL) or (rule.nth is not None and op_fits(rule, "func.return")):
                yield (
                    f"{rule_label(plan, number)}: the module's calls were inlined for "
                    "microbatches, so the rule may match other values than it does in the unsplit "
                    "model."
                )
        if plan.microbatches is None and plan.existing == "replace":
            yield (
                f'The module ran in {self.title()}. With existing = "replace" and no [{_NAME}], '
                "it now runs on its whole batch."
            )


@dataclass(frozen=True)
class Microbatch(Pass):
    """Run the ops that depend on the batch in a loop over microbatches, and the rest once.

    What is reduced over the batch is accumulated, in 32 bits at least, and results for each example
    are collected. A step in which examples interact is refused.

    Needs: one entry function, and static shapes. Guards and wrappers of kernels come after it.

    Leaves: the same signature, with calls inlined, and one `stablehlo.while` in place of any
    earlier loop over microbatches. The added ops are marked `tenzr.microbatch_op`.
    """

    name = "tenzr-microbatch"

    count: int = option(NUMBER, "How many microbatches. 1 only takes an earlier loop away.")
    args: str | None = option(PATTERN, "The arguments whose first dimension is the batch.", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        Microbatches(self.count, self.args)

    def _rewrite(self, module: ir.Operation) -> list[str]:
        op_index, table = OpIndex(module), Microbatches(self.count, self.args)
        check_calls(module, op_index=op_index)
        earlier = undo_rewrites(op_index)
        signature = read_signature(module)
        apply_rewrites(module, {**earlier, _NAME: table}, signature)
        return list(table.warnings(signature, None))


def _infer_batch_arguments(step: AnalysedStep) -> str:
    """Returns a pattern for the arguments whose first dimension is the batch, or refuses."""
    used = [slot for slot in step.signature.arguments if slot.position is not None]
    if not all(isinstance(size, int) for slot in used for size in slot.type.shape):
        raise TenzrError("A step with symbolic sizes cannot be split. Export fixed sizes.")
    structure = summarize(step.structure)
    if not isinstance(structure.batch, int):
        raise TenzrError(structure.unknown)
    if structure.batch == 1:
        raise TenzrError("The batch has one example, which cannot be split.")
    main_input, dim = next(iter(structure.batch_dims.items()))
    if dim != 0:
        raise TenzrError(
            f"The batch is dimension {dim} of {main_input}, and microbatches split the first."
        )
    return one_pattern([slot.path for slot in used if structure.batch_dims.get(slot.path) == 0])


def _check_divides(slot: Slot, count: int) -> None:
    shape = slot.type.shape
    subject = f"{slot.path} is {describe_type(shape, slot.type.dtype)}"
    if not shape:
        raise TenzrError(f"{subject}, which has no dimension for a batch. Narrow `args`.")
    size = shape[0]
    if isinstance(size, str):
        raise TenzrError(f"{subject}, and a symbolic batch cannot be split. Export fixed sizes.")
    if size % count or not size:
        raise TenzrError(f"{subject}, and count = {count} does not divide its batch of {size}.")


@weakly_cached
def _batch_sizes(step: AnalysedStep) -> Callable[[str | None], int]:
    """Matching a pattern to thousands of arguments would take longer than all else in a formula."""
    arguments = step.signature.arguments
    return cache(lambda args: _batch_size(matching_arguments(args, arguments)))


def _batch_size(batch: Sequence[Slot]) -> int:
    """Returns the largest count that divides the first dimension of all these arguments."""
    sizes = [slot.type.shape[0] if slot.type.shape else 1 for slot in batch]
    return math.gcd(*(size if isinstance(size, int) else 1 for size in sizes)) or 1


def _by_position(slots: Sequence[Slot]) -> str:
    return one_pattern([f"#{slot.number}" for slot in slots])
