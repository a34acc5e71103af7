"""Runs the smoke test on the last patch of each TensorFlow release, and prints a table."""

import argparse
import os
import pathlib
import shutil
import subprocess
import sys

ROOT = pathlib.Path(__file__).parents[2]
FOLDER = ROOT / ".venv-releases"
RELEASES = ["1.15", *(f"2.{minor}" for minor in range(23))]
OURS = ["scipy", "tf-slim", "absl-py", "threadpoolctl", "tqdm", "pytest"]
# The newest release that each row serves, its Python, and the limits that it fails to declare.
ERAS = [
    ("2.3", "3.7", ["protobuf<3.21", "numpy<1.19", "h5py<3"]),
    ("2.11", "3.8", ["protobuf<3.21", "numpy<1.24"]),
    ("2.17", "3.11", ["numpy<2"]),
    (RELEASES[-1], "3.11", []),
]
# These have no tensorflow-cpu, or none of their last patch.
WITHOUT_CPU_BUILD = ("1.15", "2.0")


class Failure(Exception):
    """A command failed. The message is the last line that it printed."""


def run(log, *command):
    """The last line that the command printed. All that it printed goes to the log."""
    try:
        result = subprocess.run(
            list(map(str, command)),
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failure(str(error)) from error
    log.write(result.stdout)
    last = result.stdout.strip().rpartition("\n")[2].strip()
    if result.returncode:
        raise Failure(last or f"exit status {result.returncode}")
    return last


def find_python(version, log):
    """One of pyenv's, or one on PATH, or else one from conda-forge."""
    pyenv = pathlib.Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    conda = FOLDER / f"python{version}"
    for python in [*pyenv.glob(f"versions/{version}.*/bin/python"), f"python{version}"]:
        try:
            run(log, python, "-c", "")
        except Failure:
            continue
        return python
    if not conda.exists():
        run(
            log,
            "micromamba",
            "create",
            "-qy",
            "-p",
            conda,
            "-c",
            "conda-forge",
            f"python={version}",
        )
    return conda / "bin/python"


def install(release, environment, log):
    """Returns the name of the build and its version."""
    version, pins = next(
        era[1:] for era in ERAS if RELEASES.index(release) <= RELEASES.index(era[0])
    )
    name = "tensorflow" if release in WITHOUT_CPU_BUILD else "tensorflow-cpu"
    python = environment / "bin/python"
    uv = [sys.executable, "-m", "uv", "--quiet", "--no-cache"]
    if not python.exists():
        run(log, find_python(version, log), "-m", "venv", "--without-pip", environment)
    run(log, *uv, "pip", "install", "--python", python, f"{name}=={release}.*", *pins, *OURS)
    (record,) = environment.glob(f"lib/*/site-packages/{name.replace('-', '_')}-*.dist-info")
    return f"{record.stem.replace('-', ' ').replace('_', '-'):<22} Python {version:<4}"


def try_release(release, keep):
    """Whether it passed, and its row of the table."""
    environment, build = FOLDER / release, f"{release + ' did not install':<34}"
    with open(FOLDER / f"{release}.log", "w", encoding="utf-8") as log:
        try:
            build = install(release, environment, log)
            test = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/releases"]
            return True, f"{build}  ok      {run(log, environment / 'bin/python', *test)}"
        except Failure as failure:
            return False, f"{build}  FAILED  {failure} (see {log.name})"
        finally:
            if not keep:
                shutil.rmtree(environment, ignore_errors=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*", help="such as 2.13; all of them by default")
    parser.add_argument("--keep", action="store_true", help="keep each environment, about 1 GB")
    options = parser.parse_args()
    unknown = [release for release in options.releases if release not in RELEASES]
    if unknown:
        parser.error(f"{' '.join(unknown)}: choose from {' '.join(RELEASES)}")
    FOLDER.mkdir(exist_ok=True)
    failures = 0
    for release in options.releases or RELEASES:
        passed, row = try_release(release, options.keep)
        failures += not passed
        print(row, flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
