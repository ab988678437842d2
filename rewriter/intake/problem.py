"""From a job to the problem that the search solves."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from onnx import helper

from operators.ir import Graph
from operators.ir.graph import clone
from operators.registry import Registry
from rewriter.errors import InputError
from rewriter.execute.accuracy import Metric
from rewriter.execute.metric import OwnMetric
from rewriter.execute.pictures import PictureInput
from rewriter.execute.samples import SampleSets
from rewriter.frontend import probe
from rewriter.frontend.export import to_proto
from rewriter.frontend.feeds import InputShapes
from rewriter.frontend.file import Model, ModelFile
from rewriter.frontend.load import ModelSource, load
from rewriter.frontend.opsets import settle
from rewriter.frontend.prepare import prepare
from rewriter.intake import evidence
from rewriter.intake.frames import GAINS_KEY, Frames, output_fault
from rewriter.intake.given import Given, given_scales
from rewriter.intake.picture_inputs import byte_pictures, picture_inputs
from rewriter.intake.preprocessing import preprocessing_for
from rewriter.intake.samples import load_samples
from rewriter.intake.source import edited
from rewriter.job import Job
from rewriter.job.kinds import METRICS
from rewriter.lower.decisions import Prepared
from rewriter.lower.driver import selection
from rewriter.lower.driver.growth import budget_for
from rewriter.lower.driver.legalise import legalise
from rewriter.lower.driver.policy import Policy
from rewriter.lower.interface.edges import Cut
from rewriter.lower.interface.state import named_states
from rewriter.lower.program import Program
from rewriter.own_operators import registry_with, with_references
from rewriter.progress import progress
from rewriter.results.deployment import Edits
from rewriter.targets import work
from rewriter.targets.dla import DlaTarget
from rewriter.targets.select import buildable, target_of
from rewriter.verify.pair import Pair

_SHORTEST_STREAM = 10


@dataclass(frozen=True)
class Problem:
    prepared: Prepared
    original: Model  # the user's model after the edits, with any Q/DQ nodes still in it
    truth: ModelFile  # what every program must equal: the original, without its Q/DQ nodes under --int8
    quantised: ModelFile | None  # the original, if --int8 removed its Q/DQ nodes
    input_shapes: InputShapes  # as given or pinned
    samples: SampleSets
    given: Given
    frames: Frames | None
    edits: Edits | None
    observed: Collection[str]  # the nodes whose rewrite may rest on a range that the samples showed
    notices: Sequence[str]
    metric: Metric
    pictures: Mapping[str, PictureInput]  # under --standalone, the inputs that a camera can feed

    @property
    def job(self) -> Job:
        return self.prepared.job

    @property
    def may_tune(self) -> bool:
        """Whether INT8 may change the float function. Unless it is told to, it needs samples to test that on."""
        can_be_tested = bool(self.samples.held_out) or len(self.samples.stream) >= _SHORTEST_STREAM
        return self.job.int8 and can_be_tested if self.job.tune is None else self.job.tune

    @cached_property
    def gpu_graph(self) -> Graph:
        """What the GPU alone would run. A node that the parser refuses has no time until it is rewritten."""
        prepared = self.prepared
        graph, parser = prepared.model.graph, prepared.dla.parser if prepared.dla else None
        if parser and any(verdict.status == "refused" for verdict in parser.verdicts(graph).values()):
            with suppress(InputError):  # only DLA's rewrites make this model legal
                return legalise(clone(graph)[0], parser, prepared.policy, parser.opset_for(prepared.model.opset)).graph
        return graph

    def pair(self, program: Program, file: ModelFile) -> Pair:
        """Returns the truth beside one of the program's whole models."""
        io_map = program.io_map
        truth = program.coarse_original if file is program.file else None
        pair = Pair(truth or self.truth, file, states=self.job.states)
        return replace(pair, map_feed=io_map.map_feed, map_outputs=io_map.map_outputs) if io_map else pair


