"""Predicts how a target handles a model, both the user's original file and the rewritten result."""

from operators.registry import Registry
from rewriter.frontend.file import Model
from rewriter.frontend.prepare import as_stored
from rewriter.lower.int8.precision import timed
from rewriter.lower.program import Program
from rewriter.report import findings
from rewriter.report.findings import Assessment
from rewriter.targets import work
from rewriter.targets.dla import DlaTarget
from rewriter.targets.placement import place, place_parsed, unparsed
from rewriter.targets.select import Target
from rewriter.targets.verdict import Verdict

_OUTDATED = Verdict("refused", "broadcasting as before opset 7 is not supported")


def assess_original(prepared: Model, target: Target, registry: Registry) -> Assessment:
    """Returns the original's assessment. The parser folds and prunes nothing, so the file's own nodes are judged."""
    graph, parser = prepared.graph, target.parser if isinstance(target, DlaTarget) else target
    objections = {}
    if not _is_as_stored(prepared):
        verdicts = parser.verdicts(as_stored(prepared.file, registry))
        objections = {node: verdict for node, verdict in verdicts.items() if verdict.status == "refused"}
    present = {(node.label, node.op): node for node in graph.nodes}
    refused = {
        present[key]: verdict for node, verdict in objections.items() if (key := (node.label, node.op)) in present
    }
    refused |= {node: _OUTDATED for node in graph.nodes if node.label in prepared.file.outdated}
    folded = {node: verdict for node, verdict in objections.items() if (node.label, node.op) not in present}
    if isinstance(target, DlaTarget):
        refused = unparsed(parser.verdicts(graph) | refused, target)
        placement = place(graph, target.for_file(prepared.opset), pin=False, refused=refused)
        all_work = work.operations_on(placement.device, "gpu", "dla")
        assessment = findings.assess_dla(
            placement, timed(graph, placement, target), all_work, work.operations_on(placement.device, "gpu")
        )
    else:
        assessment = findings.assess_parser(parser.verdicts(graph) | refused)
    return findings.with_folded(assessment, folded)


def assess_program(program: Program, before: Assessment) -> tuple[Assessment, Assessment]:
    """Returns the assessments of the whole program and of its core, which are the same unless it is split."""
    if not (program.placement and program.timed and (dla := program.prepared.dla)):
        whole = findings.assess_parser(program.prepared.target.verdicts(program.graph))
        return whole, whole
    all_work = before.work + _work_added_for_the_parser(program, before)
    core = findings.assess_dla(program.placement, program.timed, all_work, program.gpu_work)
    if not program.outside:
        return core, core
    placement = place_parsed(program.graph, dla)
    estimate = timed(program.graph, placement, dla, program.in_fp16)
    return findings.assess_dla(placement, estimate, all_work, program.gpu_work), core


def _work_added_for_the_parser(program: Program, before: Assessment) -> int:
    """Returns how much more the GPU computes for the nodes that the parser refused, as a DFT that is now a MatMul."""
    if not (before.placement and program.placement):
        return 0
    added = {node.label: -work.operations(node) for node in before.placement.unparsed}
    for node in (*program.placement.on("gpu"), *program.outside):
        if node.source_label in added:
            added[node.source_label] += work.operations(node)
    return sum(max(amount, 0) for amount in added.values())


def _is_as_stored(prepared: Model) -> bool:
    """Returns whether preparing left every node and every input's shape as the file has them."""
    stored, nodes = prepared.file.proto.graph, prepared.graph.nodes
    same_nodes = len(nodes) == sum(node.op_type != "Constant" for node in stored.node)
    is_plain = not any(node.subgraphs or node.members or any(x.folded for x in node.inputs) for node in nodes)
    is_plain &= all(node.source for node in nodes) and not any(y.is_constant for y in prepared.graph.outputs)
    has_branches = any(node.op_type == "If" for node in stored.node)
    return same_nodes and is_plain and not (prepared.pinned or has_branches or prepared.file.proto.functions)
