"""Builds the extension in the checkout. Unlike `setup.py`, it fails if none comes out."""

import subprocess
import sys
import tempfile

from tests.support.processes import ROOT


def main(root=ROOT):
    def extensions():
        return list((root / "layerwise").glob("_native*.so"))

    sources = [root / "setup.py", *(root / "kernels").rglob("*")]
    last_edit = max(path.stat().st_mtime for path in sources)
    for path in extensions():
        if path.stat().st_mtime < last_edit:
            path.unlink()  # or it would pass for the new one
    if not extensions():
        with tempfile.TemporaryDirectory() as scratch:
            folders = ("--build-lib", scratch, "--build-temp", scratch)
            command = (sys.executable, "setup.py", "build_ext", "--inplace", *folders)
            subprocess.run(command, cwd=root, check=True)
    if not extensions():
        sys.exit("error: the extension was not built; the compiler's output is above")
    if subprocess.run((sys.executable, "-c", "import layerwise._native"), cwd=root).returncode:
        sys.exit("error: the extension does not load")
    print(f"{extensions()[0].name} is up to date, and loads")


if __name__ == "__main__":
    main()
