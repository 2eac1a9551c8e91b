import pytest

from tests.router.rig import Rig


@pytest.fixture
async def unstarted():
    async with Rig() as rig:
        yield rig


@pytest.fixture
async def rig(unstarted):
    await unstarted.start()
    return unstarted
