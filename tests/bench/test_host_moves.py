import pytest
from support.commands import run


@pytest.mark.slow
@pytest.mark.servers
def test_the_moved_and_the_resumed_turns_are_hits():
    result = run("bench", "host", "--case=moves", "--device=cpu", "--json")
    cases = {case["name"]: case for case in result.json["cases"]}
    assert cases["neighbour"]["verified"]
    assert (cases["restart/hits"]["baseline"], cases["restart/hits"]["ours"]) == (0, 100)
