"""Which tests `pytest -m quick` runs: the core, with no emulator, card, subprocess or framework."""

import re
from pathlib import Path

TESTS = Path(__file__).parents[1]
CORE = {"rules", "step", "wrapper", "checkpoints", "scaling", "monitor", "layers", "compact"}
# These import matplotlib or a framework.
OUTSIDE = {TESTS / "monitor" / f"test_{name}.py" for name in ("report", "findings", "callbacks")}
# A test is left out if its body, its name or its parameters' ids hold one of these words.
HEAVY = {
    *("emulate", "emulated", "emulated_backend", "cuda"),
    *("python", "subprocess"),
    "interrupted",  # such a test runs once for each line of code
    *("accelerate", "deepspeed", "lightly", "lightning", "transformers"),
    *("matplotlib", "omegaconf", "peft", "pytorch_optimizer", "tensorboard", "timm"),
}


def is_outside_the_core(path):
    in_a_folder = TESTS in path.parents
    return path in OUTSIDE or (in_a_folder and path.relative_to(TESTS).parts[0] not in CORE)


def is_quick(item):
    if is_outside_the_core(item.path) or any(map(item.get_closest_marker, ("slow", "gpu"))):
        return False
    words = {
        *re.findall(r"\w+", item.name),
        *item.originalname.split("_"),
        *item.fixturenames,
        *(name.partition(".")[0] for name in item.function.__code__.co_names),
    }
    return not words & HEAVY
