import os
import sysconfig

from identity.search_path import without_project
from tests.support import REPO


def test_the_working_directory_and_the_scripts_are_left_out(workdir):
    folders = ["", ".", str(workdir), "app", "lib"]
    assert without_project(folders, "app/job.py") == ["lib"]


def test_a_script_among_what_we_need_takes_nothing_away(workdir):
    """`python -m cProfile job.py` has a script in the standard library."""
    for folder in os.path.dirname(os.__file__), sysconfig.get_path("purelib"), str(REPO):
        assert without_project([folder], f"{folder}/cProfile.py") == [folder]
