import pytest

from pdserve_api import wire
from pdserve_api.link import WireVersionError, connect
from tests.support.workers import SECRET, served


async def test_a_link_of_another_wire_version_is_refused_by_name(model, caplog):
    """Release 0.1.0 has no version in its paths."""
    later = f"/wire/{wire.WIRE_VERSION + 1}"
    async with served(model, "prefill") as worker:
        for path in ("/link/router", "/link/peer", f"{later}/router", f"{later}/peer"):
            with pytest.raises(WireVersionError, match=f"it speaks wire version {wire.WIRE_VERSION}"):
                async with connect(worker.session, worker.url + path, SECRET, wire.ToRouter):
                    pass
    assert caplog.text.count("refused a link from 127.0.0.1") == 1