def problem_of(source: ModelSource, job: Job) -> Problem:
    job = buildable(job)
    registry = registry_with(job.operators)
    metric = job.metric if job.metric is None or job.metric in METRICS else OwnMetric(Path(job.metric))
    progress("Loading")
    loaded = with_references(load(source), registry)
    target = target_of(job, str(loaded.proto.producer_name))
    is_dla = isinstance(target, DlaTarget)
    progress("Preparing")
    edit = edited(loaded, job, registry, static=is_dla)
    original = prepare(
        edit.file,
        input_shapes=edit.input_shapes,
        static=is_dla,
        keep_functions=target.keeps_functions,
        registry=registry,
        skip=job.skip,
    )
    only, skip = selection.resolve_only_and_skip(job.only, job.skip, edit.file.proto, original.graph, registry)
    shapes = {**edit.input_shapes, **{x.name: x.dims for x in original.graph.inputs if x.is_static}}
    if traced := edit.traced_batch:
        shapes = traced.static_shapes(traced.size) | shapes
    named_states(original.graph, job.states)  # a wrong name is refused before the samples are read
    frames = None
    if job.deepstream is not None:
        preprocessing = preprocessing_for(edit.file, job, shapes, is_cut=bool(job.inputs))
        frames = Frames.of(original, preprocessing)
        if not job.split:
            _require_batch_first(original, frames.picture.batch, shapes, registry)
        preprocessing.require_known("--deepstream")
    sets, notices, is_guess = load_samples(edit, job, shapes, sum(map(work.operations, original.graph.nodes)))
    feeds = sets.all

    given = given_scales(original, target, job, bool(feeds)) if job.int8 else Given(original)
    model, truth, quantised = given.model, probe.resized(_with_plugin_types(original), shapes), None
    if given.had_qdq:
        truth, quantised = to_proto(model.with_graph(settle(model.graph, model.opset))), truth
    # Pictures that may be normalised wrongly do for a comparison, but show no range that a rewrite could rest on.
    observed = evidence.gather(model.graph, truth, () if is_guess else feeds) if is_dla else set()
    budget = budget_for(model.graph, model.metadata, job.lifts_budget)
    policy = Policy(registry, job.exact, job.all_dla, only, skip, budget, has_samples=bool(feeds) and not is_guess)
    start = Cut(model.graph, model.graph, (), ())
    if frames and frames.gains:
        start = frames.with_gains(model)
        model = model.with_metadata(GAINS_KEY, ",".join(f"{gain:.9g}" for gain in frames.gains))
    pictures = picture_inputs(edit.file, original.graph, job, shapes) if job.standalone else {}
    centred = byte_pictures(pictures if job.app is not None and job.int8 and not job.qdq else {}, feeds)
    states = named_states(model.graph, job.states)
    prepared = Prepared(
        job, target, policy, model, start, states, centred, traced.shapes(traced.size) if traced else {}
    )
    notices = [*notices, *edit.notices, *model.notices, *given.notices]
    return Problem(
        prepared,
        original,
        truth,
        quantised,
        shapes,
        sets,
        given,
        frames,
        edit.edits,
        observed,
        notices,
        metric,
        pictures,
    )


def _require_batch_first(model: Model, batch: int, shapes: InputShapes, registry: Registry) -> None:
    """Raises InputError unless nvinfer can take the outputs. An open batch is pinned to find their shapes."""
    if not all(x.is_static for x in model.graph.inputs):
        model = prepare(model.file, input_shapes=shapes, static=True, keep_functions=False, registry=registry)
    if fault := output_fault(model.graph, batch):
        raise InputError(f"--deepstream: {fault}. Cut before it with --outputs, or export it with the batch first.")


def _with_plugin_types(model: Model) -> ModelFile:
    """Without the types of a plugin's results, nothing behind it could be rounded as a device would."""
    hosted = (node for node in model.graph.nodes if node.source and model.file.host_operator(node.source))
    results = (y for node in hosted for y in node.writes if y.dtype)
    return probe.with_types(model.file, (helper.make_tensor_value_info(y.name, y.dtype, None) for y in results))
