import sys
import threading
from unittest import mock

from identity.graph import places


def test_the_place_is_the_users_line_and_not_a_librarys():
    through_a_library = mock.Mock(side_effect=places.place)
    found, line = through_a_library(), sys._getframe().f_lineno
    assert found == f"{__file__}:{line}"


def test_the_command_that_started_a_library_is_not_the_users_line():
    """Otherwise every graph of a server would be captured at its command's `sys.exit(main())`."""
    library = {"__name__": "server", "place": places.place}
    exec(compile("def main(): return place()", "/env/site-packages/server.py", "exec"), library)
    command = compile("found.append(main())", f"{sys.prefix}/bin/serve", "exec")
    scope = {"__name__": "__main__", "main": library["main"], "found": []}
    thread = threading.Thread(target=exec, args=[command, scope])  # It has no frame of this test.
    thread.start()
    thread.join()
    assert scope["found"] == ["/env/site-packages/server.py:1"]
