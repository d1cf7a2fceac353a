"""Reading the data of a `dense_resource`, which the bindings can only write.

MLIR's bytecode is a header and then sections (https://mlir.llvm.org/docs/BytecodeFormat/). In a
module that uses one resource, its data is the end of the resource section.
"""

import io

_MAGIC_BYTES = 4
_RESOURCE_SECTION = 5
_IS_ALIGNED = 0x80  # a flag in a section's id


def only_resource(bytecode: bytes) -> memoryview | None:
    """Returns the data of the module's one resource, or None if that was elided."""
    reader = io.BytesIO(bytecode)
    reader.seek(_MAGIC_BYTES)
    _read_varint(reader)  # the version
    reader.seek(bytecode.index(b"\0", reader.tell()) + 1)  # past the producer's name
    while section := reader.read(1):
        length = _read_varint(reader)
        alignment = _read_varint(reader) if section[0] & _IS_ALIGNED else 1
        reader.seek(-reader.tell() % alignment, io.SEEK_CUR)
        end = reader.tell() + length
        if section[0] & ~_IS_ALIGNED == _RESOURCE_SECTION and length:
            _read_varint(reader)  # the data's alignment
            size = _read_varint(reader)
            return memoryview(bytecode)[end - size : end]
        reader.seek(end)
    return None


def _read_varint(reader: io.BytesIO) -> int:
    """The zeros at the low end of the first byte say how many bytes follow."""
    first = reader.read(1)
    if first == b"\0":
        return int.from_bytes(reader.read(8), "little")
    count = (first[0] & -first[0]).bit_length()
    return int.from_bytes(first + reader.read(count - 1), "little") >> count
