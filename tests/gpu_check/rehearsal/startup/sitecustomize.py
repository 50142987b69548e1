"""Python imports this as it starts, so the stand-in reaches every process of a stage."""

import os

from tests.gpu_check.rehearsal import VARIABLE, stand_in

stand_in.install(kernel=os.environ[VARIABLE])
