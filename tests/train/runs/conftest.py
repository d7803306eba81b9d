import pytest

from tests.train.runs.jobs import Jobs


@pytest.fixture(scope="session")
def jobs(tmp_path_factory):
    jobs = Jobs(tmp_path_factory.mktemp("jobs"))
    with jobs.server:
        yield jobs
