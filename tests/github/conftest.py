import pytest
from mock_github import MockGitHub
from team_repository import Repository


@pytest.fixture
def github(tmp_path):
    (tmp_path / "origin").mkdir()
    with MockGitHub(tmp_path / "origin").serving() as mock:
        yield mock


@pytest.fixture
def repository(github, tmp_path):
    return Repository(github, tmp_path)
