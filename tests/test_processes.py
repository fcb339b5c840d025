import subprocess

import psutil
import pytest

from rkqat.processes import process_group


def test_an_interrupted_block_ends_the_childs_children_too():
    command = ["sh", "-c", "sleep 600 & echo $!; wait"]
    with pytest.raises(KeyboardInterrupt), process_group(command, stdout=subprocess.PIPE) as shell:
        grandchild = psutil.Process(int(shell.stdout.readline()))
        raise KeyboardInterrupt
    _, alive = psutil.wait_procs([grandchild], timeout=5)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
