"""Runs a table's crosses together in tf.data, where a batch's time goes by the number of ops."""

from collections.abc import Mapping, Sequence
from typing import Protocol, cast

from kprep.columns import Column
from kprep.kernel.cross import cross_together, is_one_id_a_row
from kprep.kernel.encode import Ids
from kprep.kernel.ops import in_tf_data, to_engine
from kprep.plan.features import Output
from kprep.plan.steps import Value


class _Crossing(Protocol):
    owner: str
    num_ids: int

    def as_output(self, result: Column) -> Ids: ...


def run_together(
    outputs: Sequence[Output], results: Mapping[str, Value], owner: str
) -> dict[str, Ids]:
    """The results, by name, of those crosses whose features gave one id a row."""
    alike: dict[tuple[int, int], list[tuple[Output, list[Column]]]] = {}
    for output in outputs if in_tf_data() else ():
        sources = [results[name] for name in output.sources]
        bare = [x for x in sources if type(x) is Ids and x.encoding.mode == "int"]
        if sources and len(bare) == len(sources):
            columns = [to_engine(x.encoded()) for x in bare]
            if all(map(is_one_id_a_row, columns)):
                num_bins = cast(_Crossing, output.layer).num_ids
                alike.setdefault((len(columns), num_bins), []).append((output, columns))
    crossed = {}
    for (_, num_bins), crosses in alike.items():
        all_ids = cross_together([columns for _, columns in crosses], num_bins, owner)
        for (output, _), ids in zip(crosses, all_ids, strict=True):
            layer = cast(_Crossing, output.layer)
            crossed[output.name] = layer.as_output(Column(ids, layer.owner))
    return crossed
