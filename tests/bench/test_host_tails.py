import json

import pytest
from support.commands import run


@pytest.mark.slow
def test_v41_is_compared_with_stock_at_its_best_tails(trace):
    result = run("bench", "host", "--case=tails", "--trace", trace, "--host-gb=4", "--json")
    assert result.status == 0, result.err
    cases = {case["name"]: case for case in json.loads(result.out)["cases"]}
    pages, hits, near = map(cases.get, ("swa-pages-per-gb", "tails/4gb", "tails/near-best"))
    assert pages["ours"] > 1.8 * pages["baseline"]
    assert hits["ours"] >= hits["baseline"] > 50
    assert near["ours"] == 4
