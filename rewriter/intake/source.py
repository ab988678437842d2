"""Applies the options that edit the model before any rewrite: --set-input, --input-shape, --inputs and --outputs."""

from dataclasses import dataclass

from operators.registry import Registry
from rewriter.frontend import probe
from rewriter.frontend.edit.cut import extract_named
from rewriter.frontend.edit.resize import resized
from rewriter.frontend.edit.set_inputs import constants_for, with_constants
from rewriter.frontend.edit.slopes import with_slopes_by_channel
from rewriter.frontend.edit.traced_batch import TracedBatch, traced_batch, with_batch
from rewriter.frontend.feeds import InputShapes
from rewriter.frontend.file import ModelFile
from rewriter.intake.resize_check import check_resized
from rewriter.job import Job
from rewriter.results.deployment import Edits, Resize, SetInput

_MAX_LISTED = 64  # a report lists a constant's values only up to this many


@dataclass(frozen=True)
class Source:
    file: ModelFile  # the edited model, which the result must match
    uncut: ModelFile  # the model before the cut, which still has the inputs that --inputs removed
    input_shapes: InputShapes  # the given shapes, without those of removed inputs
    edits: Edits | None
    traced_batch: TracedBatch | None = None  # if the batch is still declared open
    notices: tuple[str, ...] = ()


def edited(file: ModelFile, job: Job, registry: Registry, *, static: bool) -> Source:
    shapes, removed = job.input_shapes, set(_input_names(file))
    constants = constants_for(file, job.set_inputs, shapes)
    file = with_constants(file, constants) if constants else file
    resizes: list[Resize] = []

    def sized(file: ModelFile) -> ModelFile:
        own = {name: shapes[name] for name in _input_names(file) if name in shapes}
        if (found := resized(file, own, registry, static=static)) is None:
            return file
        check_resized(file, found, own)
        resizes.extend(
            Resize(name=name, declared=old, shape=tuple(map(int, shapes[name])), followed=found.followed)
            for name, old in found.old.items()
        )
        return found.file

    # Resize before an --inputs cut, whose shapes follow from the model's inputs. Otherwise resize only after the cut,
    # since the part that --outputs removes need not support the new sizes.
    uncut = file = sized(file) if job.inputs else file
    if is_cut := bool(job.inputs or job.outputs):
        file = extract_named(file, job.inputs, job.outputs, shapes, registry, static=static)
    notices: tuple[str, ...] = ()
    if traced := traced_batch(file, shapes, registry):
        if traced.wanted:
            shapes = traced.static_shapes(traced.wanted) | dict(shapes)
        else:
            notices = (
                f"The batch is declared dynamic, but the model's constants hold a batch of {traced.size}. "
                "That size is used, and --input-shape changes it.",
            )
        if traced.wanted or static:
            file, traced = with_batch(file, traced), None
    file = sized(file)
    removed = (removed | constants.keys()) - set(_input_names(file))
    kept = {name: shape for name, shape in shapes.items() if name not in removed}
    file = with_slopes_by_channel(file, kept, registry)
    edits = Edits(
        inputs=tuple(_input_names(file)) if is_cut else (),
        outputs=tuple(probe.output_names(file.proto)) if is_cut else (),
        set_inputs=tuple(
            SetInput(name=name, shape=a.shape, value=a.tolist() if a.size <= _MAX_LISTED else None)
            for name, a in constants.items()
        ),
        resized=tuple(resizes),
    )
    return Source(file, uncut, kept, edits if is_cut or constants or resizes else None, traced, notices)


def _input_names(file: ModelFile) -> list[str]:
    return [value.name for value in probe.free_inputs(file.proto)]
