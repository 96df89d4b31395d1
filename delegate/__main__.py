"""`python -m delegate` is the `delegate` command."""

import sys

from delegate.cli import main

sys.exit(main())
