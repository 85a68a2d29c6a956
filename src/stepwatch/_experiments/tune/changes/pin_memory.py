"""Upload batches from pinned memory, without waiting."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from stepwatch._experiments.tune.changes import Proposal, override_loaders

if TYPE_CHECKING:
    from stepwatch._experiments.tune.editor import Editor
    from stepwatch._experiments.tune.trial import Baseline


def propose(baseline: Baseline) -> list[Proposal]:
    kind = next((kind for kind in ("slow-transfer", "sync-stall", "misplaced-wait") if baseline.finding(kind)), None)
    if not baseline.on_gpu or not baseline.loaders or kind is None:
        return []
    words = f"{baseline.loader_words('pin_memory', True)}, and upload each batch with `non_blocking=True`"
    return [Proposal(True, words, kind if kind == "slow-transfer" else None)]


def apply(torch: Any, value: Any) -> None:
    override_loaders(torch, lambda settings: settings.update(pin_memory=True))

    def without_waiting(original: Any) -> Any:
        def upload(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            # Only from pinned memory: a copy back to the host must wait, or its result would be read too early.
            # Asking calls CUDA, which fails in a forked worker. CUDA does not count as initialised there.
            may_ask = tensor.is_cpu and torch.cuda.is_initialized()
            if may_ask and not any(isinstance(arg, bool) for arg in args) and tensor.is_pinned():
                kwargs["non_blocking"] = True
            return original(tensor, *args, **kwargs)

        return upload

    torch.Tensor.to, torch.Tensor.cuda = without_waiting(torch.Tensor.to), without_waiting(torch.Tensor.cuda)


def edit(editor: Editor, baseline: Baseline, value: Any) -> bool:
    editor.set_keyword(baseline.loader_places(), "DataLoader", "pin_memory", True)
    return False  # which `.to()` calls are uploads cannot be told from the source
