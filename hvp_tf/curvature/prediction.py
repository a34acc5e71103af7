"""What a linearised network predicts."""

import dataclasses
from typing import Any

from hvp_tf import compat


@compat.fetchable
@dataclasses.dataclass(frozen=True)
class Prediction:
    """Both have the outputs' shape. In a graph they are tensors, and `session.run` takes it whole."""

    mean: Any
    variance: Any
