"""An optimizer that was pickled whole by version 0.1.0 names its step options by this path."""

from .._options import StepOptions as StepOptions
