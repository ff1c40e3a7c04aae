import re
import shutil

import pytest
from support import SMALL
from support.real import PROMPTS
from support.servers import ON, start, weights_of

from sgl_dsv4_pools.testing.process import RunFailed
from sgl_dsv4_pools.testing.real.checkpoint import write_checkpoint

pytestmark = [pytest.mark.gpu, pytest.mark.servers, pytest.mark.timeout(1800)]


def test_another_checkpoint_is_refused_by_name(cleanup, tmp_path, real_model):
    write_checkpoint(other := tmp_path / "other", SMALL, seed=1)
    cleanup.callback(shutil.rmtree, other)
    pair = start(cleanup, tmp_path, "nixl", [ON], [ON, f"--model-path={other}"], real_model)
    print(*re.findall("dsv4-pools weights: .*", pair.decode.log))
    with pytest.raises(RunFailed, match=f"disagree on the weights, in {len(SMALL.ratios)} of"):
        pair.ask(PROMPTS[3])
    assert {"0", "0/values"} <= set(weights_of(pair.decode))
