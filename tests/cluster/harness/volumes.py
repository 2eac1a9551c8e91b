"""A pod's volumes, as folders in the cluster's private memory file system."""

import os
from pathlib import Path

from tests.cluster.harness.inputs import MissingError, field, read_data

_FROM_OBJECTS = ("secret", "configMap", "downwardAPI")


class Volumes:
    def __init__(self, pod):
        self._pod = pod
        self._group = pod.spec.get("securityContext", {}).get("fsGroup")
        self._folders, self._written, self._read_only = {}, {}, set()

    def mounts(self, container):
        """(source, target, read only) for each of a container's mounts."""
        return [
            (
                os.fspath(self._folders[mount["name"]] / mount.get("subPath", "")),
                mount["mountPath"],
                mount.get("readOnly", False) or mount["name"] in self._read_only,
            )
            for mount in container.get("volumeMounts", [])
        ]

    async def write(self, again=False):
        for volume in self._pod.spec.get("volumes", []):
            name = volume["name"]
            [(kind, source)] = ((key, value) for key, value in volume.items() if key != "name")
            if again and kind not in _FROM_OBJECTS:
                continue
            if kind == "hostPath":
                self._folders[name] = _existing(source["path"])
                continue
            if kind == "persistentVolumeClaim":
                self._folders[name] = await self._claimed(source["claimName"])
                continue
            folder = self._folders[name] = self._pod.scratch / f"volume-{name}"
            folder.mkdir(exist_ok=True)
            if kind == "emptyDir":
                folder.chmod(0o777)
                continue
            self._read_only.add(name)
            files = {}
            for part in source["sources"] if kind == "projected" else [{kind: source}]:
                files |= {folder / path: content for path, content in (await self._files(part)).items()}
            for path, content in files.items():
                self._replace(path, content, source["defaultMode"])
            for path in self._written.get(name, set()) - files.keys():
                path.unlink(missing_ok=True)
            self._written[name] = set(files)

    async def _claimed(self, name):
        """The folder of the hostPath volume that is bound to the claim, given to the pod's `fsGroup`."""
        api = self._pod.api
        claim = await api.call(
            "GET", f"/api/v1/namespaces/{self._pod.namespace}/persistentvolumeclaims/{name}"
        )
        if claim is None:
            raise MissingError(f"claim {name} not found")
        volume = await api.call("GET", f"/api/v1/persistentvolumes/{claim['spec']['volumeName']}")
        folder = _existing(volume["spec"]["hostPath"]["path"])
        if self._group is not None:
            os.chown(folder, -1, self._group)
            folder.chmod(folder.stat().st_mode | 0o2070)
        return folder

    async def _files(self, part):
        pod = self._pod
        [(kind, source)] = part.items()
        if kind == "serviceAccountToken":
            return {source["path"]: await self._token()}
        if kind == "downwardAPI":
            return {
                item["path"]: field(pod, item["fieldRef"]["fieldPath"]).encode() for item in source["items"]
            }
        if kind not in _FROM_OBJECTS:
            raise MissingError(f"the test node does not imitate {kind} volumes")
        name, optional = source.get("secretName") or source["name"], source.get("optional")
        data = await read_data(pod, kind, name, optional)
        paths = {item["key"]: item["path"] for item in source.get("items", [])} or {key: key for key in data}
        if (absent := paths.keys() - data.keys()) and not optional:
            raise MissingError(f"{kind} {name} lacks {sorted(absent)}")
        return {path: data[key] for key, path in paths.items() if key in data}

    async def _token(self):
        pod = self._pod
        account = f"/api/v1/namespaces/{pod.namespace}/serviceaccounts/{pod.spec['serviceAccountName']}"
        holder = {"apiVersion": "v1", "kind": "Pod", "name": pod.name}
        request = {"spec": {"boundObjectRef": holder, "expirationSeconds": 86400}}
        try:
            reply = await pod.api.call("POST", f"{account}/token", request)
        except RuntimeError as error:  # as in a namespace that is being deleted
            raise MissingError(str(error)) from None
        if reply is None:
            raise MissingError(f"{account} not found")
        return reply["status"]["token"].encode()

    def _replace(self, path, content, mode):
        if path.exists() and path.read_bytes() == content:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        fresh = self._pod.scratch / "fresh"
        fresh.write_bytes(content)
        fresh.chmod(mode if self._group is None else mode | 0o440)
        os.chown(fresh, 0, self._group or 0)
        fresh.replace(path)


def _existing(path):
    if not Path(path).exists():
        raise MissingError(f"the host has no {path}")
    return Path(path)
