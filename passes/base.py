"""What every pass shares."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from tenzr_mlir.errors import TenzrError, warn
from tenzr_mlir.ir.bindings import ir, passmanager, sdy_context
from tenzr_mlir.ir.serialization import verify
from tenzr_mlir.model.shardings import Meshes


class Pass(ABC):
    """A rewrite of a whole module. A refusal leaves the module as it was."""

    name: ClassVar[str]

    def run(self, module: ir.Module | ir.Operation | ir.OpView) -> None:
        """Rewrite the module in place, in its own context."""
        op = getattr(module, "operation", None)
        if not isinstance(op, ir.Operation) or op.name != "builtin.module":
            raise TenzrError(
                f"A pass runs on an ir.Module, not {type(module).__name__}. "
                "`tenzr_mlir.shard` takes other sources."
            )
        sdy_context(op.context)
        Meshes(op)  # the verifier itself can crash on a bad one
        verify(op, "The module is not valid")
        # A rehearsal on a copy meets every refusal before the caller's module is touched.
        rehearsal = op.clone(ip=False)
        self._rewrite(rehearsal.operation)
        for note in self._rewrite(op) or ():
            warn(note)

    def add_to(self, pass_manager: passmanager.PassManager) -> None:
        """Append the pass to a manager that runs on modules."""

        def run(op: ir.Operation, _: Any) -> None:
            self.run(op)

        summary = (self.__doc__ or "").partition("\n")[0]
        pass_manager.add(run, name=type(self).__name__, argument=self.name, description=summary)

    @abstractmethod
    def _rewrite(self, module: ir.Operation) -> Sequence[str] | None:
        """Do the work, and return any warnings. This may stop halfway."""
