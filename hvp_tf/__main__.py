"""`python -m hvp_tf` is the hvp-tf command."""

import sys

from hvp_tf.cli import main

sys.exit(main())
