"""Usage: beside_a_rewrite.py COMMAND...

Runs a command of the proxy on a bucket of plain objects, while a client replaces some of them through the proxy.
"""

import subprocess
import sys

from common import MIB, backend, data, new_bucket, proxy, read, sizes

bucket = new_bucket(backend)
contents = {f"{number:02} +é": data([0, 70_000, 3 * MIB][number % 3], number) for number in range(24)}
described = {"ContentType": "text/x", "Metadata": {"a": "b"}}
for key, content in contents.items():
    backend.put_object(Bucket=bucket, Key=key, Body=content, Tagging="c=d", **described)
command = [*sys.argv[1:], bucket]

assert "Would write 24 of 24 objects" in subprocess.check_output([*command, "--dry-run"], text=True)
assert sizes(bucket, backend) == {key: len(content) for key, content in contents.items()}

# An upload in parts shows that the command has read an object, and has not written it yet.
rewrite = subprocess.Popen(command)
replaced = set()
while rewrite.poll() is None:
    for upload in backend.list_multipart_uploads(Bucket=bucket).get("Uploads", []):
        key = upload["Key"]
        if key in contents and len(replaced) < 4 and key not in replaced:
            contents[key] = b"written meanwhile"
            proxy.put_object(Bucket=bucket, Key=key, Body=contents[key])
            replaced.add(key)
assert rewrite.returncode == 0 and replaced

for key, content in contents.items():
    assert read(bucket, key) == content, key
    if key not in replaced:
        head = proxy.head_object(Bucket=bucket, Key=key)
        assert {name: head[name] for name in described} == described
        assert proxy.get_object_tagging(Bucket=bucket, Key=key)["TagSet"] == [{"Key": "c", "Value": "d"}]
assert sorted(sizes(bucket, backend)) == sorted(contents)
assert "Wrote 0 of 24 objects" in subprocess.check_output(command, text=True)
