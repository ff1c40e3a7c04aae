"""`dsv4-pools`, run in this process."""

import contextlib
import io
import json
from typing import NamedTuple

from sgl_dsv4_pools.cli.main import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def findings(self, severity):
        return [f for f in self.json["findings"] if f["severity"] == severity]

    def assert_refused(self, cause):
        assert (self.status, self.out) == (2, "")
        assert cause in self.err
        assert len([line for line in self.err.splitlines() if line.startswith("dsv4")]) == 1


def run(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main(list(map(str, words)))
        except SystemExit as exit:
            status = exit.code
    return Result(status, out.getvalue(), err.getvalue())
