"""Usage: random_operations.py SEED COUNT

Does the same random operations through the proxy and on a plain bucket, while the caller kills the proxy now and then.
An operation that was cut off may have happened or not. It goes on past COUNT until enough were.
"""

import random
import sys
import time

import botocore.exceptions
from common import BROKEN, MIB, backend, data, new_bucket, proxy, read, sizes, upload_in_parts

ENOUGH_CUTS = 5
KEYS = ["a", "b", "c/d", "e f"]
SIZES = [0, 1, 4096, 65535, 65536, 65537, 200_000, MIB]
chance = random.Random(int(sys.argv[1]))
count = int(sys.argv[2])
cut_off = 0


def outcome(operation, s3, bucket):
    try:
        return operation(s3, bucket)
    except botocore.exceptions.ClientError as error:
        return error.response["Error"]["Code"]


def until_answered(operation, after_a_cut=lambda: None):
    global cut_off
    deadline = time.monotonic() + 120
    while True:
        try:
            return outcome(operation, proxy, encrypted)
        except BROKEN as error:
            assert time.monotonic() < deadline
            if not isinstance(error, botocore.exceptions.EndpointConnectionError):
                cut_off += 1
                after_a_cut()


def choose(key, step):
    content = data(chance.choice(SIZES), step)
    first = chance.choice([0, 1, 65535, 65536, 5 * MIB - 1, chance.randrange(11 * MIB)])
    span = chance.choice([f"{first}-", f"-{first + 1}", f"{first}-{first + chance.choice(SIZES)}"])
    source = chance.choice([other for other in KEYS if other != key])
    numbers = sorted(chance.sample([1, 2, 7, 9999, 10000], chance.randint(1, 3)))
    part_sizes = [5 * MIB + chance.choice(SIZES) for _ in numbers[1:]] + [chance.choice([*SIZES[1:], 5 * MIB])]
    order = chance.sample(list(zip(numbers, part_sizes, strict=True)), len(numbers))

    def in_parts(s3, bucket):
        upload_in_parts(bucket, key, {number: data(size, step) for number, size in order}, s3)

    def put(s3, bucket):
        s3.put_object(Bucket=bucket, Key=key, Body=content)

    def copy(s3, bucket):
        s3.copy_object(Bucket=bucket, Key=key, CopySource={"Bucket": bucket, "Key": source})

    def delete(s3, bucket):
        s3.delete_object(Bucket=bucket, Key=key)

    def read_range(s3, bucket):
        # MinIO gives an empty object for a range of its last bytes, which S3 refuses.
        return read(bucket, key, s3, Range=f"bytes={span}") or "InvalidRange"

    def listing(s3, bucket):
        return sizes(bucket, s3, page=2)

    return chance.choice([in_parts, put, put, copy, delete, read_range, read_range, read_range, listing])


plain = new_bucket(backend)
encrypted = new_bucket(backend)
for step in range(20 * count):
    if step >= count and cut_off >= ENOUGH_CUTS:
        break
    key = chance.choice(KEYS)

    def whole(s3, bucket, key=key):
        return read(bucket, key, s3)

    operation = choose(key, step)
    before = outcome(whole, backend, plain)
    expected = outcome(operation, backend, plain)
    after = outcome(whole, backend, plain)

    def is_old_or_new(whole=whole, both=(before, after)):
        assert until_answered(whole) in both

    found = until_answered(operation, is_old_or_new)
    assert found == expected, f"step {step}, {operation.__name__}: {str(found)[:80]} for {str(expected)[:80]}"
    assert until_answered(whole) == after, f"step {step}, {operation.__name__}"
assert cut_off >= ENOUGH_CUTS
