"""What a sharded program will cost."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tenzr_mlir.analysis.builder import build_explanation, estimate_module
from tenzr_mlir.analysis.json_record import from_record, to_record
from tenzr_mlir.analysis.schema import Explanation
from tenzr_mlir.api.load import open_source
from tenzr_mlir.cost.hardware import Hardware, as_hardware, platform_of
from tenzr_mlir.cost.machine import Machine
from tenzr_mlir.graph.specialize import Specialization
from tenzr_mlir.ir.ops import attribute_value
from tenzr_mlir.model.export_signature import recorded_signature
from tenzr_mlir.passes.prepare import (
    check_op_count,
    check_symbolic_sizes,
    prepare_module,
    without_device_order,
)
from tenzr_mlir.report.saving import save_by_suffix
from tenzr_mlir.support.errors import TenzrError, located
from tenzr_mlir.support.files import PathLike, check_writable, read_json, write_file
from tenzr_mlir.support.gc_pause import collector_paused
from tenzr_mlir.support.units import memory_limit_of
from tenzr_mlir.xla.backend import Backend
from tenzr_mlir.xla.platforms import (
    Compiler,
    backend_to_explain,
    branch_for,
    compile_best_branch,
    compiler_model,
    named_backend,
)

if TYPE_CHECKING:
    from tenzr_mlir.report.diff import Change

MAX_OPS = 1_000_000
"""After inlining. An estimate of so many takes a few minutes, and a few GB."""
_MAX_REPORT_BYTES = 2**30  # a larger file is some other file, and is not read into memory


@dataclass(frozen=True, repr=False)
class Report(Explanation):
    """What `explain` found. It prints as a summary, and shows as a page in a notebook.

    Bytes and flops are those of one device.

    Attributes:
        mode: Whether the figures are the "estimate" or were "compiled".
        name, mesh: The model's. The mesh is None if it is not sharded.
        hardware: The machine that times are modelled for.
        memory_limit: The limit that the peak is compared with, if there is one.
        memory: The peak and its parts.
        memory_by_scope: The temporaries at the peak, the largest scope first.
        replicated_share: The share of the weights' bytes that every device holds whole.
        collectives: Every collective, with its op and the rules behind it.
        wire_bytes: What one device sends in a step.
        wire_bytes_uncredited: The same if no all-reduce becomes a reduce-scatter.
        flops: The flops of dots and convolutions, and of the kernels for which they are known.
        compute_seconds: The modelled time of all kernels.
        wire_seconds: The modelled time of the collectives, less what compute hides.
        step_seconds: The sum of those two and of any transfers with the host. It is a model, not a
            measurement.
        arguments, results: The sharding of each one after propagation.
        findings: What is wrong with the sharding, the worst first.
        compiler: Which of XLA's compilers gave compiled figures: "gpu" or "cpu". It is None for an
            estimate, and in a stored report that does not say, whose figures are the CPU's.
        kernels: Each custom call and ragged dot, with its flops and bytes.
        host: What lies in the host's memory, which is no part of `memory`, or None if nothing does.
        time_by_scope: Where the step's time goes, the slowest scope first.
        share_of_peak_flops: The flops, less a pipeline's bubble, over those that the time allows.
        values: The shardings of the values inside, after propagation. A stored report may lack
            them, and they are then None.
        compiler_options: The plan's options for XLA, under which the figures hold, as "name=value".
        counts_memory_time: Whether the times include reading and writing a device's memory. That
            needs a `memory_bandwidth`. It is None in a stored report that does not say.
        pipeline: The bubble, a stage's memory and the traffic between stages, or None.
        remat: What each stack of layers saves for its backward pass, and what it recomputes.
        memory_by_layer: The temporaries at the peak by layer and role, which need no scopes.
        network_bytes: Those of the wire bytes that leave the node, or the TPU slice. The others
            take the node's own links. It is None if the hardware has no nodes.
        examples_per_second, tokens_per_second: Of all the devices together, at `step_seconds`. They
            are None if the step's batch, or its sequence, is not known.
        routes_tokens: Whether the step has a dropless mixture of experts. Its times are then for
            balanced routing, and its peak holds for any.
    """

    @classmethod
    def load(cls, path: PathLike) -> Report:
        """Reads the JSON of `save` or `tenzr explain --json`, unless a later version wrote it."""
        with located(path):
            return from_record(cls, read_json(path, _MAX_REPORT_BYTES))

    def to_dict(self) -> dict[str, Any]:
        """Returns every field and the format's version, as data that JSON can hold."""
        return to_record(self)

    def to_html(self) -> str:
        """Returns the report as one HTML page that needs no network."""
        from tenzr_mlir.report.html.page import page

        return page(self)

    def save(self, path: PathLike) -> None:
        """Writes the report atomically: as data to a .json file, or as a page to an .html file."""
        save_by_suffix(self, path)

    def changes_from(self, before: Report) -> tuple[Change, ...]:
        """Returns the settings, figures, collectives, tensors, values and findings that differ."""
        from tenzr_mlir.report.diff import changes

        if not isinstance(before, Report):
            raise TenzrError(f"Expected a Report, not {before!r}. `Report.load(path)` reads one.")
        return changes(before, self)

    def __repr__(self) -> str:
        from tenzr_mlir.report.text import summary_text

        return summary_text(self)

    def _repr_html_(self) -> str:
        from tenzr_mlir.report.html.page import notebook_html

        return notebook_html(self)


