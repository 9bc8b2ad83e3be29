"""Rewrites a kernel's function so that it reports its control flow to a `Follower` while Python runs it.

    for i in range(n):          follower.enter_loop(site, range(n))
        t += load(i)            if follower.merges(site, "t"): t = follower.merged(site, "t", t)
                                for i in follower.steps(site):
                                    t += load(i)
                                    if follower.merges(site, "t"): t = follower.merged(site, "t", t)
                                follower.leave(site)

The result keeps the function's file, lines and local names, so tracebacks and debuggers show the user's own code.
"""

import ast
from collections.abc import Collection
from copy import copy
from types import CodeType
from typing import Any

from tilery.tile.frontend.control_tree import Site, site_of
from tilery.tile.frontend.names import changed_names, local_names, may_change_a_list
from tilery.tile.language.function import TileFunction

FOLLOWER = "<follower>"
"""The global through which the rewritten code finds its follower. No name of the user's can be spelled so."""


def instrumented(function: TileFunction, skipped: Collection[ast.stmt]) -> CodeType:
    """The code of the rewritten function. The `skipped` statements are left as they are."""
    tree, original = function.source.tree, function.python.__code__
    # The outer function never runs. It makes the kernel's captured names free variables again.
    module: Any = ast.parse(
        f"def outer({', '.join(original.co_freevars)}):\n def inner({', '.join(function.parameters)}): pass"
    )
    inner = ast.copy_location(module.body[0].body[0], tree)
    inner.name, inner.body = "<kernel>", _Instrumenter(local_names(tree), skipped).block(tree.body)
    code = compile(module, original.co_filename, "exec", dont_inherit=True)
    return _nested_code(_nested_code(code)).replace(co_name=original.co_name)


def _nested_code(code: CodeType) -> CodeType:
    return next(each for each in code.co_consts if isinstance(each, CodeType))


def _hook(method: str, *arguments: Any) -> ast.Call:
    """A call of one of the follower's methods. An argument is an expression, or a constant such as a site."""
    callee = ast.Attribute(ast.Name(FOLLOWER, ast.Load()), method, ast.Load())
    return ast.Call(callee, [each if isinstance(each, ast.expr) else ast.Constant(each) for each in arguments], [])


