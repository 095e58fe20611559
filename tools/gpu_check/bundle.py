"""Finds the programs, in a checkout or in a bundle, and makes bundles."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from .run import StageError

# A checkout's tools folder, or a bundle.
HERE = Path(__file__).resolve().parent.parent
MAX_BYTES = 48 << 20
# Only a bundle has this file.
VERSION = "gpu-check.version"
# The kernels make the program too large to carry as it is.
PROGRAM = "piebald.zip"
SANITIZER = "compute-sanitizer.zip"


def is_bundle(folder: Path) -> bool:
    return (folder / VERSION).is_file()


def version() -> str:
    if is_bundle(HERE):
        return (HERE / VERSION).read_text().strip()
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "-C", str(HERE), "describe", "--always", "--dirty"]
        return subprocess.run(command, capture_output=True, check=True, text=True).stdout.strip()
    return "of unknown version"


def succeeds(*command: str | Path) -> bool:
    return subprocess.run(command, stdout=sys.stderr, check=False).returncode == 0


def zip_up(archive: Path, files: Iterable[Path]) -> None:
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as writer:
        for file in files:
            writer.write(file, file.name)


def unzip(archive: Path, scratch: Path) -> Path:
    """Gives the program that the archive is named for."""
    folder = scratch / archive.stem
    shutil.unpack_archive(archive, folder)
    for file in folder.iterdir():
        file.chmod(0o755)
    return folder / archive.stem


def program(given: Path | None, scratch: Path) -> Path:
    """The piebald to check. In a checkout it is built first."""
    if given is not None:
        return given.resolve(strict=True)
    if is_bundle(HERE):
        return unzip(HERE / PROGRAM, scratch)
    if not shutil.which("cargo"):
        raise StageError("cargo was not found; pass --piebald, or bring a bundle that --pack made")
    # tools/run builds as a user's first run does, with the CUDA compiler that it gets if there is none.
    if subprocess.run([HERE / "run", "--help"], stdout=subprocess.DEVNULL, check=False).returncode != 0:
        raise StageError("piebald could not be built")
    return Path(os.environ.get("CARGO_TARGET_DIR", HERE.parent / "target")).resolve() / "release/piebald"


def installed_sanitizer() -> Path:
    """Where `tools/setup sanitizer` puts it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "piebald/sanitizer/compute-sanitizer/compute-sanitizer"


def sanitizers(scratch: Path) -> Iterator[Path]:
    if installed_sanitizer().is_file():
        yield installed_sanitizer()
    if (HERE / SANITIZER).is_file():
        yield unzip(HERE / SANITIZER, scratch)


def size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def add_sanitizer(folder: Path, given: str | None) -> str:
    """Zips the program with the libraries beside it, and says what the bundle ends up with."""
    if given == "none":
        return "no compute-sanitizer"
    if given is None and (is_bundle(HERE) or not succeeds(HERE / "setup", "sanitizer")):
        return "no compute-sanitizer, which could not be installed"
    source = Path(given).resolve(strict=True) if given else installed_sanitizer()
    if not source.with_name("libsanitizer-collection.so").is_file():
        raise StageError(
            f"{source} has no libraries beside it; name the one in compute-sanitizer/, not in bin/"
        )
    zip_up(folder / SANITIZER, filter(Path.is_file, source.parent.iterdir()))
    if size(folder) < MAX_BYTES:
        return "compute-sanitizer"
    (folder / SANITIZER).unlink()
    return "no compute-sanitizer, which would not fit"


def pack(folder: Path, built: Path, sanitizer: str | None) -> None:
    if folder.exists() and not is_bundle(folder) and any(folder.iterdir()):
        raise StageError(f"{folder} holds other files; name a new folder, an empty one, or an earlier bundle")
    if b".visible .entry " not in built.read_bytes():
        raise StageError(f"{built} has no CUDA kernels; run `tools/setup cuda` and build again")
    with tempfile.TemporaryDirectory() as temporary:
        draft = Path(temporary)
        shutil.copy(HERE / "gpu-check", draft)
        shutil.copytree(HERE / "gpu_check", draft / "gpu_check", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(built, draft / "piebald")
        if shutil.which("strip"):
            succeeds("strip", draft / "piebald")
        zip_up(draft / PROGRAM, [draft / "piebald"])
        (draft / "piebald").unlink()
        (draft / VERSION).write_text(version() + "\n")
        contents = add_sanitizer(draft, sanitizer)
        total = size(draft)
        if total >= MAX_BYTES:
            raise StageError(
                f"the bundle would take {total >> 20} MiB; name fewer cards in PIEBALD_CUDA_ARCHS"
            )
        for stale in (SANITIZER, "piebald"):
            (folder / stale).unlink(missing_ok=True)
        folder.mkdir(parents=True, exist_ok=True)
        mode = folder.stat().st_mode
        shutil.copytree(draft, folder, dirs_exist_ok=True)
        folder.chmod(mode)
    print(
        f"gpu-check: packed {total / (1 << 20):.1f} MiB, with {contents}; run {folder / 'gpu-check'}",
        file=sys.stderr,
    )
