"""Rewrites a model's halves, so that `Dense` layers get lit cells in place of a wide matrix."""

import math
from dataclasses import dataclass, replace
from typing import cast

import keras

from kprep.kernel.cells import Block
from kprep.kernel.ids import REDUCING_MODES
from kprep.layers import PiecewiseLinearEncoding
from kprep.layers.core.base import PreprocessingLayer, plan_of
from kprep.layers.core.layer_calls import OutputSpecs
from kprep.layers.core.tensors import ExactTensor, Symbolic
from kprep.model.cores import make_core, unused_name
from kprep.model.fused_dense import FusedDense
from kprep.model.host_layers import only_moves_values
from kprep.model.packs import CellPack, NumberPack, Piece
from kprep.model.preprocess import Preprocess, core_dtype
from kprep.model.recording import LayerCall, Placeholder, record, symbolic_ends, values_in
from kprep.model.thermometers import Thermometers
from kprep.plan import Apply, Features, Plan
from kprep.plan.features import Unjoined

# Under this many encoded columns, a matrix product takes no longer.
NARROWEST = 128
# Up to so many numbers cross among the cells, as each further input costs a tenth of a step.
_FEW_NUMBERS = 8


def fuse(
    preprocess: Preprocess, core: keras.Model, narrowest: int = 1
) -> tuple[Preprocess, keras.Model]:
    """The fused halves, on the same weights. If nothing fuses, they are the ones given.

    Args:
        narrowest: The fewest encoded columns for which a `Dense` is fused.
    """
    pieces = _encodings_of(preprocess)
    if not pieces or _encoded_width([x for some in pieces.values() for x in some]) < narrowest:
        return preprocess, core
    fused, fused_core = _Fusion(preprocess, core, pieces, narrowest).halves()
    # What also crosses whole needs its thermometers written out on the host.
    as_levels = {piece.source for pack in fused.packs for piece in pack.pieces if piece.bins}
    if not (whole := as_levels.intersection(fused.outputs.values())):
        return fused, fused_core
    for value in whole:
        pieces[value] = [replace(x, piece=replace(x.piece, bins=0)) for x in pieces[value]]
    return _Fusion(preprocess, core, pieces, narrowest).halves()


@dataclass(frozen=True)
class _Part:
    """Some columns of a `Dense` layer's input.

    Attributes:
        is_lit: Whether they are an encoding, and cross as cells. Otherwise they are numbers.
        tensor: The numbers, if they are a tensor of the core and no feature of a table.
    """

    piece: Piece
    is_lit: bool = False
    tensor: Placeholder | None = None

    def placed(self, **changes: int) -> "_Part":
        return replace(self, piece=replace(self.piece, block=replace(self.piece.block, **changes)))


