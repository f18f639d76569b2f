"""The module paths that pickles of released versions hold, for classes that have moved since."""

import sys
import types

from kprep import settings
from kprep.layers.feature_space import features, report
from kprep.model import recording

_MOVED: dict[str, dict[str, type]] = {
    "kprep.layers.feature_report": {"Report": report.Report},
    "kprep.layers.features": {"Cross": features.Cross, "Feature": features.Feature},
    "kprep.model.graph": {"Step": recording.LayerCall, "Value": recording.Placeholder},
    "kprep.size_limits": {"Limits": settings.Limits},
}

for _path, _classes in _MOVED.items():
    sys.modules[_path] = types.ModuleType(_path, "Only for old pickles.")
    vars(sys.modules[_path]).update(_classes)
