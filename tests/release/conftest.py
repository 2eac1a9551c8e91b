import pytest

from tests.release.session import Session
from tests.support.release import extract_release


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return extract_release(tmp_path_factory.mktemp("release"))


@pytest.fixture
def session(release, tmp_path):
    with Session(release, tmp_path) as session:
        yield session
