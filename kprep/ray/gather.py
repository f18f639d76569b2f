"""The Ray task that gathers a block's statistics, in a worker that need not load TensorFlow."""

import importlib.util
import io
import pickle
import sys
import types
from collections.abc import Callable

import pyarrow as pa

from kprep.stats.state import State

_LIGHT_MODULES = (
    "kprep.stats.",
    "kprep.columns.",
    "kprep.kernel.plain_text.",
    "numpy.",
    "pyarrow.",
)
# Where a worker keeps the light modules between tasks.
_SHELF = "_kprep_without_tensorflow"


def gatherer(
    state: State,
    column: str | list[str] | None,
    label: str | None,
    owner: str,
    cloudpickle: types.ModuleType,
) -> Callable[[pa.Table], pa.Table]:
    """A function from a block to one row: its pickled state or error, and its schema.

    Importing any part of kprep runs `kprep/__init__.py`, which loads TensorFlow: 13 s and 1 GB
    in each worker. So where the state allows it, the task imports `kprep.stats` under an empty
    package, and takes both out of `sys.modules` again, which leaves a later `import kprep` in
    that worker whole. The functions are nested so that they travel by value, and must call
    nothing else in this module.
    """
    blank, is_light = cloudpickle.dumps(state), _is_light(state)

    def gathered(block: pa.Table) -> bytes:
        tables = importlib.import_module("kprep.columns.tables")
        try:
            labels = None
            if label is not None:
                tables.check_columns([label], block.column_names, owner)
                read = importlib.import_module("kprep.columns").read_column
                values = read(block[label], f"{owner}, in its label {label!r},")
                labels = importlib.import_module("kprep.stats.labels").Labels(values, label)
                block = block.drop_columns([label])
            if column is not None:
                names = [column] if isinstance(column, str) else column
                tables.check_columns(names, block.column_names, owner)
                block = block.select(names)
            data, result = block[column] if isinstance(column, str) else block, pickle.loads(blank)
            importlib.import_module("kprep.stats.table").feed(result, data, labels)
        except (ValueError, TypeError) as error:
            # The driver raises it as it is, where Ray would wrap it in two errors of its own.
            result = error
        return bytes(cloudpickle.dumps((result, block.schema)))

    def gathered_lightly(block: pa.Table) -> bytes:
        if _SHELF not in sys.modules:
            spec = importlib.util.find_spec("kprep")
            if spec is None:
                raise ImportError(f"{owner} needs kprep on every Ray node. Install it there.")
            sys.modules[_SHELF] = types.ModuleType(_SHELF)
            vars(sys.modules[_SHELF])["modules"] = {"kprep": importlib.util.module_from_spec(spec)}
        shelved = sys.modules[_SHELF].modules
        sys.modules.update(shelved)
        try:
            return gathered(block)
        finally:
            for name in [name for name in list(sys.modules) if name.split(".")[0] == "kprep"]:
                shelved[name] = sys.modules.pop(name)

    def gather_statistics(block: pa.Table) -> pa.Table:
        run = gathered_lightly if is_light and "kprep" not in sys.modules else gathered
        results = [run(block)] if block.num_rows else []
        return pa.table({"state": pa.array(results, pa.large_binary())})

    return gather_statistics


def _is_light(state: State) -> bool:
    """Whether unpickling `state` imports only NumPy, Arrow and kprep's modules that use them."""

    class Inspector(pickle.Pickler):
        def reducer_override(self, value: object) -> object:  # type: ignore[override]
            if isinstance(value, type | types.FunctionType):
                module = f"{value.__module__}."
                is_standard = module.split(".")[0] in sys.stdlib_module_names
                if not (is_standard or module.startswith(_LIGHT_MODULES)):
                    raise pickle.PicklingError(module)
            return NotImplemented

    try:
        Inspector(io.BytesIO()).dump(state)
    except (pickle.PicklingError, TypeError):
        return False
    return True
