"""A node, checked against what its operator's schema allows."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from kprep.columns import Array
from kprep.kernel.traced_state import TracedState
from kprep.onnx.dependencies import require_onnx
from kprep.onnx.importing.files import node_label
from kprep.onnx.importing.tensors import dtype_name, numpy_type, read_attribute

if TYPE_CHECKING:
    import onnx

# Takes a node's inputs, with None for those left out, and gives its one output.
Run: TypeAlias = Callable[..., Array]
Operator: TypeAlias = Callable[["Node"], Run]


@dataclass(frozen=True)
class Parameter:
    """An operator's input. Those of one `group` must agree in dtype."""

    name: str
    group: str
    dtypes: frozenset[str]
    is_optional: bool = False


@dataclass(frozen=True)
class Signature:
    """What one version of an operator takes.

    Attributes:
        is_variadic: The last parameter may repeat.
        attributes: The kind of each, such as "INTS".
    """

    version: int
    parameters: tuple[Parameter, ...]
    is_variadic: bool
    attributes: dict[str, str]
    required: frozenset[str]

    def parameter(self, position: int) -> Parameter:
        return self.parameters[min(position, len(self.parameters) - 1)]

    def check_dtypes(self, dtypes: Sequence[np.dtype | None]) -> None:
        groups: dict[str, np.dtype] = {}
        for position, dtype in enumerate(dtypes):
            if dtype is None:
                continue
            parameter = self.parameter(position)
            if dtype_name(dtype) not in parameter.dtypes:
                raise TypeError(
                    f"In version {self.version} of the operator, {parameter.name} cannot be "
                    f"{dtype_name(dtype)}. Cast it to one of {sorted(parameter.dtypes)}."
                )
            if groups.setdefault(parameter.group, dtype) != dtype:
                raise TypeError("Its operands must have the same dtype. Add a Cast.")


@dataclass
class Node:
    """What an operator is built from.

    Attributes:
        version: The opset in which the operator last changed.
        is_from_sklearn: Whether skl2onnx wrote the model.
        state: The node's lookup tables, for a SavedModel to find.
    """

    version: int
    attributes: dict[str, Any]
    is_from_sklearn: bool
    state: list[TracedState] = field(default_factory=list)

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name, default)
        # onnxruntime reads any other number as true for some attributes, and false for others.
        if value not in (0, 1):
            raise ValueError(f"Its {name} is {value}. Use 0 or 1.")
        return bool(value)

    def choice(self, name: str, choices: tuple[str, ...]) -> str:
        """A string attribute, for which the first choice is the default."""
        value: str = self.get(name, choices[0].encode()).decode(errors="replace")
        if value not in choices:
            raise ValueError(f"Its {name} is {value!r}. Use one of {choices}.")
        return value

    def one_of(self, *names: str) -> np.ndarray:
        """The one list, among these, that is not empty, or else the only one there."""
        present = [name for name in names if name in self.attributes]
        given = [name for name in present if self.attributes[name].size] or present
        if len(given) != 1:
            raise ValueError(f"It has {given or 'none'} of {list(names)}. Set exactly one.")
        values: np.ndarray = self.attributes[given[0]]
        return values


def read_node(proto: "onnx.NodeProto", signature: Signature, is_from_sklearn: bool) -> Node:
    given, parameters = list(proto.input), signature.parameters
    needed = [signature.parameter(position) for position in range(max(len(given), len(parameters)))]
    is_short = any(
        not parameter.is_optional and not any(given[position : position + 1])
        for position, parameter in enumerate(needed)
    )
    if is_short or (len(given) > len(parameters) and not signature.is_variadic):
        names = [parameter.name for parameter in parameters]
        raise ValueError(f"It has inputs {given}. Version {signature.version} takes {names}.")
    kinds, attributes = require_onnx().AttributeProto.AttributeType, {}
    for attribute in proto.attribute:
        name, kind = attribute.name, kinds.Name(attribute.type)
        if signature.attributes.get(name) != kind or name in attributes:
            raise ValueError(
                f"It has the {kind} attribute {name!r}. Version {signature.version} takes one "
                f"each of {signature.attributes or 'no attributes'}."
            )
        attributes[name] = read_attribute(attribute, f"The {name} of {node_label(proto)}")
    if absent := sorted(signature.required - set(attributes)):
        raise ValueError(f"It lacks the attributes {absent}. Set them.")
    return Node(signature.version, attributes, is_from_sklearn)


@functools.cache
def standard_signature(domain: str, op_type: str, opset: int) -> Signature | None:
    """The signature in the onnx package, or None if the opset has no such operator."""
    defs = require_onnx().defs
    try:
        schema = defs.get_schema(op_type, opset, domain)
    except defs.SchemaError:
        return None
    options, names = defs.OpSchema.FormalParameterOption, _dtype_names()
    parameters = tuple(
        Parameter(
            formal.name,
            formal.type_str,
            frozenset(names[name] for name in formal.types if name in names),
            formal.option == options.Optional,
        )
        for formal in schema.inputs
    )
    return Signature(
        schema.since_version,
        parameters,
        any(formal.option == options.Variadic for formal in schema.inputs),
        {name: attribute.type.name for name, attribute in schema.attributes.items()},
        frozenset(name for name, attribute in schema.attributes.items() if attribute.required),
    )


@functools.cache
def _dtype_names() -> dict[str, str]:
    return {
        f"tensor({name.lower()})": dtype_name(numpy_type(number, name))
        for name, number in require_onnx().TensorProto.DataType.items()
        if number
    }
