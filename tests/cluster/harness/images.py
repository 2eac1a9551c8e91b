"""The test node's images. Each is this Python environment, with this tree's code or that of another."""

import json
import sys
from pathlib import Path
from urllib.parse import quote

ROOT = Path(__file__).parents[3]

_SITE = str(Path(__file__).with_name("site"))


def register(cluster_folder, tag, tree, **variables):
    """From now on, images with this tag hold the packages of `tree`."""
    _record(cluster_folder, tag).write_text(json.dumps([str(tree), variables]))


def folders(cluster_folder, image):
    return [sys.base_prefix, sys.prefix, _SITE, *map(str, _packages(_read(cluster_folder, image)[0]))]


def variables(cluster_folder, image):
    tree, own = _read(cluster_folder, image)
    return {"PYTHONPATH": ":".join([_SITE, *(str(package.parent) for package in _packages(tree))])} | own


def _packages(tree):
    return sorted(file.parent for file in Path(tree).glob("*/pdserve_*/__init__.py"))


def _read(cluster_folder, image):
    record = _record(cluster_folder, image.rpartition(":")[2])
    return json.loads(record.read_text()) if record.exists() else (ROOT, {})


def _record(cluster_folder, tag):
    return cluster_folder / f"image-{quote(tag, safe='')}.json"
