"""What a `FeatureSpace` keeps out of Keras's sight."""

from dataclasses import dataclass, field

from kprep.layers.core.layer_calls import FeatureCalls
from kprep.layers.core.profiles import Profile
from kprep.layers.core.tensors import Symbolic
from kprep.plan import Value


@dataclass
class Kept:
    """A plain object, so that Keras neither tracks nor saves what it holds."""

    feature_names: list[str]
    layer_calls: FeatureCalls = field(init=False)
    awaits_dtypes: bool = False
    profiles: dict[str, Profile] = field(default_factory=dict)
    inputs: dict[str, Symbolic] | None = None
    encoded: Value = None
