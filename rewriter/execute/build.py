"""--build: parse a model and build its engine with the TensorRT that is installed."""

from collections.abc import Iterator

from rewriter.execute import engine
from rewriter.execute.generation import Generator
from rewriter.frontend.feeds import Feed, InputShapes
from rewriter.frontend.file import ModelFile
from rewriter.results.verification import Build
from rewriter.targets.engine_spec import EngineSpec


def require_tensorrt() -> None:
    engine.tensorrt()


def build(file: ModelFile, input_shapes: InputShapes | None = None, spec: EngineSpec | None = None) -> Build:
    """Builds an engine and returns the outcome, whose summary names the parts of `spec` that were not applied.

    Dynamic dimensions get an optimisation profile from `input_shapes`, or from a guess.
    """
    device = ""
    if spec and spec.dla_core is not None and engine.dla_cores():
        device = " for DLA, as the command would"
    elif spec and spec.dla_core is not None:
        spec, device = engine.on_the_gpu(spec), " for the GPU, since there is no DLA here"
        if spec.cache and engine.is_rtx():
            device += ", and without the cache"
    failures = []
    for feed in _profiles(Generator(file.proto, 0, input_shapes or {})):
        try:
            engine.build_engine(file, feed, spec)
        except engine.BuildError as error:
            failures.append(error)
            if error.stage == "parser":
                break
        else:
            return Build(True, engine.product(), f"{engine.product()} builds an engine{device}.")
    return Build(False, engine.product(), f"{engine.product()}: {failures[0]}", tuple(failures[0].problems))


def _profiles(generator: Generator) -> Iterator[Feed]:
    """Yields a feed for each guess at the dynamic dimensions, since a model may accept only some sizes."""
    guesses = [generator.shapes(batch, length, 0) for batch, length in ((1, 32), (1, 224), (3, 3), (1, 1))]
    return (generator.sample(1, shapes) for index, shapes in enumerate(guesses) if shapes not in guesses[:index])
