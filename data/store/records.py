"""`tf.train.Example` records of text features, without importing TensorFlow."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

from ...common.errors import UserError

# The optional list features that a record may have besides its task's two features.
ROLES, TEXTS, OTHER_ANSWERS, THOUGHT = "earlier_roles", "earlier_texts", "other_answers", "thought"
ROW = "source_row"

# The part of TensorFlow's schema that holds bytes. On the wire, its map is a list of entries.
_SCHEMA = """
name: "example.proto"
message_type {
  name: "BytesList"
  field {name: "value" number: 1 type: TYPE_BYTES label: LABEL_REPEATED}
}
message_type {name: "Feature" field {name: "bytes_list" number: 1 type_name: "BytesList"}}
message_type {
  name: "Entry"
  field {name: "key" number: 1 type: TYPE_STRING}
  field {name: "value" number: 2 type_name: "Feature"}
}
message_type {
  name: "Features"
  field {name: "feature" number: 1 type_name: "Entry" label: LABEL_REPEATED}
}
message_type {name: "Example" field {name: "features" number: 1 type_name: "Features"}}
"""
_POOL = descriptor_pool.DescriptorPool()
_POOL.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
_Example: Any = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Example"))


def import_bagz() -> Any:
    try:
        import bagz
    except ImportError:
        raise UserError(
            "Datasets need Bagz, which has no build for Linux on Arm. Convert and train on x86 "
            "Linux or a Mac. `predict` and `eval --examples=FILE` work without it."
        ) from None
    return bagz


def serialize(features: Mapping[str, str | Sequence[str]]) -> bytes:
    example = _Example()
    for name, texts in features.items():
        values = example.features.feature.add(key=name).value.bytes_list.value
        if isinstance(texts, str):
            values.append(texts.encode())
        else:
            values.extend(map(str.encode, texts))
    return example.SerializeToString()


def parse(record: bytes, names: Sequence[str], lists: Sequence[str] = ()) -> list[Any]:
    """Returns one string for each of `names`, then a possibly empty tuple for each of `lists`."""
    try:
        entries = _Example.FromString(record).features.feature[:]  # A list iterates faster.
        found = {entry.key: entry.value.bytes_list.value for entry in entries}
        for name in names:
            if len(found.get(name, ())) != 1:
                raise UserError(
                    f"it lacks the feature {name!r} (one bytes value); it has {sorted(found)}"
                )
        texts: list[Any] = [found[name][0].decode() for name in names]
        return texts + [tuple(map(bytes.decode, found[n])) if n in found else () for n in lists]
    except (message.DecodeError, UnicodeDecodeError):
        raise UserError("it is not a tf.Example of UTF-8 text, so the file is corrupt") from None
