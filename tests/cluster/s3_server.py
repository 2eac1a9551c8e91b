"""A real S3 server, SeaweedFS, on loopback."""

import contextlib
import json
import socket
import subprocess
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.cluster.harness.cluster import TOOLS, eventually

BUCKET = "models"

_KEYS = {"accessKey": "tester", "secretKey": "only-for-this-test"}
_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


@contextlib.contextmanager
def serve_s3(folder):
    """Yields a client, and the variables that lead another only there."""
    with contextlib.ExitStack() as stack:
        taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _PORTS]
        ports = {name: each.getsockname()[1] for name, each in zip(_PORTS, taken, strict=True)}
    identity = {"name": "tester", "credentials": [_KEYS], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [TOOLS / "weed", "server", "-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-dir=."]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none"]
    command += ["-master.volumeSizeLimitMB=1024", *(f"-{name}={port}" for name, port in ports.items())]
    variables = {
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": _KEYS["accessKey"],
        "AWS_SECRET_ACCESS_KEY": _KEYS["secretKey"],
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(folder / "absent"),
        "AWS_SHARED_CREDENTIALS_FILE": str(folder / "absent"),
    }
    client = boto3.Session(*_KEYS.values(), region_name="us-east-1").client(
        "s3", endpoint_url=variables["AWS_ENDPOINT_URL_S3"], config=Config(retries={"max_attempts": 0})
    )

    def answer(request, **fields):
        assert server.poll() is None, (folder / "log").read_text()
        with contextlib.suppress(BotoCoreError, ClientError):
            return request(Bucket=BUCKET, **fields)

    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env={"HOME": str(folder)}, stdout=log, stderr=log) as server,
    ):
        try:
            eventually(lambda: answer(client.create_bucket), "the S3 server", 60)
            # For about 15 s after its start it is still making volumes, and large writes wait or fail.
            eventually(
                lambda: answer(client.put_object, Key="probe", Body=bytes(2**24)), "a large write", 120
            )
            yield client, variables
        finally:
            server.kill()
            for port in ports.values():  # it has no option for where these go
                for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    path.unlink()