@collector_paused()
def explain(
    source: Any,
    compiled: bool = False,
    *,
    hardware: Hardware | str | None = None,
    memory_limit: int | str | None = None,
    dims: Mapping[str, int] | None = None,
    compiler: Compiler | None = None,
    hlo: PathLike | None = None,
) -> Report:
    """Works out what a sharded model costs. It needs no weights and no devices.

    The report has its memory, collectives and modelled step time, and what is wrong with its
    sharding. A missing symbolic size, hardware that does not fit the mesh, or a model that XLA
    cannot compile raises TenzrError.

    Args:
        source: A sharded model, as anything that `load` takes.
        compiled: Whether to ask XLA itself, in a subprocess, in place of the estimate.
        hardware: The machine to model times for: a Hardware, a preset's name, or a cluster's file.
            By default, an H100's rates, with the CPU's compiler and no memory limit.
        memory_limit: The bytes of a device, such as "16GiB", or "none". By default, the hardware's
            memory.
        dims: A size for each symbolic dimension.
        compiler: Which compiler to ask: "gpu", "cpu", or "none" for the estimate. With `compiled`,
            the default is the GPU's for an NVIDIA preset if that is installed, and else the CPU's.
        hlo: A file to keep the compiled module in, as HLO text. It implies `compiled`.
    """
    given = as_hardware(hardware)
    backend = _chosen_backend(compiled, compiler, hlo, given)
    artifact, platform = open_source(source), platform_of(given)

    def explain_branch(branch: int) -> Report:
        module = artifact.parse()
        symbol = attribute_value(module.operation, "sym_name")
        name = Path(artifact.name).name if artifact.name else symbol or "model"
        with located(artifact.name):
            check_op_count(module.operation, MAX_OPS, "explain")
            signature = artifact.export_signature or recorded_signature(module.operation)
            specialization = Specialization(signature, dims, branch)
            prepared = without_device_order(prepare_module(module, specialization))
            if dims:
                check_symbolic_sizes(prepared, specialization)
        machine = Machine(given, prepared.mesh)
        limit = memory_limit_of(memory_limit, default=given.memory)
        with located(artifact.name):
            model = compiler_model(given, backend, prepared.compiler_options)
            estimated = estimate_module(prepared, model)
            output = backend.compile(prepared) if backend else None
            found = build_explanation(estimated, name, artifact.resolution, machine, limit, output)
        if output and hlo is not None:
            write_file(hlo, output.hlo.encode())
        return Report(**vars(found))

    if backend is None:
        return explain_branch(branch_for(artifact.platforms, platform))
    return compile_best_branch(explain_branch, artifact.platforms, platform, backend)


def _chosen_backend(
    compiled: object, compiler: object, hlo: PathLike | None, hardware: Hardware
) -> Backend | None:
    if not isinstance(compiled, bool):
        raise TenzrError(
            f"compiled is True or False, not {compiled!r}. To explain a plan, apply it first: "
            "explain(shard(source, plan))."
        )
    if hlo is not None:
        check_writable(hlo)
    needs_compile = compiled or hlo is not None
    if compiler is None:
        return backend_to_explain(hardware) if needs_compile else None
    if (backend := named_backend(compiler, hardware)) is None and needs_compile:
        raise TenzrError('The compiler "none" gives the estimate: no compiled figures, and no HLO.')
    return backend
