"""Runs a `FeatureSpace` that has embeddings: its parts on the host, and then its tables."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import keras
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kprep.kernel.ops import ops_for
from kprep.layers.core import stored
from kprep.layers.core.layer_calls import FeatureCalls
from kprep.layers.core.tensors import BACKEND, deliver, is_symbolic, unlinked
from kprep.layers.embedding.feature_layers import FeatureIds, FeatureTable
from kprep.layers.embedding.masked import Masked
from kprep.layers.embedding.options import EmbeddingOptions
from kprep.layers.feature_space.features import LIST_MODES, Cross, Feature
from kprep.layers.feature_space.parts import SpacePart
from kprep.layers.feature_space.shared_tables import check_alike, table_of
from kprep.layers.pipeline import Pipeline
from kprep.layers.vocabulary.lookup import LookupLayer
from kprep.plan import ON_COLUMNS, Chain, Executor, Opaque, Output, Plan, Value
from kprep.shims import Tensor, to_column

# A million ids then take 256 MB, and as much again for each of an optimizer's moments.
_WIDEST_DEFAULT = 64


@dataclass
class Embedded:
    """One feature or cross that has a table.

    Attributes:
        source: The layer that gives its ids.
        is_list: Whether a row may have any number of them.
        label: How errors name it.
    """

    options: EmbeddingOptions
    table: FeatureTable
    source: keras.Layer
    is_list: bool
    is_set: bool
    label: str

    @property
    def combiner(self) -> str | None:
        return None if self.options.history else self.options.combiner

    def to_grid(self, to_ids: Sequence[Plan]) -> Chain:
        """The plan of its grid, from the steps that give its ids."""
        rows, is_hashed = self.table.input_dim, self.options.hashes > 1
        grid = FeatureIds(self.source, rows, self.options, self.is_list, self.is_set, self.label)
        plans = {id(x.layer): x for x in (*to_ids[: -1 if is_hashed else None], grid.plan)}
        pipeline = Pipeline([x.layer for x in plans.values()])
        # Now, as torch.compile cannot follow Keras through a first call that builds it.
        pipeline.build(None)
        return Chain(pipeline, lambda layer: plans[id(layer)])


class Embeddings:
    """A plain object, so that Keras sees the tables only where the space itself holds them.

    Attributes:
        features: By name, the features and crosses that are embedded.
        tables: By name, their tables.
        parts: A layer for each embedding's ids, and for each run of the other outputs.
        plan: The whole space, to any plan that holds it. Weights stay out of plans.
    """

    def __init__(self, space: keras.Layer) -> None:
        self._space = space
        self.features: dict[str, Embedded] = {}
        self.tables: dict[str, FeatureTable] = {}
        self.parts: list[SpacePart] = []
        self._dims: dict[str, int] = {}
        self._readers: dict[str, Output] = {}
        described = {**space.features, **space.crosses_by_name}
        for output in space.plan.outputs:
            if (options := described[output.name].embedding) is not None:
                self._add(output, options, described)
        self.plan = Opaque(space, self._on_columns, is_ours=False) if self.features else None
        self.has_history = any(one.options.history for one in self.features.values())
        self._masked = Masked() if self.has_history else None
        if self.features and space.output_mode == "concat" and (space.sparse or self.has_history):
            what = "a history, which is a sequence," if self.has_history else "dense embeddings"
            raise ValueError(
                f"{space.owner} cannot join {what} into one {'sparse ' * space.sparse}matrix. "
                'Give it output_mode="dict".'
            )

    def _add(
        self, output: Output, options: EmbeddingOptions, described: Mapping[str, Feature | Cross]
    ) -> None:
        space, name = self._space, output.name
        key, source = table_of(name, described[name]), output.plan.flattened()[-1].layer
        first = self._readers.setdefault(key, output).name
        if first == name:
            layer_name = f"{space.name}_{key}".replace("/", "_")
            self.tables[key] = FeatureTable(options.hashes, name=layer_name, dtype=space.dtype)
            self.tables[key].owner = f"{space.owner}, table {key!r},"
        else:
            refusal = f"{space.owner} cannot give {first!r} and {name!r} one table"
            check_alike(self.features[first].source, source, refusal)
            if options.hashes != self.features[first].options.hashes:
                raise ValueError(f"{refusal}, as they differ in hashes. Give both the same.")
        if options.dim is not None and self._dims.setdefault(key, options.dim) != options.dim:
            raise ValueError(
                f"{space.owner} got dim={self._dims[key]} and dim={options.dim} for the table "
                f"{key!r}. Give it one."
            )
        is_list = any(
            one.output_mode in LIST_MODES or None in getattr(one, "shape", ())
            for one in map(described.__getitem__, (name, *output.sources))
        )
        is_set = is_list and described[name].output_mode != "count"
        label = f"{space.owner}, feature {name!r},"
        self.features[name] = Embedded(options, self.tables[key], source, is_list, is_set, label)

    def vocabularies(self) -> dict[str, pa.Array]:
        """By table, the tokens that its rows belong to now."""
        sources = {key: self.features[one.name].source for key, one in self._readers.items()}
        return {
            key: source.table.tokens
            for key, source in sources.items()
            if isinstance(source, LookupLayer) and self.tables[key].built
        }

    def settle(self, before: Mapping[str, pa.Array] | None = None) -> None:
        """Sizes the tables and makes the parts, once the number of ids is known.

        Args:
            before: The `vocabularies` ahead of a new `adapt`. Their tokens keep their rows.
        """
        if not self.features:
            return
        space, whole = self._space, self._space.plan
        # The space makes its plan anew once it has learned its columns' dtypes.
        by_name = {output.name: output for output in whole.outputs}
        self._readers = {key: by_name[one.name] for key, one in self._readers.items()}
        for key, table in self.tables.items():
            rows = whole.num_ids(self._readers[key])
            usual = min(round(1.6 * rows**0.56), _WIDEST_DEFAULT)
            old_rows = table.embeddings.numpy() if before and key in before else None
            table.resize(rows, self._dims.get(key, usual))
            if before and old_rows is not None and old_rows.shape[1] == table.output_dim:
                _carry_over(old_rows, before[key], self.named(key))
        self.parts = []
        for name, run in itertools.groupby(whole.outputs, self._name_if_embedded):
            outputs, number = list(run), len(self.parts)
            if name is None:
                how = (outputs, whole.is_joined, number, f"{space.name}_{outputs[0].name}_encoded")
            else:
                one, (output,) = self.features[name], outputs
                grid = one.to_grid(output.plan.flattened())
                output = replace(output, plan=grid, encoding=None, holds_lists=one.is_list)
                how = ([output], False, number, f"{name}_ids")
            self.parts.append(SpacePart(whole, *how))

    def _name_if_embedded(self, output: Output) -> str | None:
        return output.name if output.name in self.features else None

    def named(self, name: str) -> Embedded:
        """The feature of that name, or one that reads the table of that name."""
        self._space.require_adapted()
        if name not in self.tables and name not in self.features:
            raise ValueError(
                f"{self._space.owner} has no embedding {name!r}. Its tables are {[*self.tables]}, "
                f"for the features {[*self.features]}."
            )
        return self.features[self._readers[name].name if name in self.tables else name]

    def width(self, name: str) -> int | None:
        """That of an output's vectors, if it is embedded."""
        return self.features[name].table.output_dim if name in self.features else None

    def symbolic(self, inputs: Value) -> Value:
        """The outputs, and any masks beside them, by way of a node for each part and table."""
        space = self._space
        space.require_adapted()
        names = space.input_names
        if not isinstance(inputs, dict) or not all(name in inputs for name in names):
            raise ValueError(f"{space.owner} needs an input for each of {names}, as a dict.")
        space.plan.hold_widths()
        results = []
        for part in self.parts:
            own = {spec.name: inputs[spec.name] for spec in part.plan.specs}
            # A layer that trains must be a node of the model, to get its gradient.
            trains = any(one.layer.trainable_weights for one in part.plan.parts())
            results.append(part.call(own) if trains else part(own))
        return self._finished(results)

    def output_specs(self, inputs: Value) -> Value:
        copies = keras.tree.map_structure(unlinked, inputs)
        return keras.tree.map_structure(unlinked, self.symbolic(copies))

    def run(
        self, inputs: Value, layer_calls: FeatureCalls | None, executor: Executor = ON_COLUMNS
    ) -> Value:
        """As `symbolic`, on data. With `layer_calls`, a tracer or a gradient can follow it all."""
        self._space.require_adapted()
        columns, is_record = (layer_calls or ON_COLUMNS).read_table(self._space.plan, inputs)
        if layer_calls is None:
            results = [deliver(part.plan.run(columns, executor)) for part in self.parts]
        else:
            results = [part.call(columns) for part in self.parts]
        finished = self._finished(results)
        return keras.tree.map_structure(_only_row, finished) if is_record else finished

    def _finished(self, results: list[Tensor]) -> Value:
        outputs: dict[str, Tensor] = {}
        masks: dict[str, Tensor] = {}
        for part, result in zip(self.parts, results, strict=True):
            name = part.plan.outputs[0].name
            if name not in self.features:
                outputs.update({name: result} if part.plan.is_joined else result)
                continue
            one = self.features[name]
            outputs[name] = one.table(result[name], combiner=one.combiner, is_grid=True)
            if one.options.history:
                steps = result[name][..., 0] if one.options.hashes > 1 else result[name]
                masks[name] = steps != 0
        if self._space.plan.is_joined:
            return _side_by_side(list(outputs.values()))
        return (outputs, masks) if self.has_history else outputs

    def masked(self, outputs: dict[str, Value], masks: dict[str, Value]) -> dict[str, Value]:
        """The outputs with their masks attached, where they are Keras's to follow."""
        outputs = dict(outputs)
        for name, mask in masks.items():
            if is_symbolic(mask):
                outputs[name] = Masked()([outputs[name], mask])
            elif self._masked is not None and keras.ops.is_tensor(mask):
                outputs[name] = self._masked([outputs[name], mask])
        return outputs

    def _on_columns(self, inputs: Value) -> Value:
        result = self._space(inputs)
        if isinstance(result, dict):
            return {name: to_column(x, self._space.owner) for name, x in result.items()}
        return to_column(result, self._space.owner)

    def get_config(self) -> dict[str, object]:
        """What joins the space's config. A vocabulary may grow, and its table's width may not."""
        if not self.parts:
            return {}
        return {"tables": [[one.output_dim, one.trainable] for one in self.tables.values()]}

    def restore(self, tables: Sequence[tuple[int, bool]] | None) -> None:
        if tables is None:
            return
        if len(tables) != len(self.tables):
            raise stored.damaged(self._space.owner, f"it has {len(tables)} tables")
        for (key, table), (dim, trainable) in zip(self.tables.items(), tables, strict=True):
            self._dims[key], table.trainable = dim, trainable
        self.settle()


def _carry_over(old_rows: np.ndarray, old_tokens: pa.Array, feature: Embedded) -> None:
    lookup, table = feature.source, feature.table
    tokens = lookup.table.tokens
    first = lookup.vocabulary_size() - len(tokens)
    places = pc.index_in(tokens, old_tokens.cast(tokens.type)).fill_null(-1).to_numpy()
    start = table.embeddings_initializer(table.embeddings.shape, table.dtype)
    rows, kept = np.array(keras.ops.convert_to_numpy(start)), np.flatnonzero(places >= 0)
    rows[:first], rows[first + kept] = old_rows[:first], old_rows[first + places[kept]]
    table.embeddings.assign(rows)


def _side_by_side(matrices: list[Tensor]) -> Tensor:
    first = matrices[0]
    if len(matrices) == 1:
        return first
    if BACKEND.is_compiling() or is_symbolic(first) or keras.ops.is_tensor(first):
        return keras.ops.concatenate(matrices, -1)
    # In tf.data on another backend, or in a loader's worker.
    return ops_for(first).concat(matrices, -1)


def _only_row(x: Tensor) -> Tensor:
    if BACKEND.is_dense(x):
        return x[0]
    return deliver(ON_COLUMNS.only_row(to_column(x, "A record")))
