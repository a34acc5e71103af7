"""What a linearised network predicts."""

import dataclasses
from typing import Any

from hvp_tf import compat


@compat.fetchable
@dataclasses.dataclass(frozen=True)
class Prediction:
    """Both have the outputs' shape. In a graph they are tensors, which one run can fetch."""

    mean: Any
    variance: Any
