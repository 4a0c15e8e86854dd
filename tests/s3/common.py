"""Clients for the proxy and for its backend, from the variables that `scripts/demo --s3` sets too."""

import json
import os
import random
import uuid

import boto3
import botocore.config
import botocore.exceptions

MIB = 1 << 20
BROKEN = (botocore.exceptions.BotoCoreError, ConnectionError)


def client(settings=None, **options):
    config = botocore.config.Config(retries={"total_max_attempts": 1}, **(settings or {}))
    return boto3.client("s3", config=config, **options)


proxy = client()
backend = client(
    endpoint_url=os.environ["BACKEND_URL"],
    aws_access_key_id=os.environ["BACKEND_ACCESS_KEY"],
    aws_secret_access_key=os.environ["BACKEND_SECRET_KEY"],
)


def backend_credentials_without(*actions):
    """Temporary credentials from MinIO, in JSON as the store holds them."""
    sts = boto3.client(
        "sts",
        endpoint_url=os.environ["BACKEND_URL"],
        aws_access_key_id=os.environ["BACKEND_ACCESS_KEY"],
        aws_secret_access_key=os.environ["BACKEND_SECRET_KEY"],
    )
    statements = [
        {"Effect": effect, "Action": names, "Resource": "arn:aws:s3:::*"}
        for effect, names in [("Allow", ["s3:*"]), ("Deny", actions)]
    ]
    policy = json.dumps({"Version": "2012-10-17", "Statement": statements})
    given = sts.assume_role(RoleArn="arn:aws:iam::0:role/unused", RoleSessionName="test", Policy=policy)["Credentials"]
    names = {"access_key": "AccessKeyId", "secret_key": "SecretAccessKey", "session_token": "SessionToken"}
    return json.dumps({field: given[name] for field, name in names.items()})


def new_bucket(s3=proxy):
    name = f"b{uuid.uuid4().hex[:12]}"
    s3.create_bucket(Bucket=name)
    return name


def data(size, seed=0):
    return random.Random(f"{size} {seed}").randbytes(size)


def read(bucket, key, s3=proxy, **options):
    return s3.get_object(Bucket=bucket, Key=key, **options)["Body"].read()


def refusal(call, *arguments, **options):
    """The error's code."""
    try:
        call(*arguments, **options)
    except botocore.exceptions.ClientError as error:
        return error.response["Error"]["Code"]
    raise AssertionError(f"{call.__name__} was not refused")


def sizes(bucket, s3=proxy, listing="list_objects_v2", page=1000):
    pages = s3.get_paginator(listing).paginate(Bucket=bucket, PaginationConfig={"PageSize": page})
    return {entry["Key"]: entry["Size"] for page in pages for entry in page.get("Contents", [])}


def upload_in_parts(bucket, key, parts, s3=proxy, **options):
    """`parts` has each part's content by its number, in the order in which to send them."""
    upload = {"Bucket": bucket, "Key": key}
    upload["UploadId"] = s3.create_multipart_upload(**upload, **options)["UploadId"]
    etags = {number: s3.upload_part(**upload, PartNumber=number, Body=body)["ETag"] for number, body in parts.items()}
    return complete(upload, etags, s3)


def complete(upload, etags, s3=proxy, **options):
    parts = [{"PartNumber": number, "ETag": etag} for number, etag in sorted(etags.items())]
    return s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts}, **options)
