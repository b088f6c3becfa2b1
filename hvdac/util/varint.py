"""LEB128 numbers: 7 bits to a byte, the lowest first, with the top bit set if more follow."""

import io
import struct


def varint(number: int) -> bytes:
    count = max(-(-int(number).bit_length() // 7), 1)
    return bytes(number >> 7 * i & 0x7F | 0x80 * (i < count - 1) for i in range(count))


def read_varint(file: io.BytesIO) -> int:
    number = 0
    for shift in range(0, 63, 7):
        (byte,) = struct.unpack("B", file.read(1))
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError("a number of more than 63 bits")
