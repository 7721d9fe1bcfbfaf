from identity.cli import main

main(prog_name="python -m identity")
