import re
import sys

import pytest
from harness import ROOT

from stepwatch import _findings

ANSWERS = {
    "first_trial_slower": ("cpu", "the result depends on position(.|\n)*inherit `stopper`"),
    "data_loading": ("cpu", r"\[input-wait\]"),
    "equal_products_differ": ("cpu", r"\[autocast-cast\](.|\n)*cast once is the fastest"),
    "gpu_slower_than_cpu": ("gpu", "cuda wins against cpu above"),
    "slow_upload": ("gpu", r"upload: .* \(host"),
}


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_example(space, path):
    device, answer = ANSWERS[path.stem]
    done = space.execute([sys.executable, path], device)
    assert done.returncode == 0 and re.search(answer, done.stderr + done.stdout), done.stderr + done.stdout


def test_the_page_of_findings_is_what_explain_prints(space):
    assert (ROOT / "docs" / "findings.md").read_text() == space.stepwatch("explain", "--all").stdout
    for kind in _findings.KINDS:
        assert kind == _findings.rule(kind).KIND
