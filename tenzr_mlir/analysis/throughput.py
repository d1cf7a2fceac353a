"""How many examples and tokens a step gets through."""

from contextlib import suppress
from typing import NamedTuple

from tenzr_mlir.graph.graph import Value
from tenzr_mlir.passes.read_structure import named_batch
from tenzr_mlir.plan.plan import Plan
from tenzr_mlir.structure.dataflow import is_index
from tenzr_mlir.structure.structure import Structure
from tenzr_mlir.support.errors import TenzrError


class StepSize(NamedTuple):
    """What all the devices together take in one step. A count is None if it is not known."""

    examples: int | None
    tokens: int | None


def step_size(structure: Structure, plan: Plan | None) -> StepSize:
    """A decoding step has one token for each example, and a step with no sequence has none."""
    named = min(_named_batch(structure, plan), key=lambda value: value.shape[0], default=None)
    found = structure.batch.size if structure.batch else None
    examples = named.shape[0] if named else found
    sequence = structure.sizes.sequence.size if structure.sizes.sequence else None
    if not sequence and named and len(named.shape) == 2 and is_index(named):
        sequence = named.shape[1]  # these are token ids
    return StepSize(examples, examples * sequence if examples and sequence else None)


def per_second(count: int | None, seconds: float | None) -> float | None:
    return count / seconds if count and seconds else None


def batch_named_by(plan: Plan) -> str | None:
    """Returns the plan's pattern for the arguments whose first dimension is the batch."""
    of_table = plan.activations.batch_args if plan.activations else None
    return of_table or (plan.microbatches.args if plan.microbatches else None)


def _named_batch(structure: Structure, plan: Plan | None) -> list[Value]:
    """Inside a loop over microbatches, the dataflow may no longer show the batch."""
    arguments = {structure.slots[value].number: value for value in structure.roles.of_arguments}
    slots = [structure.slots[value] for value in arguments.values()]
    with suppress(TenzrError):  # nothing matches if the module was saved without its names
        named = named_batch(batch_named_by(plan) if plan else None, slots)
        return [arguments[slot.number] for slot in named]
    return []
