"""What a container is given: its environment, and the objects that it refers to."""

import base64
import re
import sys

from tests.cluster.harness import images
from tests.cluster.harness.api import HOST, PORT

HUB_PORT = 6444  # where pods look for the model hub; a test may put a stand-in there


class MissingError(Exception):
    """A container cannot start yet."""


async def read_data(pod, kind, name, optional):
    """A Secret's or ConfigMap's keys, with their values as bytes."""
    body = await pod.api.call("GET", f"/api/v1/namespaces/{pod.namespace}/{kind.lower()}s/{name}")
    if body is None:
        if optional:
            return {}
        raise MissingError(f'{kind.lower()} "{name}" not found')
    decode = base64.b64decode if kind == "secret" else str.encode
    return {key: decode(value) for key, value in body.get("data", {}).items()}


def field(pod, path):
    """A value of the downward API."""
    if path in ("status.podIP", "status.podIPs"):
        return pod.address
    if path == "status.hostIP":
        return HOST
    section, name, key = re.fullmatch(r"(\w+)\.(\w+)(?:\['(.+)'\])?", path).groups()
    value = pod.body[section].get(name, {})
    if key:
        return value.get(key, "")
    if isinstance(value, dict):
        return "\n".join(f'{key}="{text}"' for key, text in sorted(value.items()))
    return value


def expand(text, variables):
    """`$(NAME)` becomes its value if it has one, and `$$` becomes `$`."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)",
        lambda match: "$" if match[0] == "$$" else variables.get(match[1], match[0]),
        text,
    )


async def environment(pod, container):
    variables = {
        "PATH": f"{sys.prefix}/bin:/usr/local/bin:/usr/bin:/bin",
        "HOME": "/tmp",
        "USER": "pdserve",
        "HOSTNAME": pod.name[:63],
        "LANG": "C.UTF-8",
        "HF_ENDPOINT": f"http://{HOST}:{HUB_PORT}",
        "KUBERNETES_SERVICE_HOST": HOST,
        "KUBERNETES_SERVICE_PORT": str(PORT),
    } | images.variables(pod.cluster_folder, container["image"])
    for source in container.get("envFrom", []):
        kind = "secret" if "secretRef" in source else "configMap"
        reference = source[f"{kind}Ref"]
        data = await read_data(pod, kind, reference["name"], reference.get("optional"))
        variables |= {source.get("prefix", "") + key: value.decode() for key, value in data.items()}
    for entry in container.get("env", []):
        if "valueFrom" not in entry:
            variables[entry["name"]] = expand(entry.get("value", ""), variables)
        elif (value := await _value_from(pod, entry["valueFrom"])) is not None:
            variables[entry["name"]] = value
    return variables


async def _value_from(pod, source):
    [(kind, reference)] = source.items()
    if kind == "fieldRef":
        return field(pod, reference["fieldPath"])
    if kind not in ("secretKeyRef", "configMapKeyRef"):
        raise MissingError(f"the test node does not imitate {kind}")
    kind, name, key = kind.removesuffix("KeyRef"), reference["name"], reference["key"]
    data = await read_data(pod, kind, name, reference.get("optional"))
    if key in data:
        return data[key].decode()
    if reference.get("optional"):
        return None
    raise MissingError(f"couldn't find key {key} in {kind[0].upper()}{kind[1:]} {pod.namespace}/{name}")
