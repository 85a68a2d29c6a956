"""The `%%stepwatch` and `%bench` magics."""

from __future__ import annotations

import ast
from typing import Any

import stepwatch


def register(shell: Any) -> None:
    from IPython.core.error import UsageError

    def record_cell(line: str, cell: str) -> Any:
        """Run the cell under stepwatch, and show the report. With --ops, also profile its operators."""
        if set(line.split()) - {"--ops"}:
            raise UsageError("%%stepwatch takes only --ops")
        # Compiled first, so that the notebook's own work stays out of the recording.
        source = shell.transform_cell(cell)
        name = shell.compile.cache(source, shell.execution_count)
        tree = ast.parse(source, name)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        body = compile(tree, name, "exec", dont_inherit=True)
        value = (
            compile(ast.Expression(last.value), name, "eval", dont_inherit=True) if isinstance(last, ast.Expr) else None
        )
        with stepwatch.record(ops=bool(line.strip())):
            exec(body, shell.user_ns)
            return value and eval(value, shell.user_ns)

    def bench_line(line: str) -> Any:
        """Time an expression, or compare several: %bench a @ b, torch.mm(a, b)"""
        if not line.strip():
            raise UsageError("give %bench an expression, or several with commas between them")
        tree = ast.parse(line.strip(), mode="eval").body
        texts = [ast.unparse(part) for part in (tree.elts if isinstance(tree, ast.Tuple) else [tree])]
        candidates = {text: eval(f"lambda: ({text})", shell.user_ns) for text in texts}
        return stepwatch.bench(candidates if len(candidates) > 1 else candidates[texts[0]])

    shell.register_magic_function(record_cell, "cell", "stepwatch")
    shell.register_magic_function(bench_line, "line", "bench")
