import logging
import os

import pytest

from pdserve_api import UserError
from pdserve_api.key_format import TenantSettings
from pdserve_api.keys import KeyFile, api_keys, authorization, client_api_key, has_secret, offered_api_key


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.delenv("PDSERVE_API_KEY", raising=False)
    monkeypatch.setenv("PDSERVE_API_KEY_FILE", str(tmp_path / "keys"))
    return tmp_path / "keys"


def accepts(keys, token):
    return offered_api_key({"Authorization": f"Bearer {token}"}, keys) == token


@pytest.mark.parametrize(
    "content",
    [
        b"one\ntwo#2",
        b"\xef\xbb\xbfone\r\n\xef\xbb\xbftwo#2\r\n\r\n",
        "one\r\ntwo#2\r\n".encode("utf-16"),
        "# clés\r  one\t# Ann's\r\rtwo#2\xa0\rone\r#three".encode(),
    ],
)
def test_key_files_as_people_save_them(path, content):
    path.write_bytes(content)
    assert api_keys().keys() == ("one", "two#2")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds no key"),
        ("# sesame\n", "holds no key"),
        ("good\nopen sesame", "line 2: a key must be printable ASCII without spaces"),
        ("sesame\N{ZERO WIDTH SPACE}", "line 1: a key must be printable ASCII"),
        ('"sesame"', "without quotes"),
        ("sesame,other", "one a line"),
        ("sesame" * 200, "at most 1,024 characters"),
        ("".join(f"sesame{number}\n" for number in range(257)), "the limit is 256"),
        ("sesame\n" * 10_000, "larger than 64 KiB"),
        ("name=sesame maxRequests=1", "the key comes first"),
        ("sesame maxrequests=1", "only name=NAME, maxRequests=N"),
        ("sesame name = a", "write name=NAME"),
        ('sesame name="a"', "write name=NAME"),
        ("sesame maxRequests=0", "from 1 to 1000000"),
        ("sesame tokensPerMinute=10k", "write tokensPerMinute=N"),
        ("sesame priority=1 priority=2", "given twice"),
        ("sesame name=a\nsesame name=b", "line 2: an earlier line has this key"),
        ("sesame name=a priority=1\ngood name=a priority=2", "line 2: an earlier line gives this name"),
        ("sesame name=sesame", "a name must differ from every key"),
    ],
    ids=range(19),
)
def test_a_bad_file_stops_a_start_and_later_revokes_what_it_lacks(path, content, cause, caplog):
    path.write_text("first")
    keys = api_keys()
    path.write_text(content)
    with pytest.raises(UserError, match=cause) as refusal:
        api_keys()
    assert [accepts(keys, token) for token in ("first", "sesame", "good", "")] == [False] * 4
    assert caplog.text.count(cause) == 1
    assert "sesame" not in str(refusal.value) + caplog.text


def test_keys_of_one_name_share_their_options_and_a_bad_line_does_not_lift_them(path):
    path.write_text(
        "old name=a maxRequests=2  # Ann\nnew\tpriority=-1 name=a\nown== tokensPerMinute=9\nplain"
    )
    keys, named = api_keys(), TenantSettings("a", max_requests=2, priority=-1)
    unnamed = {"own==": TenantSettings(tokens_per_minute=9), "plain": TenantSettings()}
    assert keys.tenants == {"old": named, "new": named} | unnamed
    path.write_text("old name=a maxRequests=many")
    assert keys.keys() == ("old",) and keys.tenants["old"] == named


def test_a_bad_line_spares_the_keys_that_stay(path):
    path.write_text("stays\nleaves")
    keys = api_keys()
    path.write_text("stays\n# leaves\nnew\nopen sesame")
    assert keys.keys() == ("stays",)


def test_an_emptied_file_of_secrets_lets_nobody_link(path):
    path.write_text("secret")
    secret = KeyFile(path, 4)
    headers = authorization(secret)
    path.write_text("")
    assert not has_secret(headers, secret) and not has_secret(authorization(secret), secret)


def test_a_mounted_secret_changes_by_a_swap_of_symbolic_links(path, caplog):
    def mount(name, content):
        path.with_name(name).write_text(content)
        path.with_name("next").symlink_to(name)
        path.with_name("next").replace(path)

    caplog.set_level(logging.INFO)
    mount("a", "0ld-key")
    keys = api_keys()
    mount("b", "0ld-key\nn3w-key")
    assert accepts(keys, "0ld-key") and accepts(keys, "n3w-key")
    mount("c", "n3w-key")
    assert not accepts(keys, "0ld-key")
    path.unlink()
    assert not accepts(keys, "n3w-key")
    mount("d", "n3w-key")
    assert accepts(keys, "n3w-key")
    assert "has changed" in caplog.text and "-key" not in caplog.text.replace(str(path), "")


def test_processes_link_while_their_files_share_a_secret(tmp_path):
    def holding(*secrets):
        (file := tmp_path / "-".join(secrets)).write_text("\n".join(secrets))
        return KeyFile(file, 4)

    old, both, new = holding("old"), holding("old", "new"), holding("new")
    for one, other, links in [(old, both, True), (both, new, True), (old, new, False)]:
        assert has_secret(authorization(one), other) == has_secret(authorization(other), one) == links
    assert not offered_api_key(authorization(both), new)  # a client gets one guess a request


@pytest.mark.parametrize(
    "header", ["", "Bearer", "Bearer sesam", "Bearer sesame1", "Basic sesame", "Bearer é"]
)
def test_only_the_very_key_is_accepted(header):
    assert offered_api_key({"Authorization": "bearer  sesame "}, "sesame")
    assert not offered_api_key({"Authorization": header, "x-api-key": header}, "sesame")
    assert offered_api_key({"Authorization": header, "x-api-key": "sesame"}, "sesame")
    assert not has_secret({"x-api-key": "sesame"}, "sesame")


def test_the_router_prefers_the_file_and_a_client_the_variable(path, monkeypatch):
    path.write_text("first\nsecond")
    assert client_api_key() == "first"
    monkeypatch.setenv("PDSERVE_API_KEY", "mine\n")
    assert client_api_key() == "mine"
    assert not accepts(api_keys(), "mine")


def test_a_wrong_variable_never_opens_the_router_or_shows_the_key(path, monkeypatch):
    os.mkfifo(path)
    with pytest.raises(UserError, match="not a regular file"):
        api_keys()
    monkeypatch.setenv("PDSERVE_API_KEY_FILE", "sesame")
    with pytest.raises(UserError, match="names no file") as refusal:
        api_keys()
    assert "sesame" not in str(refusal.value)
    monkeypatch.setenv("PDSERVE_API_KEY_FILE", "")
    monkeypatch.setenv("PDSERVE_API_KEY", " ")
    with pytest.raises(UserError, match="printable ASCII"):
        api_keys()
