"""The dotted names that a function reads from outside itself."""

import ast
import dis
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

Name = tuple[str, ...]  # such as ("cfg", "SCALE")


class Names(NamedTuple):
    read: Sequence[Name]
    imported: Sequence[str]  # the modules that it imports as it runs
    assigned: frozenset[str] = frozenset()  # locals, which may also be among the names read


@lru_cache(maxsize=1024)
def in_source(source: str) -> Names:
    """For a kernel, whose text Triton walks with scopes of its own."""
    function = ast.parse(source).body[0]
    assert isinstance(function, ast.FunctionDef)
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    read, assigned = dict[Name, None](), set()
    waiting: list[ast.AST] = [function]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            assigned.add(node.id)
        elif name := _dotted(node):
            read[name] = None
        else:
            waiting += ast.iter_child_nodes(node)
    return Names([name for name in read if name[0] not in parameters], (), frozenset(assigned))


def _dotted(node: ast.AST) -> Name | None:
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(owner, name) | ast.Call(
            ast.Name("getattr" | "hasattr"),
            [owner, ast.Constant(str(name))] | [owner, ast.Constant(str(name)), ast.Constant()],
        ):
            return (start := _dotted(owner)) and (*start, name)
    return None


@lru_cache(maxsize=1024)
def in_code(code: CodeType) -> Names:
    """For a function that Python runs. Its file may have been edited since it was imported."""
    read: list[Name] = []
    imported, is_open = [], False
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if operation in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
            read.append((argument,))
            is_open = True
        elif operation in ("LOAD_ATTR", "LOAD_METHOD") and is_open:
            read[-1] += (argument,)
        elif operation != "EXTENDED_ARG":
            is_open = False
            if operation == "IMPORT_NAME":
                imported.append(argument)
    for inner in (in_code(each) for each in code.co_consts if isinstance(each, CodeType)):
        read += inner.read
        imported += inner.imported
    return Names(list(dict.fromkeys(read)), imported)
