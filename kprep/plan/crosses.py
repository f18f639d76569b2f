"""Runs a table's crosses together in tf.data, where a batch's time goes by the number of ops."""

from collections.abc import Mapping
from typing import cast

from kprep.columns import Column
from kprep.kernel.cross import cross_together, is_one_id_a_row
from kprep.kernel.encode import Ids
from kprep.kernel.ops import in_tf_data, to_engine
from kprep.plan.features import Features, Output
from kprep.plan.steps import Apply, Declared, Value


def run_together(table: Features, results: Mapping[str, Value]) -> dict[str, Column | Ids]:
    """The results, by name, of those crosses whose features gave one id a row."""
    alike: dict[tuple[int, int], list[tuple[Output, list[Column]]]] = {}
    for output in table.outputs if in_tf_data() else ():
        # An embedded cross is a chain, which goes on from the bins.
        if not output.sources or not isinstance(output.plan, Apply):
            continue
        sources = [results[name] for name in output.sources]
        ids = [x for x in sources if isinstance(x, Ids) and x.encoding.mode == "int"]
        columns = [to_engine(x.encoded()) for x in ids]
        if len(ids) == len(sources) and all(map(is_one_id_a_row, columns)):
            alike.setdefault((len(columns), table.num_ids(output)), []).append((output, columns))
    crossed = {}
    for (_, num_bins), crosses in alike.items():
        all_bins = cross_together([columns for _, columns in crosses], num_bins, table.owner)
        for (output, _), bins in zip(crosses, all_bins, strict=True):
            layer = cast(Declared, output.layer)
            crossed[output.name] = layer.as_output(Column(bins, layer.owner))
    return crossed
