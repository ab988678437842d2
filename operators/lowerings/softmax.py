"""The two normalising layers that DLA has."""

from collections.abc import Iterator

from operators.base import Case, Limits, Node, require
from operators.lowerings.lowering import Lowering
from operators.views import moves
from operators.views.frame import frame_for
from operators.views.layers import Layers
from operators.views.layout import C, H, W
from operators.views.realise import realise
from operators.views.value import Value

_FEW_GROUPS = 8  # up to here, a Softmax for each group of channels spares a Shuffle


class Softmax(Lowering):
    """Softmax of rank 4, with its axis alone on C, H or W"""

    def generate(self) -> Iterator[Case]:
        for axis in range(3):
            yield Case([(3, 4, 5)], axis=axis)
        yield Case([(2, 8192)])
        yield Case([(1, 2, 3, 4, 5)], axis=2)
        yield Case([(1, 6, 4, 5)], axis=1).at_opset(11)
        yield Case([(1, 20, 1025)]).declined("1025")
        yield Case([(2, 7)]).using(target="dla-xavier").declined("Softmax")

    def screen(self, node: Node, limits: Limits) -> None:
        require(limits.softmax, "this DLA has no Softmax layer")

    def reconstruct(self, node: Node, layers: Layers) -> Value:
        axis = node.axis()
        return moves.by_pieces(layers, [layers.value(node.inputs[0])], lambda x: _softmax(layers, x, axis), keep=axis)


def _softmax(layers: Layers, value: Value, axis: int) -> Value:
    x = moves.whole(layers, value)
    homes, beside = x.layout.homes(axis), sorted(x.layout.axes_on(C) - {axis})
    if x.on_dla and homes == {C} and len(beside) == 1 and x.layout.homes(beside[0]) == {C}:
        count = x.shape[beside[0]]
        if count <= _FEW_GROUPS:
            groups = (moves.take(layers, x, beside[0], range(k, k + 1)) for k in range(count))
            return moves.join(layers, [_softmax(layers, group, axis) for group in groups], beside[0])
    home = next((home for home in (H, W) if x.on_dla and homes == {home}), C)
    frame = frame_for(layers, x, {axis: home}, [home])
    tensor, channels = moves.store(layers, x, frame)
    return frame.view(layers.add("Softmax", tensor, axis=home), channels)


class LRN(Lowering):
    """LRN of rank 4, with the channels in order on C"""

    def generate(self) -> Iterator[Case]:
        yield Case.graph("""(float[1,4,3,4] x) => (float[1,4,3,4] y) {
            pairs = Constant<value_ints=[1,2,2,12]>()  image = Constant<value_ints=[1,4,3,4]>()
            r = Reshape(x, pairs)  t = Transpose<perm=[0,2,1,3]>(r)  s = Reshape(t, image)  y = LRN<size=3>(s) }""")
        yield Case([(1, 12, 4, 5)], size=11).declined("11")

    def reconstruct(self, node: Node, layers: Layers) -> Value:
        x = moves.whole(layers, layers.value(node.inputs[0]))
        require(len(x.shape) > 1, "it has no channels")
        frame = frame_for(layers, x, {1: C}, [C])
        return frame.view(layers.add("LRN", realise(layers, moves.enter(layers, x, frame)), **node.attrs))
