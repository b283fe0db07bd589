"""`python -m axonal` is the `axonal` command."""

from axonal.cli import main

raise SystemExit(main())
