"""A Python file's definitions and imports, read from its syntax tree. Nothing in it is run."""

import ast
from collections.abc import Iterator
from pathlib import Path

from enrich_kg.batch import Batch, Edge, Node

_Definition = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef


def module_of(path: Path) -> list[str]:
    """Its dotted name, from the outermost package around it."""
    names = [] if path.stem == "__init__" else [path.stem]
    for folder in path.parents:
        if not (folder / "__init__.py").exists():
            break
        names.insert(0, folder.name)
    return names


def add_python(batch: Batch, path: Path, name: str, text: str) -> None:
    """Raises SyntaxError, and then has added nothing."""
    tree, file_id, module = ast.parse(text, name), f"file:{name}", module_of(path)
    for relation, dotted in [("defines", ".".join(module)), *(("imports", m) for m in _imports(tree, path, module))]:
        batch.nodes.append(Node(f"module:{dotted}", "module", dotted, shared=True, embed=False))
        batch.edges.append(Edge(file_id, relation, f"module:{dotted}"))
    for scope, definition in _definitions(tree, ()):
        qualified = ".".join((*scope, definition.name))
        kind = "class" if isinstance(definition, ast.ClassDef) else "function"
        inside = definition.bases if isinstance(definition, ast.ClassDef) else [definition.args]
        summary = f"{definition.name}({', '.join(map(ast.unparse, inside))})\n{ast.get_docstring(definition) or ''}"
        node_id, place = f"def:{name}:{qualified}", {"path": name, "line": definition.lineno}
        batch.nodes.append(Node(node_id, kind, qualified, summary.strip(), place, owner=file_id))
        batch.edges.append(Edge(f"def:{name}:{'.'.join(scope)}" if scope else file_id, "defines", node_id, file_id))


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    return (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))


def _definitions(node: ast.AST, scope: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], _Definition]]:
    for child in _statements(node):
        if isinstance(child, _Definition):
            yield scope, child
        yield from _definitions(child, (*scope, child.name) if isinstance(child, _Definition) else scope)


def _imports(node: ast.AST, path: Path, module: list[str]) -> Iterator[str]:
    package = module if path.stem == "__init__" else module[:-1]
    for child in _statements(node):
        if isinstance(child, ast.Import):
            yield from (alias.name for alias in child.names)
        elif isinstance(child, ast.ImportFrom):
            base = package[: max(len(package) - child.level + 1, 0)] if child.level else []
            base = base + (child.module.split(".") if child.module else [])
            folder = path.parents[len(package)].joinpath(*base)
            for alias in child.names:  # `from package import name` may name a module
                is_module = (folder / f"{alias.name}.py").exists() or (folder / alias.name / "__init__.py").exists()
                yield ".".join([*base, alias.name] if is_module or not base else base)
        else:
            yield from _imports(child, path, module)
