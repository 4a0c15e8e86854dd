"""Usage: held_download.py FILE

Begins two downloads, finishes one, and makes FILE. It goes on with the other once the proxy refuses new requests.
"""

import sys
from pathlib import Path

import botocore.exceptions
from common import BROKEN, MIB, proxy

# More than the sockets hold.
content = bytes(24 * MIB)
proxy.put_object(Bucket="demo", Key="large", Body=content)
first, second = (proxy.get_object(Bucket="demo", Key="large")["Body"] for _ in range(2))
assert first.read() == content
Path(sys.argv[1]).touch()

try:
    while True:
        proxy.head_object(Bucket="demo", Key="large")
except botocore.exceptions.ClientError as error:
    assert error.response["Error"]["Code"] == "403", error
try:
    second.read()
except BROKEN:
    sys.exit()
sys.exit("the download went on")
