"""Gives a graph's inputs the shapes of --input-shape."""

from collections.abc import Mapping, Sequence
from numbers import Integral

from operators.ir import Graph, Tensor
from operators.ir.graph import Dim
from rewriter.errors import InputError
from rewriter.frontend.names import unknown_name

_LARGEST = 2**31 - 1  # TensorRT's limit for a dimension


def pin(graph: Graph, shapes: Mapping[str, Sequence[int]], *, static: bool) -> list[str]:
    """Sets the inputs' shapes in place, and returns notices. With `static`, no dimension may stay dynamic."""
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    _forget_shared_placeholders(graph)
    sizes: dict[Dim, int] = {}  # the size of each named dimension
    for name, shape in shapes.items():
        if name not in inputs:
            raise unknown_name("--input-shape", name, "an input", inputs)
        _check_fit(tensor := inputs[name], shape)
        sizes |= {dim: int(size) for dim, size in zip(tensor.shape or (), shape, strict=False) if isinstance(dim, str)}
        tensor.shape = tuple(map(int, shape))

    pinned: dict[str, list[str]] = {}
    still_open = [tensor for tensor in graph.inputs if static and tensor.dtype and not tensor.is_static]
    for tensor in still_open:
        if tensor.shape and isinstance(tensor.shape[0], str):
            sizes.setdefault(tensor.shape[0], 1)
    for tensor in still_open:
        before = tensor.shape
        if before is not None:
            tensor.shape = tuple(1 if (i, dim) == (0, None) else sizes.get(dim, dim) for i, dim in enumerate(before))
        if not tensor.is_static:
            example = "x".join(str(d) if isinstance(d, int) else "SIZE" for d in tensor.shape or (1, 3, None, None))
            raise InputError(
                f"input {tensor.name!r} has the dynamic shape {_text(before)}, and DLA needs a static one; "
                f"give it with --input-shape {repr(tensor.name)[1:-1]}:{example}"
            )
        pinned.setdefault(f"from {_text(before)} to {_text(tensor.shape)}", []).append(repr(tensor.name))
    if sizes:
        for tensor in (tensor for node in graph.walk() for tensor in node.writes if tensor.shape):
            tensor.shape = tuple(sizes.get(dim, dim) for dim in tensor.shape or ())
    said = "; ".join(f"{', '.join(names)} {change}" for change, names in pinned.items())
    return [f"DLA needs static shapes, so these were chosen: {said}. --input-shape chooses others."] if said else []


def _forget_shared_placeholders(graph: Graph) -> None:
    """Drops a dimension name that an input uses for the batch and another axis: in [n, 3, n, n] it means "any"."""
    shapes = [x.shape for x in graph.inputs if x.shape]
    if placeholders := {shape[0] for shape in shapes if isinstance(shape[0], str) and shape[0] in shape[1:]}:
        for tensor in (*graph.inputs, *(y for node in graph.walk() for y in node.writes)):
            tensor.shape = tensor.shape and tuple(None if dim in placeholders else dim for dim in tensor.shape)


def _check_fit(tensor: Tensor, shape: Sequence[int]) -> None:
    subject = f"--input-shape {_text(tuple(shape))} for {tensor.name!r}"
    if not tensor.dtype:
        raise InputError(f"{subject} cannot apply, since that input is not a tensor; leave it out")
    declared = (None,) * len(shape) if tensor.shape is None else tensor.shape
    if len(shape) != len(declared):
        raise InputError(
            f"{subject} has rank {len(shape)}, but the input is {_text(declared)}; give {len(declared)} sizes"
        )
    for size, dim in zip(shape, declared, strict=True):
        if isinstance(dim, int) and size != dim:
            raise InputError(
                f"{subject} does not fit its shape {_text(declared)}; only dynamic dimensions can be chosen here"
            )
        if size != dim and not (isinstance(size, Integral) and 1 <= size <= _LARGEST):
            raise InputError(f"{subject} has the size {size!r}; give whole numbers from 1 to {_LARGEST:,}")


def _text(shape: tuple[Dim, ...] | None) -> str:
    return "[...]" if shape is None else f"[{', '.join('?' if d is None else repr(d).strip(chr(39)) for d in shape)}]"
