#!/usr/bin/env python3
"""Decrypts an object that the S3 proxy has stored, with `bao` and Python's `cryptography` alone.

Usage: recover_object.py STORED_FILE > CONTENT
`bao` needs a token that may use the Transit key. If this fails, throw away what it has written.
"""

import base64
import hmac
import os
import struct
import subprocess
import sys
from typing import BinaryIO

from cryptography.hazmat.primitives.ciphers.aead import AESGCM  # type: ignore[import-not-found, unused-ignore]

FRAME = 65536


def unwrap(transit_key: str, context: str, wrapped: str) -> bytes:
    mount, name = transit_key.rsplit("/keys/", 1)
    context = base64.b64encode(f"cloudtaser {context}".encode()).decode()
    command = ["bao", "write", "-field=plaintext", "--", f"{mount}/decrypt/{name}", f"context={context}"]
    return base64.b64decode(subprocess.check_output([*command, "ciphertext=-"], input=wrapped.encode()))


def recover(stored: BinaryIO, content: BinaryIO) -> None:
    stored.seek(-40, os.SEEK_END)
    envelope_length, count, mac, magic = struct.unpack(">HH32s4s", stored.read())
    stored.seek(-40 - envelope_length - 10 * count, os.SEEK_END)
    parts = list(struct.iter_unpack(">HQ", stored.read(10 * count)))
    version, object_id = struct.unpack(">B16s", stored.read(17))
    if (magic, version) != (b"CTS3", 1):
        sys.exit("This is no object in version 1 of the format.")
    transit_key, context, wrapped = (stored.read(stored.read(1)[0]).decode() for _ in range(3))
    root = hmac.digest(object_id, unwrap(transit_key, context, wrapped), "sha256")

    def key_for(purpose: bytes) -> bytes:
        return hmac.digest(root, b"cloudtaser s3 v1 " + purpose + b"\x01", "sha256")

    stored.seek(sum(size + 24 * -(-size // FRAME) for _, size in parts))
    if not hmac.compare_digest(hmac.digest(key_for(b"trailer"), stored.read()[:-36], "sha256"), mac):
        sys.exit("The object was altered.")
    stored.seek(0)
    for number, size in parts:
        cipher = AESGCM(key_for(b"part" + struct.pack(">H", number)))
        attempt = b""
        for index, start in enumerate(range(0, size, FRAME)):
            frame = stored.read(min(FRAME, size - start) + 24)
            attempt = attempt or frame[:8]
            is_last = start + FRAME >= size
            content.write(cipher.decrypt(attempt + struct.pack(">I", index), frame[8:], bytes([is_last])))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with open(sys.argv[1], "rb") as file:
        recover(file, sys.stdout.buffer)
