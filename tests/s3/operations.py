"""Usage: operations.py CASE..., where each is a function here."""

import base64
import hashlib
import http.client
import io
import json
import os
import socket
import sys
import urllib.parse
import zlib

import boto3
from common import BROKEN, MIB, backend, client, complete, data, new_bucket, proxy, read, refusal, sizes
from common import upload_in_parts as in_parts

ODD_KEYS = ["a b+c%20&<é>'\"", " space ", "=?#;", "x/" + "k" * 200]


def objects():
    bucket = new_bucket()
    contents = {f"{size}": data(size) for size in [0, 1, 65535, 65536, 65537, 6 * MIB]}
    contents |= {key: key.encode() for key in ODD_KEYS}
    etags = {}
    for key, content in contents.items():
        etags[key] = proxy.put_object(Bucket=bucket, Key=key, Body=content)["ETag"]
        head = proxy.head_object(Bucket=bucket, Key=key)
        assert (read(bucket, key), head["ContentLength"], head["ETag"]) == (content, len(content), etags[key])
    expected = {key: len(content) for key, content in contents.items()}
    assert sizes(bucket, page=3) == sizes(bucket, listing="list_objects", page=3) == expected
    assert all(entry["ETag"] == etags[entry["Key"]] for entry in proxy.list_objects_v2(Bucket=bucket)["Contents"])
    assert all(size > expected[key] for key, size in sizes(bucket, backend).items())

    content = contents["65537"]
    for spec, part in [
        ("0-0", content[:1]),
        ("65535-", content[65535:]),
        ("-3", content[-3:]),
        ("9-999999", content[9:]),
    ]:
        assert read(bucket, "65537", Range=f"bytes={spec}") == part
    for key in ["0", "65537"]:
        assert refusal(read, bucket, key, Range="bytes=65537-") == "InvalidRange"
    assert refusal(read, bucket, "absent") == refusal(read, bucket, "absent", Range="bytes=-1") == "NoSuchKey"
    assert read(bucket, "1", IfMatch=etags["1"]) == contents["1"]
    assert refusal(read, bucket, "1", IfMatch=etags["0"]) == "PreconditionFailed"
    assert refusal(read, bucket, "1", IfNoneMatch=etags["1"]) == "304"

    described = {"ContentType": "text/x", "CacheControl": "no-store", "Metadata": {"colour": "a-telling-value"}}
    proxy.put_object(Bucket=bucket, Key="described", Body=b"x", **described)
    proxy.copy_object(Bucket=bucket, Key=ODD_KEYS[0], CopySource=f"{bucket}/described")
    head = proxy.head_object(Bucket=bucket, Key=ODD_KEYS[0])
    assert {name: head[name] for name in described} == described and read(bucket, ODD_KEYS[0]) == b"x"
    assert list(backend.head_object(Bucket=bucket, Key="described")["Metadata"]) == ["cloudtaser"]
    itself = {"Bucket": bucket, "Key": "6291456", "CopySource": f"{bucket}/6291456"}
    assert refusal(proxy.copy_object, **itself) == "InvalidRequest"
    proxy.copy_object(**itself, MetadataDirective="REPLACE", Metadata={"new": "1"})
    assert proxy.head_object(Bucket=bucket, Key="6291456")["Metadata"] == {"new": "1"}
    assert refusal(proxy.put_object, Bucket=bucket, Key="k", Metadata={"a": "x" * 1500}) == "MetadataTooLarge"

    proxy.delete_object(Bucket=bucket, Key="described")
    proxy.delete_objects(Bucket=bucket, Delete={"Objects": [{"Key": key} for key in contents]})
    proxy.delete_bucket(Bucket=bucket)


