"""`rewrite` and `check`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from onnx import ModelProto

from rewriter.model.export import to_proto
from rewriter.model.save import save
from rewriter.pipeline import Request, StrPath, plan
from rewriter.results import Report
from rewriter.targets.select import select_target


def rewrite(
    model: StrPath | ModelProto,
    output: StrPath | None = None,
    *,
    target: str = "dla-orin",
    trt_version: str | None = None,
    jetpack: str | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    exact: bool = False,
    all_dla: bool = False,
    only: Iterable[str] = (),
    skip: Iterable[str] = (),
    load_inputs: object = None,
    verify: bool = True,
) -> Report:
    request = Request(
        source=model,
        target=select_target(target, trt_version, jetpack),
        version_assumed=not (trt_version or jetpack),
        input_shapes=input_shapes or {},
        exact=exact,
        all_dla=all_dla,
        only=only,
        skip=skip,
    )
    planned = plan(request, "rewrite")
    result = to_proto(planned.model)
    if output is not None:
        save(result, Path(output))
    return replace(planned.report, model=result.proto, output=output and str(output))
