"""Taking over another program's argument rules, so that both hold their weights alike."""

from dataclasses import replace

from tenzr_mlir.model.tensors import Signature
from tenzr_mlir.plan.match.signature_rules import Placer
from tenzr_mlir.plan.patterns import pattern
from tenzr_mlir.plan.plan import Plan, file_of, revised
from tenzr_mlir.support.errors import TenzrError, located, quote, some


def with_arguments_from(other: Plan, pinned: Plan, signature: Signature) -> tuple[Plan, list[str]]:
    """Appends those of the other plan's argument rules that match and fit this signature.

    Returns that plan, and a sentence for the rules that were left out.
    """
    plan, idle, notes = revised(pinned, axes={**other.axes, **pinned.axes}), [], []
    names = {name for slot in signature.arguments for name in (slot.path, f"#{slot.number}")}
    for key, rule in other.args.items():
        if key in plan.args:
            continue
        # A key such as "{tokens,targets}" may match only in part here, which is then no slip.
        is_partial = len(pattern(key).globs) > 1 and bool(pattern(key).idle_choices(names))
        own = replace(rule, count=None, optional=is_partial)
        extended = revised(plan, args={**plan.args, key: own})
        placer = Placer(signature, revised(extended, unmatched="open"))
        if all(each.key != key for each in placer.arguments):
            idle.append(key)
            continue
        try:
            placer.settle()
            plan = extended
        except TenzrError as misfit:
            cause = str(misfit).splitlines()[0]
            notes.append(f"A shared rule does not fit, and is left out: {cause}")
    if len(plan.args) == len(pinned.args):
        with located(file_of(other)):
            raise TenzrError(
                "None of its argument rules applies to this model, whose arguments are "
                f"{some(slot.path for slot in signature.arguments)}. Give the weights the same "
                "parameter name in both functions."
            )
    if idle:
        notes.append(f"These shared rules match nothing here: {some(map(quote, idle))}.")
    return plan, notes