def parts():
    other_replica = client(
        endpoint_url=os.environ["OTHER_AWS_ENDPOINT_URL"],
        aws_access_key_id=os.environ["OTHER_AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=os.environ["OTHER_AWS_SECRET_ACCESS_KEY"],
    )
    bucket = new_bucket()
    upload = {"Bucket": bucket, "Key": "big"}
    upload["UploadId"] = proxy.create_multipart_upload(**upload, Metadata={"a": "b"})["UploadId"]
    contents = {9: data(7), 2: data(5 * MIB + 1), 5: data(5 * MIB)}
    proxy.upload_part(**upload, PartNumber=2, Body=data(5 * MIB, "an earlier attempt"))
    etags = {}
    for (number, body), s3 in zip(contents.items(), [proxy, other_replica, proxy], strict=True):
        etags[number] = s3.upload_part(**upload, PartNumber=number, Body=body)["ETag"]
    pages = proxy.get_paginator("list_parts").paginate(**upload, PaginationConfig={"PageSize": 2})
    listed = {part["PartNumber"]: (part["Size"], part["ETag"]) for page in pages for part in page["Parts"]}
    assert listed == {number: (len(body), etags[number]) for number, body in contents.items()}, listed
    assert sizes(bucket, page=1) == sizes(bucket, listing="list_objects", page=1) == {}
    assert refusal(read, bucket, next(iter(sizes(bucket, backend)))) == "AccessDenied"
    assert refusal(complete, upload, etags | {5: etags[2]}) == "InvalidPart"
    etag = complete(upload, etags, other_replica)["ETag"]

    whole = contents[2] + contents[5] + contents[9]
    assert sizes(bucket) == {"big": len(whole)} and list(sizes(bucket, backend)) == ["big"]
    assert read(bucket, "big", Range=f"bytes={5 * MIB}-{10 * MIB + 3}") == whole[5 * MIB : 10 * MIB + 4]
    assert read(bucket, "big", IfMatch=etag) == whole and read(bucket, "big", PartNumber=2) == contents[5]
    assert proxy.head_object(Bucket=bucket, Key="big", PartNumber=1)["PartsCount"] == 3
    attributes = proxy.get_object_attributes(Bucket=bucket, Key="big", ObjectAttributes=["ObjectParts", "ObjectSize"])
    assert [part["Size"] for part in attributes["ObjectParts"]["Parts"]] == [5 * MIB + 1, 5 * MIB, 7]

    for last in [{1: b""}, {10000: data(5 * MIB)}, {3: data(5 * MIB)}]:
        in_parts(bucket, "big", last)
        assert read(bucket, "big") == next(iter(last.values()))
    assert refusal(in_parts, bucket, "small", {1: b"small", 2: b"last"}) == "EntityTooSmall"

    proxy.upload_fileobj(io.BytesIO(whole), bucket, "managed")
    proxy.copy({"Bucket": bucket, "Key": "managed"}, bucket, "copied")
    downloaded = io.BytesIO()
    proxy.download_fileobj(bucket, "copied", downloaded)
    assert downloaded.getvalue() == whole
    for unfinished in proxy.list_multipart_uploads(Bucket=bucket)["Uploads"]:
        proxy.abort_multipart_upload(Bucket=bucket, Key=unfinished["Key"], UploadId=unfinished["UploadId"])
    assert sorted(sizes(bucket, backend)) == ["big", "copied", "managed"]

    upload["UploadId"] = proxy.create_multipart_upload(Bucket=bucket, Key="big")["UploadId"]
    assert refusal(proxy.delete_bucket, Bucket=bucket) == "BucketNotEmpty"
    proxy.upload_part(**upload, PartNumber=1, Body=b"it goes on")
    proxy.delete_objects(Bucket=bucket, Delete={"Objects": [{"Key": key} for key in sizes(bucket)]})
    proxy.delete_bucket(Bucket=bucket)


def versions_tags_and_conditional_writes():
    bucket = new_bucket()
    proxy.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    first = proxy.put_object(Bucket=bucket, Key="k", Body=b"first", Tagging="a=b", IfNoneMatch="*")
    for body in [b"", data(30 * MIB)]:
        assert refusal(proxy.put_object, Bucket=bucket, Key="k", Body=body, IfNoneMatch="*") == "PreconditionFailed"
    proxy.put_object(Bucket=bucket, Key="k", Body=b"second", IfMatch=first["ETag"])
    assert refusal(proxy.put_object, Bucket=bucket, Key="k", IfMatch=first["ETag"]) == "PreconditionFailed"
    in_parts(bucket, "k", {1: b"in parts"})
    proxy.delete_object(Bucket=bucket, Key="k")
    assert [version["Size"] for version in proxy.list_object_versions(Bucket=bucket)["Versions"]] == [8, 6, 5]
    assert len(backend.list_object_versions(Bucket=bucket)["Versions"]) == 3
    proxy.copy_object(
        Bucket=bucket, Key="k", CopySource={"Bucket": bucket, "Key": "k", "VersionId": first["VersionId"]}
    )
    assert read(bucket, "k") == read(bucket, "k", VersionId=first["VersionId"]) == b"first"
    assert proxy.get_object_tagging(Bucket=bucket, Key="k")["TagSet"] == [{"Key": "a", "Value": "b"}]
    proxy.put_object_tagging(Bucket=bucket, Key="k", Tagging={"TagSet": [{"Key": "c", "Value": "d"}]})
    assert proxy.get_object(Bucket=bucket, Key="k")["TagCount"] == 1


def leading_slashes():
    bucket = new_bucket()
    proxy.put_object(Bucket=bucket, Key="/k", Body=b"content")
    assert [read(bucket, key) for key in ["/k", *sizes(bucket)]] == [b"content"] * 2
    assert refusal(proxy.delete_object, Bucket=bucket, Key="/.cloudtaser-uploads/x") == "AccessDenied"


def send(url, method="GET", body=None, headers=None):
    address = urllib.parse.urlsplit(url)
    connection = http.client.HTTPConnection("127.0.0.1", address.port)
    connection.request(method, f"{address.path}?{address.query}", body, {"Host": address.netloc, **(headers or {})})
    response = connection.getresponse()
    return response.status, response.read()


def signatures():
    bucket = new_bucket()
    place = {"Bucket": bucket, "Key": ODD_KEYS[0]}
    by_name = os.environ["AWS_ENDPOINT_URL"].replace("127.0.0.1", "localhost")
    virtual = client({"s3": {"addressing_style": "virtual"}, "signature_version": "s3v4"}, endpoint_url=by_name)
    for number, s3 in enumerate([boto3.client("s3"), client({"signature_version": "s3v4"}), virtual]):
        content = data(70_000, number)
        for_writing, for_reading = (s3.generate_presigned_url(name, place) for name in ["put_object", "get_object"])
        assert send(for_writing, "PUT", content, {"x-amz-meta-unsigned": "1"})[0] == 403
        assert send(for_writing, "PUT", content)[0] == 200 and send(for_reading) == (200, content)
        assert send(for_reading, "DELETE")[0] == send(for_reading.replace("a%20b", "b"))[0] == 403
        assert send(s3.generate_presigned_url("get_object", place, ExpiresIn=-10))[0] in (400, 403)
    assert f"//{bucket}.localhost" in for_reading
    assert send(for_reading.split("?")[0])[0] == 403
    assert (
        refusal(read, bucket, "k", client(aws_access_key_id="cloudtaser", aws_secret_access_key="wrong"))
        == "SignatureDoesNotMatch"
    )

    statement = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": f"arn:aws:s3:::{bucket}/*"}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
    assert refusal(proxy.put_bucket_policy, Bucket=bucket, Policy=policy) == "NotImplemented"
    assert refusal(backend.get_bucket_policy, Bucket=bucket) == "NoSuchBucketPolicy"
    backend.put_bucket_policy(Bucket=bucket, Policy=policy)
    assert refusal(proxy.put_object, **place, Body=b"more", WriteOffsetBytes=70_000) == "NotImplemented"
    own_key = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}
    assert refusal(proxy.put_object, **place, Body=b"more", **own_key) == "InvalidArgument"


def post(form, content, later_fields=(), **changes):
    def part(name, value, more=""):
        return f'--edge\r\nContent-Disposition: form-data; name="{name}"{more}\r\n\r\n'.encode() + value + b"\r\n"

    body = b"".join(part(name, value.encode()) for name, value in (form["fields"] | changes).items())
    body += part("file", content, '; filename="a;b.txt"') + b"".join(part(name, b"x") for name in later_fields)
    return send(form["url"], "POST", body + b"--edge--\r\n", {"Content-Type": "multipart/form-data; boundary=edge"})[0]


def forms():
    bucket = new_bucket()
    for s3 in [boto3.client("s3"), client({"signature_version": "s3v4"})]:
        form = s3.generate_presigned_post(bucket, "in/${filename}", Conditions=[["content-length-range", 1, MIB]])
        for content, later_fields in [(b"\r\n--edg\r\n", ["submit"]), (data(MIB), [])]:
            assert post(form, content, later_fields) == 204 and read(bucket, "in/a;b.txt") == content
        assert post(form, data(MIB - 100), ["submit"]) == post(form, data(MIB + 1)) == post(form, b"") == 400
        assert post(form, b"x", key="out/k") == post(form, b"x", acl="private") == 403
        assert post(form, b"x", policy=base64.b64encode(b"{}").decode()) == 403
        assert post(s3.generate_presigned_post(bucket, "k", ExpiresIn=-1), b"x") == 403
        assert sizes(bucket) == {"in/a;b.txt": MIB}


def failed_uploads():
    bucket = new_bucket()
    place = {"Bucket": bucket, "Key": "k"}
    for size in [0, 100, MIB]:
        body = data(size)
        right = {
            "ContentMD5": hashlib.md5(body).digest(),
            "ChecksumCRC32": zlib.crc32(body).to_bytes(4, "big"),
            "ChecksumSHA1": hashlib.sha1(body).digest(),
            "ChecksumSHA256": hashlib.sha256(body).digest(),
        }
        for name, digest in right.items():
            proxy.put_object(**place, Body=b"old")
            wrong = base64.b64encode(bytes([digest[0] ^ 1]) + digest[1:]).decode()
            assert refusal(proxy.put_object, **place, Body=body, **{name: wrong}) == "BadDigest"
            assert read(bucket, "k") == b"old"
            proxy.put_object(**place, Body=body, **{name: base64.b64encode(digest).decode()})
            assert read(bucket, "k") == body
    assert proxy.head_object(**place, ChecksumMode="ENABLED")["ChecksumSHA256"] == base64.b64encode(digest).decode()
    assert "ChecksumSHA256" not in backend.head_object(**place, ChecksumMode="ENABLED")

    url = urllib.parse.urlsplit(proxy.generate_presigned_url("put_object", place))
    with socket.create_connection((url.hostname, url.port)) as connection:
        head = f"PUT {url.path}?{url.query} HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Length: {MIB}\r\n\r\n"
        connection.sendall(head.encode() + bytes(MIB - 1))
        connection.shutdown(socket.SHUT_WR)
        assert not connection.recv(100).startswith(b"HTTP/1.1 200")
    assert read(bucket, "k") == body


def what_arrives(bucket, key, **options):
    """The bytes that a client got before the error, which there must be."""
    received = b""
    try:
        for piece in proxy.get_object(Bucket=bucket, Key=key, **options)["Body"].iter_chunks():
            received += piece
    except BROKEN:
        return received
    except proxy.exceptions.ClientError as error:
        assert error.response["Error"]["Code"] == "ObjectNotAuthentic"
        return received
    raise AssertionError(f"{key} was read")


def tampering():
    bucket, other_bucket = new_bucket(), new_bucket()
    frame = 65536 + 24
    contents = {"empty": b"", "small": data(100), "frames": data(4 * 65536), "parts": data(5 * MIB) + data(9)}
    for key, content in contents.items():
        if key == "parts":
            in_parts(bucket, key, {1: content[:-9], 2: content[-9:]})
        else:
            proxy.put_object(Bucket=bucket, Key=key, Body=content)
        stored = read(bucket, key, backend)
        metadata = backend.head_object(Bucket=bucket, Key=key)["Metadata"]

        def flipped(place, stored=stored):
            return stored[:place] + bytes([stored[place] ^ 1]) + stored[place + 1 :]

        changed = [flipped(0), flipped(len(stored) // 2), flipped(len(stored) - 1), stored[:-1], stored + b"x"]
        if len(stored) > 3 * frame:
            changed += [
                stored[frame : 2 * frame] + stored[:frame] + stored[2 * frame :],
                stored[:frame] + stored[2 * frame :],
            ]
        for body in changed:
            backend.put_object(Bucket=bucket, Key=key, Body=body, Metadata=metadata)
            assert content.startswith(what_arrives(bucket, key))
        backend.put_object(Bucket=bucket, Key=key, Body=stored, Metadata=metadata)
        assert read(bucket, key) == content
        for elsewhere, name in [(bucket, "renamed"), (other_bucket, key)]:
            backend.put_object(Bucket=elsewhere, Key=name, Body=stored, Metadata=metadata)
            assert what_arrives(elsewhere, name) == b""
        backend.put_object(Bucket=bucket, Key=key, Body=content)
        assert what_arrives(bucket, key) == b"" and refusal(proxy.head_object, Bucket=bucket, Key=key) == "403"


for case in sys.argv[1:]:
    globals()[case]()
