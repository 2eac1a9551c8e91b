"""Finds workers on a cluster, where a headless Service's name resolves to its pods' addresses."""

import asyncio
import itertools
import logging
import socket

from pdserve_api.launch import ClusterRouting, WorkerAddress, http_url
from pdserve_api.wire import Role
from pdserve_router.fleet.links import Links

logger = logging.getLogger(__name__)


async def follow_dns(cluster: ClusterRouting, links: Links, interval: float) -> None:
    found: dict[Role, list[WorkerAddress]] = {}
    while True:
        for role, name in cluster.services.items():
            if (hosts := await _resolve(name)) is not None:
                found[role] = [WorkerAddress(role=role, url=http_url(h, cluster.worker_port)) for h in hosts]
        # DNS only introduces workers. One that still answers keeps its requests, whatever DNS says.
        links.update(itertools.chain(links.linked, links.partners, *found.values()))
        await asyncio.sleep(interval)


async def _resolve(name: str) -> list[str] | None:
    """None if the resolver failed, which says nothing about the pods."""
    try:
        entries = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except OSError as error:
        if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA):
            return []
        logger.warning("cannot resolve %s: %s", name, error)
        return None
    return sorted({str(entry[4][0]) for entry in entries})