class _Fusion:
    def __init__(
        self,
        preprocess: Preprocess,
        core: keras.Model,
        encodings: dict[Placeholder, list[_Part]],
        narrowest: int,
    ) -> None:
        self._preprocess, self._core, self._narrowest = preprocess, core, narrowest
        self._encodings = {k: x for k, x in encodings.items() if any(part.is_lit for part in x)}
        # With no cells among them, these are written out again whole, for the `Dense` as it is.
        self._unlit = {k: x for k, x in encodings.items() if k not in self._encodings}
        inputs = preprocess.pack(list(preprocess.outputs.values()))
        self._graph = record(core.input, core.output, inputs, self._opens)
        self._makers = {value: step for step in self._graph.steps for value in step.writes}
        self._taken = {step.operation.name for step in self._graph.steps} | set(preprocess.outputs)
        self._crossing = dict(preprocess.outputs)
        self._packs: dict[tuple[Piece, ...], CellPack | NumberPack] = {}
        self._widenings: dict[object, LayerCall] = {}
        self._layers: dict[tuple[object, ...], FusedDense] = {}

    def halves(self) -> tuple[Preprocess, keras.Model]:
        steps = [self._fused(step) or step for step in self._graph.steps]
        if not self._layers and not self._widenings:
            return self._preprocess, self._core
        steps = [*self._widenings.values(), *steps]
        wanted, kept = set(values_in(self._graph.outputs)), []
        for step in reversed(steps):
            if wanted.intersection(step.writes):
                wanted.update(step.reads)
                kept.append(step)
        outputs = {name: value for name, value in self._crossing.items() if value in wanted}
        preprocess = self._preprocess.with_packs(list(self._packs.values()), outputs)
        core = make_core(self._graph, kept[::-1], preprocess, self._taken, self._core.name)
        return preprocess, core

    def _opens(self, operation: keras.Operation, reads: list[Placeholder]) -> bool:
        may_hold_encoding = any(x in self._encodings or len(x.shape) == 2 for x in reads)
        return may_hold_encoding and _only_calls_its_layers(operation, reads)

    def _fused(self, step: LayerCall) -> LayerCall | None:
        dense = step.operation
        # A subclass may do anything with its input.
        if type(dense) is not keras.layers.Dense or "call" in vars(dense) or len(step.reads) != 1:
            return None
        (given,) = step.reads
        if (
            None in given.shape[1:]
            or given.row_sizes[-1] * math.prod(given.row_sizes[:-1]) >= 2**31
        ):
            return None
        parts = self._parts_of(given, dense.compute_dtype)
        for value in (part.tensor for part in parts if part.tensor in self._unlit):
            self._cross_as_levels(value)
        lit = [part for part in parts if part.is_lit]
        steps = given.row_sizes[:-1]
        is_narrow = not lit or _encoded_width(parts) < self._narrowest
        if is_narrow or (steps and not self._is_one_hot(parts)):
            return None
        if any(part.tensor is not None and part.tensor.sparse for part in parts):
            return None
        from_tables = [part for part in parts if not part.is_lit and part.tensor is None]
        tensors = [part for part in parts if part.tensor is not None]
        numbers = tuple(part.piece for part in from_tables)
        if _suit_cells(numbers):
            reads, from_tables = self._cells(tuple(x.piece for x in lit), numbers, given), []
        else:
            reads = self._cells(tuple(x.piece for x in lit), (), given)
            reads.append(self._numbers(numbers, given))
        reads += [part.tensor for part in tensors if part.tensor is not None]
        blocks = [part.piece.block for part in from_tables + tensors]
        spans = tuple((block.start, block.width * block.count) for block in blocks)
        key = (id(dense), spans, steps)
        if key not in self._layers:
            self._layers[key] = FusedDense(dense, spans, steps, name=dense.name)
        return LayerCall(self._layers[key], (reads,), {}, step.outputs)

    def _is_one_hot(self, parts: list[_Part]) -> bool:
        """Only then has each vector of a sequence one slot."""
        source = parts[0].piece.source
        maker = next((step for step in self._preprocess.steps if source in step.writes), None)
        is_alone = len(parts) == 1 and parts[0].piece.name is None and not source.sparse
        return is_alone and getattr(maker and maker.operation, "output_mode", None) == "one_hot"

    def _parts_of(self, value: Placeholder, dtype: str) -> list[_Part]:
        """What a row of `value` is made of, for a layer that computes in `dtype`."""
        if value in self._encodings:
            return self._encodings[value]
        step = self._makers.get(value)
        if step is not None and _only_joins(step, dtype):
            parts, start = [], 0
            for read in step.reads:
                inner = self._parts_of(read, dtype)
                parts += [part.placed(start=part.piece.block.start + start) for part in inner]
                start += math.prod(read.row_sizes)
            # A tensor of the core would have to be reshaped too.
            if all(part.tensor is None or len(part.tensor.shape) == 2 for part in parts):
                return parts
        return [_Part(Piece(value, None, Block(0, math.prod(value.row_sizes))), tensor=value)]

    def _cells(
        self, encodings: tuple[Piece, ...], numbers: tuple[Piece, ...], given: Placeholder
    ) -> list[Placeholder]:
        pieces = encodings + numbers
        if pieces not in self._packs:
            ids = self._new_input("ids", given, None, "int32")
            values = self._new_input("values", given, None, _float_dtype(pieces))
            self._packs[pieces] = CellPack(pieces, ids, values, numbers)
        pack = self._packs[pieces]
        assert isinstance(pack, CellPack)
        return [pack.ids, pack.values]

    def _numbers(self, pieces: tuple[Piece, ...], given: Placeholder) -> Placeholder:
        if pieces not in self._packs:
            width = sum(piece.packed_width for piece in pieces)
            numbers = self._new_input("numbers", given, width, _float_dtype(pieces, exact=True))
            self._packs[pieces] = NumberPack(pieces, numbers)
        pack = self._packs[pieces]
        assert isinstance(pack, NumberPack)
        if not any(piece.bins for piece in pieces):
            return pack.numbers
        if pieces not in self._widenings:
            runs = [(piece.bins, piece.block.width - piece.bins) for piece in pieces]
            layer = Thermometers(
                runs,
                [piece.height for piece in pieces],
                name=unused_name("thermometers", self._taken),
            )
            spec = keras.KerasTensor((given.shape[0], sum(map(sum, runs))), pack.numbers.dtype)
            self._widenings[pieces] = LayerCall(layer, (pack.numbers,), {}, Placeholder.like(spec))
        return self._widenings[pieces].writes[0]

    def _cross_as_levels(self, value: Placeholder) -> None:
        pieces = tuple(part.piece for part in self._unlit[value])
        if value in self._crossing.values() and not value.sparse:
            self._crossing = {name: x for name, x in self._crossing.items() if x is not value}
            self._numbers(pieces, value)
            self._widenings[pieces] = replace(self._widenings[pieces], outputs=value)

    def _new_input(
        self, name: str, like: Placeholder, width: int | None, dtype: str
    ) -> Placeholder:
        value = Placeholder.like(keras.KerasTensor((like.shape[0], width), dtype))
        self._crossing[unused_name(name, self._taken)] = value
        return value


