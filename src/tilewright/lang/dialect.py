"""`.tw` files: Python with `|>`, bare names of sizes, and trailing hints.

Each `|>` is read as a `|` of the same width, and the syntax tree is then rewritten. So every line
and column, in errors too, is the file's own.
"""

import ast
import builtins
import io
import operator
import os
import sys
import tokenize
from contextlib import suppress
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from tilewright import lang
from tilewright.errors import InputError

Position = tuple[int, int]  # a line, and a column in UTF-8


def import_file(path: str | os.PathLike[str], name: str | None = None) -> ModuleType:
    """Run a `.tw` file, and return it as a module."""
    path = Path(path).expanduser()
    try:
        source = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8: save it as UTF-8") from None
    module = ModuleType(name or path.stem)
    # Python's own `sum`, `max` and the like keep their meaning.
    given = {each: getattr(lang, each) for each in lang.__all__ if not hasattr(builtins, each)}
    tw = import_module("tilewright")
    vars(module).update(given, tw=tw, matmul=operator.matmul, __file__=str(path), __jit__=lang.jit)
    code = compile(parse(source, str(path)), str(path), "exec", dont_inherit=True)
    previous = sys.modules.get(module.__name__)
    sys.modules[module.__name__] = module  # where dataclasses look for it
    try:
        exec(code, vars(module))
    finally:
        del sys.modules[module.__name__]
        sys.modules.update({module.__name__: previous} if previous else {})
    return module


def parse(source: str, filename: str) -> ast.Module:
    lines, pipes, tokens = source.split("\n"), list[Position](), list[tokenize.TokenInfo]()
    with suppress(tokenize.TokenError, SyntaxError):  # the parser says it better
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            tokens.append(token)
    for bar, arrow in pairwise(tokens):
        if (bar.string, arrow.string, bar.end) == ("|", ">", arrow.start):
            line, column = arrow.start
            text = lines[line - 1]
            lines[line - 1] = f"{text[:column]} {text[column + 1 :]}"
            pipes.append((line, len(text[:column].encode())))
    if "\0" in source:
        raise InputError(f"{filename} has zero bytes: save it as UTF-8")
    tree = ast.parse("\n".join(lines), filename)
    constants = {
        node.id
        for statement in tree.body
        if isinstance(statement, ast.Assign | ast.AnnAssign)
        for node in ast.walk(statement)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id.isupper()
    }
    for function in [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]:
        has_tensors = _name_sizes(function, constants, filename)
        decorators = (getattr(each, "func", each) for each in function.decorator_list)
        if (
            has_tensors
            and function in tree.body
            and not any(_is_called(d, "jit") for d in decorators)
        ):
            function.decorator_list.append(ast.Name("__jit__", ast.Load()))
    rewritten: ast.Module = _Rewriter(pipes).visit(tree)
    return ast.fix_missing_locations(rewritten)


def _is_called(node: ast.AST, name: str) -> bool:
    """As `name` or `tw.name`."""
    return getattr(node, "id", getattr(node, "attr", None)) == name


def _name_sizes(function: ast.FunctionDef, constants: set[str], filename: str) -> bool:
    """Quote the names of its tensors' sizes, and bind them in its body. False if it has none."""
    parameters = [node for node in ast.walk(function.args) if isinstance(node, ast.arg)]
    annotations = [(each.arg, each.annotation) for each in parameters] + [("", function.returns)]
    used = {n.id for each in function.body for n in ast.walk(each) if isinstance(n, ast.Name)}
    used -= {each.arg for each in parameters}
    is_compiled = False
    for parameter, annotation in annotations:
        is_compiled |= annotation is not None and _is_called(annotation, "Tensor")
        if not (isinstance(annotation, ast.Subscript) and _is_called(annotation.value, "Tensor")):
            continue
        sizes = (
            annotation.slice.elts if isinstance(annotation.slice, ast.Tuple) else [annotation.slice]
        )
        is_compiled, origin = True, 0
        for axis, size in enumerate(sizes):
            origin = -len(sizes) if getattr(size, "value", None) is ... else origin
            is_sum = isinstance(size, ast.BinOp)
            if is_sum and {n.id for n in ast.walk(size) if isinstance(n, ast.Name)} - constants:
                place = filename, size.lineno, size.col_offset + 1, None
                raise SyntaxError("a size is one name or a number: give this one a name", place)
            if isinstance(size, ast.Name) and size.id not in constants:
                sizes[axis] = ast.copy_location(ast.Constant(size.id), size)
                if parameter and size.id in used:
                    used.remove(size.id)
                    (binding,) = ast.parse(f"{size.id} = {parameter}.shape[{origin + axis}]").body
                    for node in ast.walk(binding):
                        ast.copy_location(node, size)
                    function.body.insert(ast.get_docstring(function) is not None, binding)
        annotation.slice = ast.Tuple(sizes, ast.Load())
    return is_compiled


class _Rewriter(ast.NodeTransformer):
    def __init__(self, pipes: list[Position]) -> None:
        self._pipes = pipes

    def visit(self, node: ast.AST) -> Any:
        """A hint at the end is for the whole expression."""
        owner = node
        while place := _last_operand(owner):
            last = vars(owner)[place] if place in _SINGLE else vars(owner)[place][-1]
            if not _ends_with(last, node):
                break
            if _is_hinted(last):
                vars(owner)[place] = (
                    last.left if place in _SINGLE else [*vars(owner)[place][:-1], last.left]
                )
                node = ast.copy_location(ast.BinOp(cast(ast.expr, node), last.op, last.right), node)
                break
            owner = last
        return super().visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        """`x |> f(y)` is `f(x, y)`."""
        after = node.left.end_lineno or 0, node.left.end_col_offset or 0
        is_pipe = any(
            after <= pipe <= (node.right.lineno, node.right.col_offset) for pipe in self._pipes
        )
        self.generic_visit(node)
        if not is_pipe:
            return node
        call = node.right if isinstance(node.right, ast.Call) else ast.Call(node.right, [], [])
        call.args.insert(0, node.left)
        return ast.copy_location(call, node.right)


_SINGLE = "right", "operand", "orelse"


def _last_operand(node: ast.AST) -> str | None:
    """The field that an operator's text ends with."""
    fields = *_SINGLE, "comparators"
    return next(
        (each for each in fields if isinstance(node, ast.expr) and each in node._fields), None
    )


def _is_hinted(node: ast.AST) -> bool:
    is_product = isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult)
    return is_product and _is_called(getattr(vars(node)["right"], "func", node), "cuda")


def _ends_with(inner: Any, outer: Any) -> bool:
    """So it is in no brackets of its own."""
    return (inner.end_lineno, inner.end_col_offset) == (outer.end_lineno, outer.end_col_offset)
