"""A plan's [microbatches] table, and the arguments that it names."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tenzr_mlir.ir.bindings import ir
from tenzr_mlir.ir.ops import attribute, entries
from tenzr_mlir.model.microbatch_records import MICROBATCHES
from tenzr_mlir.model.tensors import Slot
from tenzr_mlir.model.types import describe_type
from tenzr_mlir.plan.patterns import pattern
from tenzr_mlir.sharding.coercion import is_integer, is_text
from tenzr_mlir.support.errors import TenzrError, located, quote, some, suggest

LABEL = "[microbatches]"
_KEYS = ("count", "args")


@dataclass(frozen=True)
class Microbatches:
    """Says to run a step on its batch in several parts, one after another.

    Args:
        count: How many parts. With 1, the step runs on the whole batch.
        args: A pattern for the arguments that hold the batch along their first dimension. Only a
            count of 1 may go without it.

    Raises:
        TenzrError: The count is no positive integer, or the pattern is missing or invalid.
    """

    count: int
    args: str | None = None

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


def as_microbatches(given: object) -> Microbatches | None:
    if given is None or isinstance(given, Microbatches):
        return given
    with located(LABEL):
        if not isinstance(given, Mapping):
            raise TenzrError(f"Expected a table with count and args, not {quote(given)}.")
        for key in given.keys() - _KEYS:
            raise TenzrError(f"There is no option {quote(key)}. {suggest(key, _KEYS)}")
        if "count" not in given:
            raise TenzrError("It needs a count, such as count = 8.")
        return Microbatches(**given)


def microbatches_table(table: Microbatches | None) -> dict[str, object]:
    """Returns the table as a plan file writes it."""
    return {key: each for key, each in vars(table).items() if each is not None} if table else {}


def batch_slots(arguments: Sequence[Slot], table: Microbatches) -> list[Slot]:
    """Returns the arguments that the table splits, and refuses any that it cannot."""
    if table.args is None:
        return []
    matches = pattern(table.args).matches
    slots = [each for each in arguments if matches(each.path, each.number)]
    if not slots:
        hint = suggest(table.args, [each.path for each in arguments])
        raise TenzrError(f"args = {quote(table.args)} matches no argument. {hint}")
    for slot in slots if table.count > 1 else ():
        shape, dtype, _ = slot.type
        subject = f"{slot.path} is {describe_type(shape, dtype)}"
        if not shape:
            raise TenzrError(f"{subject}, which has no dimension for a batch. Narrow `args`.")
        if isinstance(size := shape[0], str):
            raise TenzrError(
                f"{subject}, and a symbolic batch cannot be split. Export fixed sizes."
            )
        if size % table.count or not size:
            raise TenzrError(
                f"{subject}, and count = {table.count} does not divide its batch of {size}."
            )
    return slots


def batch_notes(arguments: Sequence[Slot], table: Microbatches) -> Iterator[str]:
    """Yields a warning if some alternative of the pattern matches nothing."""
    names = {name for each in arguments for name in (each.path, f"#{each.number}")}
    if table.args and (idle := pattern(table.args).idle_choices(names)):
        yield f"{LABEL} args: in its braces, nothing matches {some(map(quote, idle))}."


def record_microbatches(module: ir.Operation, table: Microbatches) -> None:
    context = module.context
    record: dict[str, ir.Attribute] = {
        "count": ir.IntegerAttr.get(ir.IntegerType.get_signless(32, context), table.count),
        "args": ir.StringAttr.get(table.args or "", context),
    }
    module.attributes[MICROBATCHES] = ir.DictAttr.get(record, context)


def recorded_microbatches(module: ir.Operation) -> Microbatches | None:
    """Returns the table that the module was split by, or None if it runs on its whole batch."""
    if (record := attribute(module, MICROBATCHES)) is None:
        return None
    stored = entries(record if isinstance(record, ir.DictAttr) else None)
    with located(MICROBATCHES):
        return as_microbatches({key: getattr(each, "value", None) for key, each in stored.items()})