class _Instrumenter(ast.NodeTransformer):
    """Each `visit_` method mirrors the front end's method of that name."""

    def __init__(self, local: frozenset[str], skipped: Collection[ast.stmt]) -> None:
        self._local, self._skipped = local, skipped
        self._loops: list[ast.stmt] = []

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        block: list[ast.stmt] = self.generic_visit(ast.Module(statements, [])).body
        return block

    def visit(self, node: ast.AST) -> Any:
        if node in self._skipped:
            return node
        result = super().visit(node)
        if _is_read(node) and isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call | ast.BinOp):
            result = _hook("unboxed", result)
        if isinstance(node, ast.expr | ast.stmt):
            for each in result if isinstance(result, list) else [result]:
                _place(each, node.lineno)
        return result

    def generic_visit(self, node: ast.AST) -> Any:
        """Works on a copy, because the front end goes on using the tree."""
        twin = copy(node)
        vars(twin).update({name: list(value) for name, value in ast.iter_fields(node) if isinstance(value, list)})
        return super().generic_visit(twin)

    def _merges(self, node: ast.stmt) -> list[ast.stmt]:
        """A name is read only if the front end merged it, for any other may have no value yet."""
        site, names = (
            site_of(node),
            sorted(self._local) if may_change_a_list(node) else changed_names(node, self._local),
        )
        return [
            ast.If(
                _hook("merges", site, name),
                [ast.Assign([ast.Name(name, ast.Store())], _hook("merged", site, name, ast.Name(name, ast.Load())))],
                [],
            )
            for name in names
        ]

    def _loop(self, node: ast.For | ast.While) -> Any:
        self._loops.append(node)
        loop = self.generic_visit(node)
        self._loops.pop()
        loop.body += self._merges(node)
        return loop

    def visit_Break(self, node: ast.Break | ast.Continue) -> list[ast.stmt]:
        return [*self._merges(self._loops[-1]), node]

    visit_Continue = visit_Break

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        site, branch = site_of(node), self.generic_visit(node)
        branch.test = _hook("enter_branch", site, branch.test)
        # Each arm merges on its own last line. After the join, Python would pick either arm's line for a debugger.
        for arm, given in ((branch.body, node.body), (branch.orelse, node.orelse)):
            for statement in (*self._merges(node), ast.Expr(_hook("leave", site))):
                _place(statement, (given[-1] if given else node).lineno)
                arm.append(statement)
        return [branch]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        site, loop = site_of(node), self._loop(node)
        entry, loop.iter = _hook("enter_loop", site, loop.iter), _hook("steps", site)
        return [ast.Expr(entry), *self._merges(node), loop, _unseen(ast.Expr(_hook("leave", site)))]

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        site, loop = site_of(node), self._loop(node)
        loop.test = ast.BoolOp(ast.And(), [_hook("begin_iteration", site), loop.test])
        return [
            ast.Expr(_hook("enter_loop", site)),
            *self._merges(node),
            loop,
            _unseen(ast.Expr(_hook("leave", site))),
        ]

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        return ast.Expr(_hook("check", self.visit(node.test), self.visit(node.msg) if node.msg else ""))

    def visit_Assign(self, node: ast.Assign) -> Any:
        assignment = self.generic_visit(node)
        if all(isinstance(target, ast.Tuple | ast.List) for target in node.targets):
            assignment.value = _hook("members", assignment.value)
        return assignment

    def visit_Starred(self, node: ast.Starred) -> Any:
        return ast.Starred(_hook("members", self.visit(node.value)), node.ctx) if _is_read(node) else node

    def visit_comprehension(self, node: ast.comprehension) -> Any:
        clause = self.generic_visit(node)
        clause.iter = _hook("members", clause.iter)
        return clause

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        return self.generic_visit(ast.ListComp(node.elt, node.generators))

    def visit_Call(self, node: ast.Call) -> Any:
        call = self.generic_visit(node)
        call.func = _hook("callee", site_of(node), call.func)
        return call

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return _hook("negated", self.visit(node.operand)) if isinstance(node.op, ast.Not) else self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return _either(site_of(node), *map(self.visit, (node.test, node.body, node.orelse)))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        result: ast.expr = self.visit(node.values[-1])
        for link in reversed(range(len(node.values) - 1)):
            site = site_of(node, link)
            arms = (result, _hook("tested", site))
            result = _either(site, self.visit(node.values[link]), *arms[:: 1 if isinstance(node.op, ast.And) else -1])
        return result

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        def from_link(link: int, left: ast.expr) -> ast.expr:
            site, right = site_of(node, link), self.visit(node.comparators[link])
            if link == len(node.ops) - 1:
                return ast.Compare(left, [node.ops[link]], [right])
            test = ast.Compare(left, [node.ops[link]], [_hook("hold", site, right)])
            return _either(site, test, from_link(link + 1, _hook("held", site)), _hook("tested", site))

        return from_link(0, self.visit(node.left))


def _place(node: ast.AST, line: int) -> None:
    """Puts each new node on the first line of the node around it, which is where an error in it should point."""
    if isinstance(node, ast.expr | ast.stmt) and not hasattr(node, "lineno"):
        node.lineno, node.end_lineno, node.col_offset, node.end_col_offset = line, line, -1, -1
    for child in ast.iter_child_nodes(node):
        _place(child, getattr(node, "lineno", line))


def _unseen(statement: ast.stmt) -> ast.stmt:
    """The line -1 means that a statement has no place in the source, so it adds no line for a debugger to stop at."""
    _place(statement, -1)
    return statement


def _is_read(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", ast.Load()), ast.Load)


def _either(site: Site, test: ast.expr, then: ast.expr, otherwise: ast.expr) -> ast.expr:
    return _hook("result", site, ast.IfExp(_hook("enter_branch", site, test), then, otherwise))
