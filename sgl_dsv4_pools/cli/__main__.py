"""`python -m sgl_dsv4_pools.cli` is `dsv4-pools`."""

from sgl_dsv4_pools.cli.main import main

raise SystemExit(main())
