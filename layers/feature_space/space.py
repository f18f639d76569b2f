"""`FeatureSpace`."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, cast

import keras
import numpy as np

from kprep.columns.features import LEARNED_DTYPE
from kprep.data.bad_rows import REFUSALS
from kprep.drafts import draft_of
from kprep.kernel.arguments import check_choice
from kprep.layers.core import profiles as feature_profiles
from kprep.layers.core import stored
from kprep.layers.core.adaptable import Adaptable
from kprep.layers.core.base import Config, Example, follows_plan, layers_within, register
from kprep.layers.core.layer_calls import FeatureCalls, OutputSpecs
from kprep.layers.core.rules import RuleLayer
from kprep.layers.core.tensors import BACKEND, Symbolic, deliver, tracer_of
from kprep.layers.feature_space import learning
from kprep.layers.feature_space.arguments import as_cross, as_feature
from kprep.layers.feature_space.batch_methods import BatchMethods
from kprep.layers.feature_space.chain import has_to_learn, layers_of
from kprep.layers.feature_space.collisions import warn_of_collisions
from kprep.layers.feature_space.embedding_methods import EmbeddingMethods
from kprep.layers.feature_space.embeddings import Embeddings
from kprep.layers.feature_space.examples import plain_examples
from kprep.layers.feature_space.features import Cross, Feature, FeatureFactories
from kprep.layers.feature_space.from_label import space_for_label
from kprep.layers.feature_space.from_table import space_for_table
from kprep.layers.feature_space.kept import Kept
from kprep.layers.feature_space.labels import AboutLabel, LabelMethods
from kprep.layers.feature_space.outputs import declared_columns, plan_for
from kprep.layers.feature_space.report_methods import ReportMethods
from kprep.layers.feature_space.shared_tables import with_shared_layers
from kprep.layers.feature_space.watching import Watched, features_of, subject_of_space
from kprep.layers.hashed_crossing import HashedCrossing
from kprep.layers.target_encoding import TargetEncoding
from kprep.plan import ON_COLUMNS, Features, Value
from kprep.stats.state import State
from kprep.stats.table import TableState


@register
class FeatureSpace(
    BatchMethods, EmbeddingMethods, FeatureFactories, LabelMethods, ReportMethods, Adaptable
):
    """Turns a table of raw columns into model input.

    It takes a pandas or Polars DataFrame, an Arrow table, a dict of columns, a list of records
    or one record. Columns that it has no feature for are ignored.

    The class methods from `float` on each make a feature. In those, `name` names the feature's
    layer. `output_mode` is "one_hot", or "int" for the id, or for a list in each row "multi_hot"
    or "count".

    Args:
        features: By column name, a feature from one of this class's methods, or that method's name.
            A feature that is `reading` other columns may have any name.
        output_mode: "concat" for one matrix, with the features and then the crosses each in the
            order of their names; or "dict" for a tensor each.
        crosses: Tuples of feature names, or what `FeatureSpace.cross` gives.
        crossing_dim: The number of bins of a cross that is given as a tuple.
        hashing_dim: The number of bins of a hashed feature that is given by name.
        num_discretization_bins: The number of bins of a feature given as "float_discretized".
        name: The layer's name.
        sparse: Whether encoded output is the backend's sparse tensor.
        required: The columns that no row may lack a value for, or True for all but the optional.
        optional: Those that may be absent from a table or a record, and are then missing values.

    Attributes:
        preprocessors: Each feature's layer, by name.
        crossers: Each cross's layer, by name.

    >>> space = kprep.FeatureSpace({"city": "string_categorical", "age": "float_normalized"})
    >>> space.adapt({"city": ["Oslo", "Rome"], "age": [20, 40]})
    >>> space.get_feature_names_out().tolist()
    ['age', 'city=[UNK]', 'city=Rome', 'city=Oslo']
    >>> keras.ops.convert_to_numpy(space({"city": "Oslo", "age": 40})).tolist()
    [1.0, 0.0, 0.0, 1.0]
    """

    stored_forms: ClassVar[stored.Forms] = {"profiles": ("uint8", 1), "label": ("uint8", 1)}
    plan: Features

    def __init__(
        self,
        features: Mapping[str, Feature | str],
        output_mode: str = "concat",
        crosses: Sequence[Cross | Sequence[str]] | None = None,
        crossing_dim: int = 32,
        hashing_dim: int = 32,
        num_discretization_bins: int = 32,
        name: str | None = None,
        *,
        sparse: bool = False,
        required: Sequence[str] | bool = (),
        optional: Sequence[str] | bool = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        if (
            not isinstance(features, Mapping)
            or not features
            or not all(isinstance(k, str) for k in features)
        ):
            raise ValueError(f"{self.owner} got features={features!r}. Pass a dict by column name.")
        check_choice(self.owner, "output_mode", output_mode, ("concat", "dict"))
        self.output_mode, self.sparse = output_mode, bool(sparse)
        self.crossing_dim, self.hashing_dim = crossing_dim, hashing_dim
        self.num_discretization_bins = num_discretization_bins
        own = {key: as_feature(self, key, value) for key, value in features.items()}
        self.features = with_shared_layers(own, self.owner)
        self.crosses = [as_cross(self, cross) for cross in crosses or ()]
        self.crosses_by_name = {cross.name: cross for cross in self.crosses}
        self.preprocessors = {key: self.features[key].preprocessor for key in features}
        self.crossers = {
            cross.name: HashedCrossing(cross.crossing_dim, name=cross.name.replace("/", "_"))
            for cross in self.crosses
        }
        self._kept = Kept(list(features))
        self.about_label = AboutLabel()
        self._make_plan(required, optional)
        self._is_adapted = not self._learners()
        self.supports_jit = BACKEND.compiles_sparse or not self.sparse
        self.embedded = Embeddings(self)
        self.tables, self.outer_plan = self.embedded.tables, self.embedded.plan
        if self._is_adapted:
            self.embedded.settle()

    def _make_plan(
        self, required: Sequence[str] | bool = (), optional: Sequence[str] | bool = ()
    ) -> None:
        kept = self._kept
        features = {name: self.features[name] for name in kept.feature_names}
        self.plan = plan_for(self, features, self.crosses_by_name, required, optional)
        kept.layer_calls = FeatureCalls(self.plan)
        kept.awaits_dtypes = any(spec.dtype == LEARNED_DTYPE for spec in self.plan.specs)

    @classmethod
    def from_data(
        cls,
        table: Any,
        overrides: Mapping[str, Feature | str | None] | None = None,
        crosses: Sequence[Cross | Sequence[str]] | None = None,
        *,
        label: Any = None,
        time: str | None = None,
        embed: bool = True,
        verbose: int = 1,
        **options: Any,
    ) -> "FeatureSpace":
        """Picks features for each column from its type and statistics, and adapts.

        `summary` shows the choices. With no `label` it reads the table once, and picks one feature
        a column. With one it reads it twice, and picks those that help a network to predict it.

        Args:
            table: Anything that `adapt` takes.
            overrides: By column name, the feature to use instead, or None to drop the column.
                Under a new name, a feature that is `reading` columns is added to the others.
            crosses: As for the constructor. With a label, a tuple of columns is target-encoded.
            label: The name of the label's column, or for a table in memory the labels themselves.
            time: With a label, the column that orders the rows. In training, a row's target
                encodings then come from earlier rows.
            embed: With a label, whether a column of over 1,000 common values may get an embedding,
                which only a Keras model can train. With `sparse=True` none does.
            verbose: 0 for no progress bar. Otherwise one appears after a second.
            **options: The constructor's other arguments, such as `sparse`.

        >>> table = {"age": [20, 40], "sold": [0, 1]}
        >>> kprep.FeatureSpace.from_data(table, {"sold": None}).input_names
        ['age']
        """
        overrides, new_space = dict(overrides or {}), functools.partial(cls, **options)
        space: FeatureSpace
        if label is not None:
            may_embed = embed and not options.get("sparse")
            space = space_for_label(
                new_space, table, label, overrides, crosses or (), time, may_embed, verbose
            )
        elif time is not None:
            raise ValueError(f"FeatureSpace.from_data got time={time!r}, which needs a label.")
        else:
            space = space_for_table(new_space, table, overrides, crosses, verbose)
        warn_of_collisions(space._kept.profiles, overrides)
        return space

    def adapt(  # type: ignore[override]
        self, dataset: Any, verbose: int = 1, *, steps: int | None = None, label: Any = None
    ) -> None:
        """Learns every feature in one pass. If this fails, all of them stay as they were.

        Args:
            dataset: A table in any form that a call takes; or batches of them from tf.data,
                grain, a `PyDataset`, a `DataLoader` or a generator; or files, or an Arrow or Ray
                dataset.
            verbose: 0 for no progress bar. Otherwise one appears after a second.
            steps: The most batches to read.
            label: The name of the label's column, or for a table in memory the labels themselves.
                Target encodings need it, unless the batches are `(x, y)`.
        """
        if isinstance(label, str) and label in self.input_names:
            raise ValueError(f"{self.owner} has a feature for its label, {label!r}. Leave it out.")
        has_targets = any(isinstance(x, TargetEncoding) for x in layers_within(self))
        try:
            if label is None and not has_targets:
                return super().adapt(dataset, steps, verbose=verbose)
            return self.adapt_with_labels(dataset, label, steps, verbose)
        except REFUSALS as error:
            subject_of_space(self).name_bad_row(error, dataset, self.gather_rows)
            raise

    def _feature_names(self) -> list[str]:
        return self._kept.feature_names

    def _learners(self) -> list[str]:
        return [name for name, layer in self.preprocessors.items() if has_to_learn(layer)]

    def new_state(self) -> State:
        return learning.table_state(self.plan, learns=True)

    def prepare(self, state: TableState) -> Callable[[], None]:
        label = learning.label_of(state)
        steps = learning.learning_steps(self.plan, state)

        def take_on() -> None:
            vocabularies = self.embedded.vocabularies()
            for step in steps:
                step()
            self._is_adapted = True
            self.about_label.label = label or self.about_label.label
            self._kept.layer_calls = FeatureCalls(self.plan)
            self.require_adapted()
            self._kept.profiles = learning.profiles_of(self.plan, state)
            self.embedded.settle(vocabularies)
            self.built = True

        return take_on

    def watched_features(self) -> list[Watched]:
        """Serves the reports, a model's too, and may change."""
        return features_of(self.plan, self._kept.profiles)

    def require_adapted(self) -> None:
        if not self._is_adapted:
            raise ValueError(
                f"{self.owner} has features to learn: {self._learners()}. Call adapt first."
            )
        if self._kept.awaits_dtypes:
            # Not in `restore`, which Keras calls before the features' layers have their weights.
            self._make_plan(**declared_columns(self.plan))

    @property
    def inputs(self) -> dict[str, Symbolic]:
        if self._kept.inputs is None:
            self._kept.inputs = {
                spec.name: keras.Input(
                    spec.shape, dtype=spec.dtype, name=spec.name.replace("/", "_")
                )
                for spec in self.plan.specs
            }
        return self._kept.inputs

    def get_inputs(self) -> dict[str, Symbolic]:
        """A `keras.Input` for each column that it reads, the same ones at every call."""
        self.require_adapted()
        return dict(self.inputs)

    def get_encoded_features(self) -> Value:
        """The symbolic output for `get_inputs`, to build a model on."""
        kept = self._kept
        if kept.encoded is None:
            inputs = self.get_inputs()
            # A layer that trains must be a node of the model, to get its gradient.
            self.compute_output_spec(inputs)
            trains = bool(self.trainable_weights) and not self.tables
            kept.encoded = self.plan.run(inputs, kept.layer_calls) if trains else self(inputs)
        return kept.encoded

    def build(self, input_shape: Value = None) -> None:
        """Each feature's layer builds itself when it is first called."""

    def shape_to_build(self, inputs: Value) -> None:
        return None

    @property
    def output_dtype(self) -> str:
        return BACKEND.held_dtype(self.dtype)

    def compute_output_spec(self, inputs: Value, *args: object, **kwargs: object) -> Value:
        if self.tables:
            return self.embedded.output_specs(inputs)
        return self.plan.run(inputs, OutputSpecs())

    @follows_plan
    def call(self, inputs: Value, *, with_masks: bool = False) -> Value:
        """`with_masks` marks the calls of a space with histories, whose masks are outputs too."""
        is_embedded, calls = self.outer_plan is not None, self._kept.layer_calls
        if self._needs_layer_calls(inputs):
            return self.embedded.run(inputs, calls) if is_embedded else self.plan.run(inputs, calls)
        for output in self.plan.features if isinstance(inputs, dict) else ():
            # The layers would have told, had they been called.
            layer = layers_of(output.layer)[0]
            if isinstance(layer, RuleLayer) and layer.narrowing.wide:
                named = cast("Mapping[str, Value]", inputs)
                layer.narrowing.report(enumerate(named.get(spec.name) for spec in output.specs))
        try:
            if is_embedded:
                return self.embedded.run(inputs, None)
            return deliver(self.plan.run(inputs, ON_COLUMNS))
        except REFUSALS as error:
            if self._is_adapted:
                subject_of_space(self).name_bad_row(error, inputs)
            raise

    def _needs_layer_calls(self, inputs: Value) -> bool:
        """Whether a compiled step or a gradient rules out a run on columns."""
        if not isinstance(inputs, Mapping):
            return BACKEND.is_compiling()
        if tracer_of(list(inputs.values())) is not None:
            return True
        return any(one.layer.trainable_weights for one in self.plan.parts() if one.needs_tensors)

    @classmethod
    def examples(cls) -> Sequence[Example]:
        return [*plain_examples(cls), *cls.embedding_examples()]

    def save(self, filepath: str | os.PathLike[str]) -> None:
        """Writes the `.keras` file `filepath`. Import kprep before you open it with Keras."""
        if not os.fspath(filepath).endswith(".keras"):
            raise ValueError(f'{self.owner} got the path {filepath}. End it in ".keras".')
        with draft_of(filepath) as draft:
            keras.saving.save_model(self, draft)

    def learned_arrays(self) -> dict[str, np.ndarray]:
        texts = {"profiles": self._profiles_text(), "label": self.about_label.to_text()}
        arrays = {name: np.frombuffer(x.encode(), np.uint8) for name, x in texts.items() if x}
        return arrays if self._is_adapted else {}

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        texts = {name: array.tobytes().decode(errors="replace") for name, array in arrays.items()}
        about_label = AboutLabel.from_text(texts.get("label"), self.owner)
        self._load_profiles(texts["profiles"])
        self.about_label = about_label

    def _profiles_text(self) -> str:
        """It names every feature in order, so that weights in another order are refused."""
        profiles = self._kept.profiles
        return stored.json_text({name: profiles.get(name, {}) for name in self._feature_names()})

    def _load_profiles(self, text: str) -> None:
        self._kept.profiles = feature_profiles.restored(text, self._feature_names(), self.owner)
        self._is_adapted = True

    def get_config(self) -> Config:
        serialize = keras.saving.serialize_keras_object
        names = ("output_mode", "crossing_dim", "hashing_dim", "num_discretization_bins", "sparse")
        return {
            **super().get_config(),
            **{name: getattr(self, name) for name in names},
            # Pairs, as a column may be named like a key that Keras gives meaning to.
            "features": [[name, serialize(self.features[name])] for name in self._feature_names()],
            **declared_columns(self.plan),
            "crosses": [serialize(cross) for cross in self.crosses],
            "profiles": self._profiles_text() if self._is_adapted else None,
            **self.embedded.get_config(),
            **({"label": self.about_label.to_text()} if self.about_label.label else {}),
        }

    @classmethod
    def from_checked_config(cls, config: Config) -> Self:
        config = {**config, "features": dict(config["features"])}
        profiles, label = config.pop("profiles", None), config.pop("label", None)
        tables = config.pop("tables", None)
        space = super().from_checked_config(config)
        space.embedded.restore(tables)
        space.about_label = AboutLabel.from_text(label, space.owner)
        if profiles is not None:
            space._load_profiles(profiles)
        return space

    def get_build_config(self) -> None:
        return None

    def build_from_config(self, config: Config) -> None:
        """Only a file of Keras's has this, for the layers whose vocabulary follows in it."""
        self._is_adapted = True
