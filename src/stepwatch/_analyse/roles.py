"""Says what each call stack is for: input, forward, backward, optimizer, evaluation or something else."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stepwatch import _format as fmt
from stepwatch._analyse.source import Statement, dotted
from stepwatch._analyse.stacks import Stacks

INPUT, FORWARD, BACKWARD, OPTIMIZER, EVALUATION, OTHER = ROLES = range(6)
OPTIMIZER_METHODS = {"zero_grad", "clip_grad_norm_", "clip_grad_value_", "unscale_"}


@dataclass
class Roles:
    role: np.ndarray
    fetched_at: np.ndarray  # for input, the line that asked for the batch. 0 for uploads, and for the other roles
    feedback: np.ndarray  # turns the model's output into its next input, as an environment does

    @property
    def compute(self) -> np.ndarray:
        return np.isin(self.role, (FORWARD, BACKWARD, OPTIMIZER))


def assign(stacks: Stacks, hits: np.ndarray, steps: int, trains: bool) -> Roles:
    role = np.array([_by_activity(stacks, node) for node in range(len(stacks))])
    fetched_at = np.zeros(len(stacks), int)
    for number, node in enumerate(stacks.nodes):
        if node.name == fmt.FETCH_TAG and fmt.FETCH_TAG not in stacks.nodes[node.parent].tags:
            fetched_at[stacks.below([number])] = stacks.line_node[number]
    roles = Roles(role, fetched_at, np.zeros(len(stacks), bool))
    _find_feeding_lines(stacks, roles)
    if trains:
        # A model that runs without building a graph, and not in every step, is being evaluated.
        for number in np.flatnonzero(role == FORWARD).tolist():
            caller = _caller_of_model(stacks, number)
            family = stacks.below([caller])
            if hits[caller] < steps / 3 and not any(
                stacks.nodes[n].flags & fmt.BUILDS_GRAPH for n in np.flatnonzero(family)
            ):
                role[number] = EVALUATION
    return roles


def _by_activity(stacks: Stacks, number: int) -> int:
    node = stacks.nodes[number]
    if fmt.IMPORT_TAG in node.tags:
        return OTHER
    # In this order: transforms are modules, checkpointing runs forward passes, and closures run both.
    for tag, role in ((fmt.FETCH_TAG, INPUT), (fmt.BACKWARD_TAG, BACKWARD), (fmt.FORWARD_TAG, FORWARD)):
        if tag in node.tags:
            return role
    line = stacks.nodes[node.lines[-1]] if node.lines else node
    compiles = any(stacks.nodes[child].name == fmt.COMPILE_TAG for child in line.children)
    if node.name != fmt.OPTIMIZER_TAG and (line.flags or compiles) and not _runs_whole_steps(stacks, line.children):
        return FORWARD
    statement = stacks.statement(number)
    if node.name == fmt.OPTIMIZER_TAG or (statement and statement.methods & OPTIMIZER_METHODS):
        return OPTIMIZER
    called = {stacks.nodes[child].name for child in node.children}
    if statement and "backward" in statement.methods and fmt.BACKWARD_TAG in called:
        return BACKWARD
    return OPTIMIZER if statement and "step" in statement.methods and fmt.OPTIMIZER_TAG in called else OTHER


def _runs_whole_steps(stacks: Stacks, children: list[int]) -> bool:
    """True for a line such as `trainer.fit()`, which calls a model without being a forward pass."""
    return any(stacks.nodes[child].name == fmt.OPTIMIZER_TAG for child in children)


def _caller_of_model(stacks: Stacks, number: int) -> int:
    while fmt.FORWARD_TAG in stacks.nodes[number].tags:
        number = stacks.nodes[number].parent
    return int(stacks.line_node[number])


def _find_feeding_lines(stacks: Stacks, roles: Roles) -> None:
    """Input that comes from no DataLoader: a loop's iterator, or lines whose results the model is called with."""
    computes = np.zeros(len(stacks), bool)
    trains = np.zeros(len(stacks), bool)
    for number in np.flatnonzero(roles.compute):
        lines = list(stacks.nodes[number].lines)
        computes[lines] = True
        trains[lines] |= roles.role[number] != FORWARD
    for parent in stacks.nodes:
        if fmt.FORWARD_TAG in parent.tags or fmt.FETCH_TAG in parent.tags or fmt.IMPORT_TAG in parent.tags:
            continue
        statements: dict[Statement, list[int]] = {}
        for child in parent.children:
            if stacks.nodes[child].line >= 0 and (statement := stacks.statement(child)):
                statements.setdefault(statement, []).append(child)
        users = [statement for statement, nodes in statements.items() if computes[nodes].any()]
        feedback = _feedback(users)
        roles.feedback |= stacks.below(node for statement in feedback for node in statements.get(statement, []))
        for statement in _feeders(users) - feedback:
            nodes = statements.get(statement, [])
            builds_graph = any(stacks.nodes[n].flags & fmt.BUILDS_GRAPH for n in np.flatnonzero(stacks.below(nodes)))
            if not nodes or trains[nodes].any() or builds_graph:
                continue
            if not statement.is_loop and "next" not in statement.calls and computes[nodes].any():
                continue
            # A generator may itself run the model.
            family = stacks.below(nodes) & (roles.role != FORWARD)
            roles.role[family] = INPUT
            if not statement.copies or statement.is_loop or "next" in statement.calls:
                roles.fetched_at[family] = nodes[0]


def _feedback(users: list[Statement]) -> set[Statement]:
    """The statements in a loop that depend on the model's output, and on which its input depends."""
    found = set()
    for loop in {loop for user in users for loop in user.loops[:1]}:
        fed = {statement for user in users if loop in user.loops for statement in _downstream(user, loop)}
        found |= {s for s in fed if s not in users and not s.body and not _downstream(s, loop).isdisjoint(users)}
    return found


def _downstream(source: Statement, loop: Statement) -> set[Statement]:
    """The statements that use what `source` has set, before it runs again."""
    statements = [loop, *loop.inside()]
    index = statements.index(source)
    names, found = set(source.writes), set()
    for statement in statements[index + 1 :] + statements[:index]:
        if statement.reads & names:
            found.add(statement)
            names |= statement.writes
        elif statement is loop or statement.parent is loop:
            names -= statement.writes
    return found


def _feeders(users: list[Statement]) -> set[Statement]:
    found = set()
    for user in users:
        wanted = user.reads - {dotted(call.func) for call in user.call_nodes}
        loop = user.loops[0] if user.loops else user.function
        if loop is None:
            continue
        # Where the loop is not the innermost, only its iterator can feed the steps.
        holds_steps = not any(other.loops[1:] and loop in other.loops[1:] and other.line > user.line for other in users)
        for statement in reversed([s for s in loop.inside() if s.line < user.line] if holds_steps else []):
            if statement.writes & wanted and not statement.is_loop:
                found.add(statement)
                wanted = wanted | statement.reads
        if loop.is_loop and "range" not in loop.calls and (loop.writes & wanted or "next" in loop.calls):
            found.add(loop)
    return found
