"""A model as the planner reads it: once, for any hardware and any number of devices.

model = ModelToPlan(source)
outcome = model.problem(64, Target.of("h100"), strategy=None, say=print).solve(print)
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from tenzr_mlir.analysis.throughput import batch_named_by
from tenzr_mlir.api.load import load
from tenzr_mlir.api.plan_pins import Pins
from tenzr_mlir.api.plan_scorer import PlanScorer
from tenzr_mlir.api.plan_summary import caveats_of
from tenzr_mlir.api.planning import Outcome, Planning, Problem
from tenzr_mlir.api.program import artifact_of
from tenzr_mlir.api.shard import apply_to_copy
from tenzr_mlir.api.structure import recorded_batch
from tenzr_mlir.cost.hardware import Hardware, as_hardware, check_axes, named_axes, platform_of
from tenzr_mlir.graph.specialize import Specialization, symbols_of
from tenzr_mlir.ir.op_index import OpIndex
from tenzr_mlir.ir.op_kinds import MANUAL
from tenzr_mlir.ir.serialization import to_bytecode
from tenzr_mlir.model.call_graph import KERNEL_WRAPPER
from tenzr_mlir.model.signature import read_signature
from tenzr_mlir.model.tensors import Slot
from tenzr_mlir.model.types import describe_bytes
from tenzr_mlir.passes.activations import anchors_of
from tenzr_mlir.passes.prepare import check_op_count
from tenzr_mlir.passes.read_structure import StepGraph, named_batch
from tenzr_mlir.plan.match.activations import Anchor
from tenzr_mlir.plan.plan import Plan, revised, without_rewrites
from tenzr_mlir.plan.synthesize.memory_kinds import without_memory_kinds
from tenzr_mlir.planner.named import NamedStrategies
from tenzr_mlir.planner.options import RewriteOptions
from tenzr_mlir.planner.starting_plan import prepare_for_rules, starting_plan, with_whole_kernels
from tenzr_mlir.planner.strategy import SEARCH, checked_pins
from tenzr_mlir.sharding import Mesh
from tenzr_mlir.support.errors import TenzrError, located, quote, some, warn
from tenzr_mlir.support.gc_pause import collector_paused
from tenzr_mlir.support.units import memory_limit_of
from tenzr_mlir.xla.backend import Backend
from tenzr_mlir.xla.planned_options import planned_options
from tenzr_mlir.xla.platforms import backend_to_plan, branch_for, compiler_model, named_backend

MAX_OPS = 200_000
"""The most ops after inlining. It is lower than for `explain`, as a plan takes ten estimates."""
# A symbolic dimension with no given size is planned at this multiple of the number of devices, so
# that every axis divides it.
_SYMBOL_SIZE_PER_DEVICE = 8


class Target(NamedTuple):
    """The machine to plan for, the limit on a device's peak, and the compiler that checks it."""

    hardware: Hardware
    limit: int | None
    backend: Backend | None

    @classmethod
    def of(
        cls, hardware: object, memory_limit: int | str | None = None, compiler: object = None
    ) -> Self:
        """Checks a caller's arguments, and fills in the defaults."""
        machine = as_hardware(hardware)
        backend = backend_to_plan(machine) if compiler is None else named_backend(compiler, machine)
        return cls(machine, memory_limit_of(memory_limit, default=machine.memory), backend)


class _Analysis(NamedTuple):
    step: StepGraph
    anchors: Sequence[Anchor] | None


