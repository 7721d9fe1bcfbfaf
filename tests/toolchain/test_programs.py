"""Programs are run from processes that fork workers, as data loaders do."""

from tests.support import finish, start


def test_a_worker_forked_while_a_program_starts_does_not_hold_it_up():
    process = start("""
        import os, threading
        from identity.toolchain import programs

        os.environ["IDENTITY_COMPILE_TIMEOUT"] = "20"
        parent_is_done, done = os.pipe()
        forker_is_done = threading.Event()

        def fork_a_worker():
            if not os.fork():
                os.close(done)
                os.read(parent_is_done, 1)
                os._exit(0)
            forker_is_done.set()

        def once_the_pipes_exist(*arguments, start=subprocess.Popen._execute_child):
            threading.Thread(target=fork_a_worker).start()
            forker_is_done.wait(0.2)
            start(*arguments)

        subprocess.Popen._execute_child = once_the_pipes_exist
        print(programs.output_of(["echo", "ran"], {}))
        forker_is_done.wait()
    """)
    assert finish(process) == "ran"


def test_a_worker_that_exits_leaves_its_parents_files_alone():
    process = start("""
        import os, threading
        from identity.toolchain import scratch

        entered, exited = threading.Event(), threading.Event()

        def work():
            with scratch.folder() as folder:
                entered.set()
                exited.wait()
                print(folder.exists())
            print(folder.exists())

        threading.Thread(target=work).start()
        entered.wait()
        if os.fork():
            os.wait()
            exited.set()
    """)
    assert finish(process).split() == ["True", "False"]
