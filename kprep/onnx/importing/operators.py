"""Which operators can be imported, by domain and opset."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from kprep.onnx.dependencies import require_onnx
from kprep.onnx.importing import ops_cast, ops_math, ops_ml, ops_ngrams, ops_shape, ops_text
from kprep.onnx.importing.nodes import Operator, Signature, standard_signature
from kprep.onnx.importing.tensors import damaged

if TYPE_CHECKING:
    import onnx

OPERATORS: dict[str, dict[str, Operator]] = {
    "": {
        **ops_cast.OPERATORS,
        **ops_math.OPERATORS,
        **ops_shape.OPERATORS,
        "StringNormalizer": ops_text.string_normalizer,
        "TfIdfVectorizer": ops_ngrams.tf_idf_vectorizer,
    },
    "ai.onnx.ml": ops_ml.OPERATORS,
    "com.microsoft": {"Tokenizer": ops_text.tokenizer},
}
# An operator that changed after these may no longer mean what is written here.
_NEWEST = {"": 29, "ai.onnx.ml": 5}


def domain_of(proto: "onnx.NodeProto") -> str:
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def is_constant(node: "onnx.NodeProto") -> bool:
    return (domain_of(node), node.op_type) == ("", "Constant")


def opsets_of(model: "onnx.ModelProto") -> dict[str, int]:
    opsets: dict[str, int] = {}
    for entry in model.opset_import:
        if not 0 < entry.version < 2**31:
            raise damaged("The ONNX model", f"it imports opset {entry.version}")
        # skl2onnx names a domain twice at times, and ONNX then binds to the higher version.
        opsets[domain_of(entry)] = max(entry.version, opsets.get(domain_of(entry), 0))
    return opsets


def signature_of(node: "onnx.NodeProto", opsets: dict[str, int]) -> Signature | None:
    """None if the node's operator is not supported in the model's opset."""
    domain = domain_of(node)
    if not _is_listed(node) or domain not in opsets:
        return None
    if domain == "com.microsoft":
        return ops_text.TOKENIZER if opsets[domain] == 1 else None
    defs = require_onnx().defs
    installed = defs.onnx_ml_opset_version() if domain else defs.onnx_opset_version()
    signature = standard_signature(domain, node.op_type, opsets[domain])
    if signature is None or opsets[domain] > installed or signature.version > _NEWEST[domain]:
        return None
    return signature


def check_supported(model: "onnx.ModelProto") -> None:
    opsets = opsets_of(model)
    own = {(domain_of(function), function.name) for function in model.functions}
    found = set()
    for node in _all_nodes(model.graph):
        domain = domain_of(node)
        name = f"{domain}.{node.op_type}" if domain else str(node.op_type)
        if (domain, node.op_type) in own:
            found.add(f"{name} (the model's own function)")
        elif signature_of(node, opsets) is None:
            found.add(f"{name} (in opset {opsets.get(domain)})" if _is_listed(node) else name)
    if found:
        raise ValueError(
            f"kprep.onnx.load does not support these operators: {', '.join(sorted(found))}. "
            "Export only the preprocessing steps, or cut the graph with onnx.utils.extract_model."
        )


def _is_listed(node: "onnx.NodeProto") -> bool:
    return is_constant(node) or node.op_type in OPERATORS.get(domain_of(node), ())


def _all_nodes(graph: "onnx.GraphProto") -> Iterator["onnx.NodeProto"]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            for inner in (attribute.g, *attribute.graphs):
                yield from _all_nodes(inner)
