"""Reading what a report holds from the machine, from a process and from the compilers."""
