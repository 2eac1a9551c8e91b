"""Reads the operator's configuration, which the chart passes in environment variables."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, Json, ValidationError

from pdserve_api.errors import UserError

_PREFIX = "PDSERVE_"


class Settings(BaseModel, frozen=True):
    """The operator's settings, each from the variable `PDSERVE_` plus its name in capitals."""

    pod_ip: str
    pod_name: str
    pod_namespace: str
    worker_image: str
    router_image: str
    image_pull_secrets: str = ""  # names, with commas between them
    watch_namespace: str | None = None  # None: all
    scraper_peers: Json[list[dict[str, Any]]] = []  # as in a NetworkPolicy
    webhook_port: int = Field(9443, ge=1, le=65535)
    http_port: int = Field(8080, ge=1, le=65535)
    cert_dir: Path = Path("/etc/pdserve/tls")
    lease_name: str = "pdserve-operator"


def read_settings(environment: Mapping[str, str]) -> Settings:
    given = {name: environment.get(_PREFIX + name.upper()) for name in Settings.model_fields}
    try:
        return Settings.model_validate({name: value for name, value in given.items() if value})
    except ValidationError as error:
        problems = (f"{_PREFIX}{str(each['loc'][0]).upper()}: {each['msg']}" for each in error.errors())
        raise UserError("; ".join(problems)) from None
