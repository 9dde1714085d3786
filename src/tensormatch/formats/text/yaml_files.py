"""YAML, read as the JSON that it stands for. No tag in it is ever run."""

import json
import re
from typing import Any

import yaml

from tensormatch.formats import limits
from tensormatch.formats.io.source import Source


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """Reads ``1e-5`` as a number, as OmegaConf does, and a tagged value as a plain one."""

    def tagged(self, tag: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return {"_target_": tag, **self.construct_mapping(node, deep=True)}
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        return f"{tag} {node.value}"


_Loader.add_multi_constructor("", _Loader.tagged)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def as_json(source: Source) -> str:
    """The file as JSON. Several documents become a list."""
    if source.size > limits.YAML_BYTES:
        raise source.error(f"the YAML has more than the limit of {limits.YAML_BYTES:,} bytes")
    with source.parsing("the YAML"):
        documents = list(yaml.load_all(source.head(source.size), _Loader))
        content = documents[0] if len(documents) == 1 else documents
        pieces = json.JSONEncoder(default=str).iterencode(content)
        length, kept = 0, []
        for piece in pieces:  # Aliases can multiply a small file.
            kept.append(piece)
            if (length := length + len(piece)) > 10 * limits.YAML_BYTES:
                raise source.error("the YAML's aliases make it too large")
    return "".join(kept)
