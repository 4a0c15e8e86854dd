"""Usage: stopped_rewrite.py COMMAND...

Kills a command of the proxy in the middle of a bucket of plain objects, and runs it again.
"""

import subprocess
import sys

from common import MIB, backend, data, new_bucket, read, sizes

bucket = new_bucket(backend)
contents = {f"{number:02}": data(MIB, number) for number in range(24)}
for key, content in contents.items():
    backend.put_object(Bucket=bucket, Key=key, Body=content)
command = [*sys.argv[1:], bucket]

rewrite = subprocess.Popen(command)
while rewrite.poll() is None and backend.head_object(Bucket=bucket, Key="00")["ContentLength"] == MIB:
    pass
rewrite.kill()
rewrite.wait()
stored = sizes(bucket, backend)
plain = [key for key in contents if stored[key] == MIB]
assert "00" not in plain and "23" in plain, plain

assert "Would write 1 of 1 object" in subprocess.check_output([*command, "--dry-run", "--start-after", "22"], text=True)
assert "Wrote 24" not in subprocess.check_output(command, text=True)
for key, content in contents.items():
    assert read(bucket, key) == content, key