class ModelToPlan:
    """The source, and all that the caller has settled for it.

    The arguments are `autoshard`'s. `searches` is how many problems the caller is going to solve.
    """

    def __init__(
        self,
        source: Any,
        pinned: Plan | None = None,
        args_from: Plan | None = None,
        dims: Mapping[str, int] | None = None,
        arguments_only: bool = False,
        microbatches: int | None = None,
        batch_args: str | None = None,
        remat: bool = True,
        offload: bool = True,
        searches: int = 1,
    ) -> None:
        artifact = artifact_of(load(source))
        self._module = artifact.parse()
        module = self._module.operation
        with located(artifact.name):
            check_op_count(module, MAX_OPS, "auto")
        if batch_args is None and pinned is None:
            batch_args = recorded_batch(module, read_signature(module, artifact.export_signature))
        if not isinstance(remat, bool):
            raise TenzrError(
                f"remat is True or False, not {quote(remat)}. To say what is saved, pin a plan "
                "that has a [remat] table."
            )
        keys: dict[str, dict[str, Any] | None] = {} if remat else {"remat": None, "head": None}
        keys["microbatches"] = {"count": microbatches, "args": batch_args}
        self.pins = pins = Pins(artifact, module, pinned, args_from, keys)
        if arguments_only and pins.plan is not None and (pins.plan.values or pins.plan.activations):
            raise TenzrError(
                "A plan of arguments only has no value rules, but the pinned plan has some. To pin "
                "just its argument rules, give it as --args-from."
            )
        if pins.has_changed_module:
            artifact = replace(artifact, code=to_bytecode(module))
        self._artifact, self._dims, self._batch_args = artifact, dims or {}, batch_args
        self._arguments_only, self._may_offload = arguments_only, offload
        self.name = Path(artifact.name).name if artifact.name else "The model"
        self._searches = searches
        self._symbols = symbols_of(module, artifact.export_signature)
        self._manual_mesh = self._find_manual_mesh()
        self._analyses: dict[Hashable, _Analysis] = {}
        self._warn_once = cache(warn)

    def problem(
        self, mesh: Any, target: Target, strategy: object, say: Callable[[str], None]
    ) -> Problem:
        """Sets up the search for a mesh or a number of devices."""
        artifact, pins, (hardware, limit, backend) = self._artifact, self.pins, target
        start, devices = starting_plan(mesh, pins.plan, hardware, self._manual_mesh)
        check_axes(hardware, start.mesh.axis_names)
        with located("--strategy"):
            degrees = checked_pins(strategy, start.mesh.size)
            if degrees and start.activations:
                raise TenzrError(
                    "The pinned plan's [activations] are a strategy too. Give only one."
                )
        start = self._completed_start(start, target)
        dims = {**self._dims, **self._guessed_dims(start.mesh, limit)}
        branch = branch_for(artifact.platforms, platform_of(hardware))
        specialization = Specialization(artifact.export_signature, dims, branch)
        scorer = PlanScorer(
            artifact, specialization, hardware, backend, pins.signature, pins.memory_kinds()
        )
        compiler = compiler_model(hardware, backend, start.compiler_options)
        if limit is not None:
            if backend is None and (unmodelled := compiler.unmodelled(start.compiler_options)):
                raise TenzrError(
                    f"The estimate does not know how {some(unmodelled)} changes the peak, so it "
                    "cannot tell which plans fit. Have a compiler count the peak, leave the option "
                    'out, or give the memory limit "none".'
                )
            say(f"The peak must be within {describe_bytes(limit)}, by {scorer.method}.")

        batch_args = self._batch_args or batch_named_by(start)
        with located("--batch-args"):
            batch = named_batch(batch_args, pins.signature.arguments)
        # Only a shard_map or a pinned rule ties the step's graph to a mesh.
        is_tied = bool(pins.plan or self._manual_mesh)
        key = repr(dims), branch, start.mesh if is_tied else None
        if key not in self._analyses:
            self._analyses[key] = self._analyse(start, specialization, batch)
        step, anchors = self._analyses[key]
        start, arguments_only = revised(start, **pins.rewrites), self._arguments_only
        # A plan of arguments only is for the user's own `jax.jit`, which would apply no rewrite.
        free_rewrites = {} if arguments_only else pins.free_rewrites
        planning = Planning(
            artifact,
            start,
            step,
            NamedStrategies(step, start, hardware, compiler, arguments_only, batch_args),
            RewriteOptions(step, free_rewrites, pins.rewrites),
            replace(scorer, anchors=anchors),
            compiler,
            limit,
            batch,
            arguments_only,
            wants_solver=strategy == SEARCH,
            is_mesh_free=not (is_tied or named_axes(hardware)),
            searches=self._searches,
        )
        stages = [planning]
        if self._may_offload and not (arguments_only or self._symbols):
            stages += planning.with_offloading()
        return Problem(stages, devices, degrees)

    def caveats(self, outcome: Outcome) -> list[str]:
        """Returns a sentence for each thing that was dropped, left alone or guessed."""
        planning = outcome.planning
        caveats = list(self.pins.warnings(outcome.chosen.plan))
        if guessed := self._guessed_dims(planning.start.mesh, planning.limit):
            names, size = some(map(quote, guessed)), max(guessed.values())
            caveats.append(f"The symbolic sizes {names} are taken as {size}; --dim sets them.")
        return [*caveats, *caveats_of(planning.step)]

    def _completed_start(self, start: Plan, target: Target) -> Plan:
        """Adds the compiler options, and the tables that every plan will have."""
        module, pins = self._module.operation, self.pins
        options = planned_options(module, target.hardware, target.backend, target.limit)
        start = revised(start, compiler_options=options | pins.compiler_options, **pins.rewrites)
        start = with_whole_kernels(start, module)
        if pins.plan is not None or start.kernels:  # a slip in a pinned rule should show at once
            for note in apply_to_copy(self._artifact, without_rewrites(start))[1].notes:
                self._warn_once(note)
        return without_memory_kinds(start)  # the scorer adds them, once a plan has its shardings

    def _guessed_dims(self, mesh: Mesh, limit: int | None) -> dict[str, int]:
        """Without a limit, a plan for some size of a symbol is a fair one for other sizes too.

        But the rows of a sweep can be compared only at one size.
        """
        may_guess = limit is None and self._searches == 1
        missing = [name for name in self._symbols if name not in self._dims and may_guess]
        return dict.fromkeys(missing, _SYMBOL_SIZE_PER_DEVICE * mesh.size)

    def _analyse(self, start: Plan, specialization: Specialization, batch: list[Slot]) -> _Analysis:
        artifact = self._artifact
        with located(artifact.name), collector_paused():
            module = artifact.parse()
            prepare_for_rules(module.operation, start)
            signature = read_signature(module.operation, artifact.export_signature)
            step = StepGraph(module, specialization, batch, signature)
        # Otherwise `shard` reads another form of the step, and must find its own anchors.
        is_as_stored = not self._symbols and len(artifact.platforms) <= 1
        anchors = list(anchors_of(step)) if is_as_stored else None
        self.pins.settle(step)
        return _Analysis(step, anchors)

    def _find_manual_mesh(self) -> Mesh | None:
        """Returns the model's mesh if it has a shard_map."""
        manual = OpIndex(self._module.operation).of_kind(MANUAL)
        has_shard_map = any(KERNEL_WRAPPER not in op.attributes for op in manual)
        return self._artifact.signature.mesh if has_shard_map else None
