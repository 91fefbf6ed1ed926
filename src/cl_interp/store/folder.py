"""A run's folder: one run at a time, and no harm to files that we did not write."""

import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from filelock import FileLock, Timeout

from cl_interp.errors import InputError
from cl_interp.files import PARTIAL, write_file, write_files
from cl_interp.keys import key_of


class Folder:
    """For each file that we write, an empty file `.cl-interp/written/<name>/<key of its bytes>`
    says so. It is made first, so that no crash leaves a file of ours unclaimed."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).resolve()
        self._claims = self.path / ".cl-interp" / "written"
        self._listing = self._claims.with_name("results")
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file. The output must be a folder.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder, after waiting for any other run."""
        self._claims.mkdir(parents=True, exist_ok=True)
        lock = _lock(self._claims.with_name("lock"))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            print(
                f"Waiting for another run in {self.path} to finish. If none is running, as after a "
                f"kill on a file system without locks, delete {lock.lock_file} and start again.",
                file=sys.stderr,
            )
            lock.acquire()
        try:
            for pattern in ("", "*/", "store/*/"):
                for leftover in self.path.glob(f"{pattern}.*{PARTIAL}"):
                    leftover.unlink()
            yield
        finally:
            lock.release()

    def require_free(self, names: Iterable[str]) -> None:
        """Refuse if one of these files exists and is not ours."""
        for name in names:
            if (self.path / name).exists() and not (self._claims / name).is_dir():
                if (self.path / "store/shards").is_dir() and not any(self._claims.glob("*")):
                    raise InputError(
                        f"{self.path} lacks the hidden folder .cl-interp, which says what a run "
                        "may overwrite. Copy that too. `cl_interp.Result.load` reads the results "
                        "without it."
                    )
                raise InputError(
                    f"{self.path / name} was not written by cl-interp, and would be overwritten. "
                    "Move it, or choose another output folder."
                )

    def write(self, name: str, content: bytes | str, keep: bool = False) -> None:
        """Write a file of ours. What it held stays beside it, in `<stem>.<key><suffix>.kept`, if
        that has been edited since, or if it cannot be made again (`keep`)."""
        write_file(self.path / name, self._claimed(name, content, keep))

    def _claimed(self, name: str, content: bytes | str, keep: bool = False) -> bytes:
        """The bytes to write, once all is ready for them."""
        data, path = content.encode() if isinstance(content, str) else content, self.path / name
        self.require_free([name])
        if (
            path.exists()
            and (keep or not self._unchanged(name))
            and (old := path.read_bytes()) != data
        ):
            write_file(path.with_name(f"{path.stem}.{key_of(old)[:8]}{path.suffix}.kept"), old)
        if not (claim := self._claims / name / key_of(data)).exists():
            claim.parent.mkdir(parents=True, exist_ok=True)
            claim.touch()
        return data

    def published(self) -> list[str]:
        """The names of the last set of files that `publish` wrote."""
        return self._listing.read_text("utf-8").splitlines() if self._listing.exists() else []

    def publish(self, files: Mapping[str, bytes | str]) -> None:
        """Write a set of files, and remove those of the last such set that it lacks."""
        self.require_free(files)
        former = self.published()
        write_files({self.path / name: self._claimed(name, x) for name, x in files.items()})
        for name in set(former) - set(files):
            if (self.path / name).exists() and self._unchanged(name):
                (self.path / name).unlink()
                shutil.rmtree(self._claims / name)
        write_file(self._listing, "\n".join(files))

    def _unchanged(self, name: str) -> bool:
        return (self._claims / name / key_of((self.path / name).read_bytes())).exists()


@cache
def _lock(path: Path) -> FileLock:
    """One lock object a path, so that a job can hold its folder while it calls a stage."""
    return FileLock(path)
