"""Reads --load-inputs for the edited model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rewriter.errors import InputError
from rewriter.execute.backend import RunError
from rewriter.execute.inputs import load_inputs, may_hold_pictures, notices_of, rests_on_a_guess
from rewriter.execute.pictures import Preprocessing
from rewriter.execute.recordings import NoAudioError, Recordings
from rewriter.execute.runners import open_runner
from rewriter.execute.samples import RefusedSamplesError, SampleSets, mapped
from rewriter.frontend import probe
from rewriter.frontend.edit.set_inputs import with_constants
from rewriter.frontend.feeds import Feed, InputShapes, InputSource
from rewriter.frontend.file import ModelFile
from rewriter.intake.preprocessing import preprocessing_for
from rewriter.intake.source import Source
from rewriter.intake.stream import streamed, zero_states
from rewriter.job import Job


class Loaded(NamedTuple):
    sets: SampleSets
    notices: Sequence[str] = ()
    is_guess: bool = False  # they are pictures, and nothing says how the model wants them normalised


class _Read(NamedTuple):
    feeds: Sequence[Feed]
    notices: Sequence[str]
    is_guess: bool
    starts: frozenset[int] = frozenset()  # the first sample of each recording


def load_samples(source: Source, job: Job, shapes: InputShapes, work: int) -> Loaded:
    """Returns the samples. Missing --inputs tensors or states are computed with the model, whose `work` is given."""
    Preprocessing.of(job)  # wrong values are refused even if there are no pictures
    if job.load_inputs is None:
        return Loaded(SampleSets.of(()))
    feeds, notices, is_guess, starts = _read(job.load_inputs, source, job, shapes)
    if is_guess:
        notices = [*notices, "Without --mean and --std, the pictures were not used for rewrites that need a range."]
    if not job.states:
        return Loaded(SampleSets.of(feeds, searched=bool(job.tune or job.max_error)), notices, is_guess)
    start = "the first one's state" if set(job.states.values()) <= feeds[0].keys() else "zeros"
    notice = f"The samples were run in order, as one stream that starts from {start}."
    if starts:
        notice = "Each recording was run as one stream that starts from zeros."
    sets = SampleSets.of_stream(*streamed(source.file, feeds, job.states, shapes, starts), work)
    return Loaded(sets, [*notices, notice], is_guess)


def _read(given: InputSource, source: Source, job: Job, shapes: InputShapes) -> _Read:
    def read(file: ModelFile, *, is_cut: bool) -> _Read:
        steps = preprocessing_for(file, job, sizes, is_cut=is_cut) if has_pictures else Preprocessing.of(job)
        feeds = load_inputs(given, file, sizes, steps)
        starts = feeds.starts if isinstance(feeds, Recordings) else frozenset()
        return _Read(feeds, notices_of(feeds, steps), rests_on_a_guess(feeds, steps), starts)

    has_pictures, sizes = may_hold_pictures(given), shapes
    try:
        return read(source.file, is_cut=bool(job.inputs))
    except InputError as error:
        try:
            if job.inputs:
                sizes = {**job.input_shapes, **shapes}
                return _at_the_cut(read(source.uncut, is_cut=False), source, sizes)
            if job.states and not isinstance(error, RefusedSamplesError):
                return read(with_constants(source.file, zero_states(source.file, job.states, shapes)), is_cut=False)
        except (RefusedSamplesError, NoAudioError):
            raise
        except (InputError, RunError):
            pass  # the samples do not fit that way either, so the first error stands
        raise


def _at_the_cut(whole: _Read, source: Source, shapes: InputShapes) -> _Read:
    names, feeds = [value.name for value in probe.free_inputs(source.file.proto)], whole.feeds
    front = open_runner(probe.cut(source.uncut, [name for name in names if name not in feeds[0]]))

    def at_the_cut(feed: Feed) -> Feed:
        values = feed | front.infer(feed)
        return {name: values[name] for name in names}

    if any(np.shape(value) != tuple(shapes.get(name, np.shape(value))) for name, value in at_the_cut(feeds[0]).items()):
        raise RunError("the samples have other sizes at the cut")
    notice = "The samples are the whole model's, so they were run up to --inputs."
    return _Read(mapped(feeds, at_the_cut), [*whole.notices, notice], whole.is_guess, whole.starts)