def _encoded_width(parts: list[_Part]) -> int:
    lit = (part.piece.block for part in parts if part.is_lit)
    return sum(block.width * block.count for block in lit) + sum(x.piece.bins for x in parts)


def _suit_cells(numbers: tuple[Piece, ...]) -> bool:
    are_single = all(x.block.width == 1 and x.source.dtype == "float32" for x in numbers)
    return are_single and len(numbers) <= _FEW_NUMBERS


def _float_dtype(pieces: tuple[Piece, ...], exact: bool = False) -> str:
    """With `exact`, the dtype that the pieces share, so that they are rounded as in the matrix."""
    dtypes = {core_dtype(piece.source.dtype) for piece in pieces}
    if exact and len(dtypes) == 1:
        return dtypes.pop()
    return "float64" if "float64" in dtypes else "float32"


def _encodings_of(preprocess: Preprocess) -> dict[Placeholder, list[_Part]]:
    """The parts of each of the host's outputs that holds an encoding."""
    read_on_host = {value for step in preprocess.steps for value in step.reads}
    found: dict[Placeholder, list[_Part]] = {}
    for step in preprocess.steps:
        if isinstance(step.operation, PreprocessingLayer) and read_on_host.isdisjoint(step.writes):
            found |= _results_of(step)
    return {
        value: parts
        for value, parts in found.items()
        if value in preprocess.outputs.values() and _encoded_width(parts)
    }


