"""Strings to their characters' code points, and back."""

from typing import cast

import numpy as np

from kprep.columns import Array
from kprep.columns.strings import object_array
from kprep.kernel.characters import PointTable
from kprep.kernel.layout import splits_from
from kprep.onnx.exporting.hashes import SplitStrings
from kprep.onnx.exporting.loops import loop
from kprep.onnx.exporting.tensor import GraphTensor


def _split(strings: GraphTensor) -> tuple[SplitStrings, GraphTensor]:
    """The characters and their code points, with a spare one last."""
    ops = strings.ops
    if ops.graph.standard_only:
        raise ValueError(
            "it reads characters, and no standard operator gives those. Leave out "
            "standard_only=True."
        )
    # The tokenizer needs a row and a character.
    split = SplitStrings(ops.concat([ops.reshape(strings, [-1]), ["."]], 0))
    utf8 = split.utf8.cast(np.int64)
    # The first byte starts with the width, and each other holds six bits.
    points = utf8 & ops.gather(np.array([0, 0x7F, 0x1F, 0x0F, 0x07]), split.widths)
    for place in range(1, 4):
        more = points * 64 + (utf8 // 256**place & 0x3F)
        points = ops.where(split.widths > place, more, points)
    return split, points


def code_points(strings: GraphTensor) -> tuple[GraphTensor, GraphTensor]:
    split, points = _split(strings)
    return points[:-1], cast(GraphTensor, splits_from(split.counts[:-1]))


def spelled(
    points: GraphTensor, splits: GraphTensor, source: GraphTensor, origins: Array, added: np.ndarray
) -> GraphTensor:
    """No operator makes a character from a number, so each is copied or taken from a list."""
    ops = points.ops
    split, source_points = _split(source)
    added = np.unique(added).tolist()
    numbers = PointTable({point: n for n, point in enumerate(added, 1)}, 0)[points]
    listed = ops.gather(object_array(["", *map(chr, added)]), numbers)
    is_copy = ops.gather(source_points, origins) == points
    characters = ops.where(is_copy, ops.gather(split.characters, origins), listed)
    characters = ops.concat([[""], characters], 0)
    # A spare string goes last, as the string operators need a row.
    starts, ends = splits, ops.concat([splits[1:], [0]], 0)

    def append(index: Array, strings: GraphTensor) -> list[GraphTensor]:
        places = starts + index
        return [strings + ops.gather(characters, ops.where(places < ends, places + 1, 0))]

    empty = ops.gather(characters, ops.zeros_like(starts))
    return loop(ops.longest(ends - starts), [empty], append)[0][:-1]
