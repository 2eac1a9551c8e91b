import json

import msgspec
import pytest

from pdserve_api import UserError
from pdserve_api.records import read_records


class Line(msgspec.Struct):
    prompt: str


RECORDS = [{"prompt": "café 🙂\u2028], {\r\n", "id": 1}, {"prompt": "two"}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
FORMS = {
    "no last newline": "\n".join(LINES).encode(),
    "blank lines": "\r\n \r\n".join(["", *LINES, ""]).encode(),
    "joined files": "".join(f"\ufeff{line}\n" for line in LINES).encode(),
    "powershell": "\r\n".join(LINES).encode("utf-16"),
    "jq": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "a list": json.dumps(RECORDS, indent="\t").encode("utf-8-sig") + b"\n",
}


def read(tmp_path, content):
    (path := tmp_path / "records").write_bytes(content)
    return [record.prompt for _, record in read_records(path, Line, "EXAMPLE")]


@pytest.mark.parametrize("form", FORMS)
def test_records_as_people_save_them(tmp_path, form):
    assert read(tmp_path, FORMS[form]) == [record["prompt"] for record in RECORDS]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"prompt": "a"}\n\nHello', "line 3, must be like EXAMPLE"),
        (b'[\n{"prompt": "a"},\n{"Prompt": "b"}\n]', "line 3.*missing required field `prompt`"),
        (b'[{"prompt": "a"}', "does not end with"),
        (b'{"prompt": "a"}\n{"prompt": "b', "line 2"),
        (b'{"prompt": "a", "prompt": "b"}', "twice"),
        (b'{"prompt": "caf\xe9"}', "line 1: not UTF-8"),
        (b'{"prompt": ' + b"[" * 100_000, "line 1"),
    ],
    ids=range(7),
)
def test_a_refusal_names_the_line(tmp_path, content, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, content)