def _results_of(step: LayerCall) -> dict[Placeholder, list[_Part]]:
    def whole(value: Placeholder, is_lit: bool, plan: Plan, name: str | None) -> list[_Part]:
        if len(value.shape) < 2 or None in value.shape[1:]:
            return []
        block = Block(0, value.row_sizes[-1], math.prod(value.row_sizes[:-1]))
        return [_Part(_piece_of(plan, value, None, block, name), is_lit)]

    plan = plan_of(step.operation)
    if not isinstance(plan, Features):
        return {value: whole(value, _gives_cells(plan), plan, None) for value in step.writes}
    is_lit = {x.name: bool(x.encoding) or _gives_cells(x.plan) for x in plan.outputs}
    plans = {x.name: x.plan for x in plan.outputs}
    if not plan.is_joined:
        outputs = cast("dict[str, Placeholder]", step.outputs)
        return {x: whole(x, is_lit[name], plans[name], name) for name, x in outputs.items()}
    inputs = step.input_from({x: ExactTensor(x.shape, x.dtype) for x in step.reads})
    (value,), parts, start = step.writes, [], 0
    specs: dict[str, Symbolic] = cast(Unjoined, plan.apart().run(inputs, OutputSpecs())).parts
    for name, spec in specs.items():
        piece = _piece_of(plans[name], value, name, Block(start, spec.shape[1]), name)
        parts.append(_Part(piece, is_lit[name]))
        start += spec.shape[1]
    return {value: parts}


def _piece_of(
    plan: Plan, source: Placeholder, part: str | None, block: Block, feature: str | None
) -> Piece:
    bins = _bins_of(plan, source)
    height = cast(PiecewiseLinearEncoding, plan.flattened()[-1].layer).height if bins else 1.0
    return Piece(source, part, block, bins, feature, height)


def _bins_of(plan: Plan, result: Placeholder) -> int:
    """Those of a piecewise-linear encoding that may cross as its levels, or else 0."""
    *earlier, layer = (one.layer for one in plan.flattened())
    if type(layer) is not PiecewiseLinearEncoding or layer in earlier or len(result.shape) != 2:
        return 0
    # 16 bits could round the number of full bins.
    bins = layer.width - (layer.missing == "flag")
    return bins if bins > 2 and "16" not in layer.output_dtype + result.dtype else 0


def _gives_cells(plan: Plan) -> bool:
    """Whether it declares encoded ids. Either answer is safe: any result can take either form."""
    last = plan.flattened()[-1]
    is_encoded = getattr(last.layer, "output_mode", None) in ("one_hot", *REDUCING_MODES)
    return (isinstance(last, Apply) and is_encoded) or bool(getattr(last.layer, "sparse", False))


def _only_joins(step: LayerCall, dtype: str) -> bool:
    """Whether it lays its inputs' rows end to end, and rounds no more than a cast to `dtype`."""
    operation, reads = step.operation, step.reads
    if len(step.writes) != 1 or getattr(operation, "activity_regularizer", None) is not None:
        return False
    (result,) = step.writes
    exact = ("float64", dtype) if dtype == "float64" else ("float64", "float32", dtype)
    if result.dtype not in exact and any(x.dtype != result.dtype for x in reads):
        return False
    if len(result.shape) != 2 or any(None in x.shape[1:] for x in reads):
        return False
    kind = None if isinstance(operation, keras.layers.Layer) else type(operation).__name__
    if kind == "Concatenate":
        return bool(operation.axis % 2)
    return kind == "Cast" or only_moves_values(step)


def _only_calls_its_layers(operation: keras.Operation, reads: list[Placeholder]) -> bool:
    """Whether it is a nested model that adds nothing to its layers, not even a cast."""
    is_stock = type(operation).__module__.startswith("keras.") and "call" not in vars(operation)
    if not is_stock or getattr(operation, "activity_regularizer", None) is not None:
        return False
    ends = symbolic_ends(operation)
    if ends is None:
        return False
    given = [(x.dtype, x.shape[1:]) for x in reads]
    return given == [(x.dtype, x.shape[1:]) for x in keras.tree.flatten(ends[0])]
