"""Verifies a model with TopK or NMS in two halves, since near-ties reorder everything downstream."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from onnx import helper

from rewriter.execute.backend import RunError
from rewriter.execute.runners import open_runner
from rewriter.frontend import probe
from rewriter.frontend.feeds import Feed
from rewriter.phrases import counted
from rewriter.results.verification import Comparison
from rewriter.verify.pair import Pair
from rewriter.verify.trial import Trial

_RANKS = ("TopK", "NonMaxSuppression")


def verify_in_halves(trial: Trial, whole: Comparison) -> Comparison:
    """Compares the inputs of TopK or NMS, then the rest on identical inputs. Falls back to the result `whole`."""
    pair = trial.pair
    if pair.map_feed or not (found := _frontier(pair)) or not set(trial.unsettled) <= found.behind:
        return whole
    names = found.frontier
    front = Pair(probe.cut(pair.truth, names), probe.cut(pair.candidate, names), inner=True)
    first = trial.again(front).run()
    if not first.passed:
        return first if first.status == "failed" else whole
    with suppress(RunError):
        values, types = open_runner(front.truth), probe.value_types(pair.candidate.proto)
        if not all(name in types for name in names):
            return whole
        dtypes = {name: helper.tensor_dtype_to_np_dtype(types[name].tensor_type.elem_type) for name in names}

        def with_frontier(feed: Feed) -> Feed:
            return feed | {name: array.astype(dtypes[name]) for name, array in values.infer(feed).items()}

        back = Pair(pair.truth, probe.fed(pair.candidate, {name: types[name] for name in names}), with_frontier)
        second = trial.again(back).run()
        if second.passed and list(trial.backends) == [None]:
            summary = (
                f"Verified in two halves on ort-cpu, {counted(first.samples, 'sample')}, because near-ties change the "
                f"order at {found.node}. The largest error is {first.largest_error:.1e} up to that node, and "
                f"{second.largest_error:.1e} from there on, given the original's values."
            )
            return replace(second, summary=summary)
    return replace(whole, summary=f"{whole.summary} The inputs of {found.node} agree to {first.largest_error:.1e}.")


class _Ranking(NamedTuple):
    node: str
    behind: set[str]  # the tensors that depend on it
    frontier: list[str]  # the other computed tensors that those depend on, under names that both models have


def _frontier(pair: Pair) -> _Ranking | None:
    truth, candidate = pair.truth.proto, pair.candidate.proto
    ranks = [node for node in truth.graph.node if node.op_type in _RANKS]
    behind = set(probe.downstream(truth.graph.node, (name for node in ranks for name in node.output)))
    live, shared = set(probe.computed(truth)), set(probe.computed(candidate))
    wanted = {x for node in truth.graph.node if not behind.isdisjoint(node.output) for x in probe.reads(node)} - behind
    for node in reversed(truth.graph.node):  # if the rewritten model lacks a tensor, use its producer's inputs
        if any(y in wanted and y in live and y not in shared for y in node.output):
            wanted.update(probe.reads(node))
    frontier = [name for name in probe.computed(truth) if name in wanted and name in shared]
    return _Ranking(f"{ranks[0].op_type} {probe.label(ranks[0])}", behind, frontier) if frontier else None
