"""Commits to a repository on the Hugging Face hub, where any change is one commit of git's."""

from __future__ import annotations

import contextlib
import dataclasses
import pathlib
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any, cast

from treekit.checkpoint.storage import processes
from treekit.checkpoint.storage.commit import Commit
from treekit.checkpoint.storage.limits import file_error
from treekit.checkpoint.storage.stores import Repository
from treekit.checkpoint.storage.url import Location, Url, files_in


def check(commit: Commit[Url]) -> None:
    if commit.is_folder and not processes.is_single_process():
        cause = "one commit to the hub can't hold the files of several processes."
        raise file_error(commit.path, cause, "Save to a disk or a bucket, and convert that.")
    if commit.path.is_root or (commit.path.is_dir() and not commit.is_folder):
        remedy = f"Name a path inside it, such as {commit.path / 'model.safetensors'}."
        raise file_error(commit.path, "this is a folder or a whole repository.", remedy)
    commit.existing()
    commit.changes_beside()


@contextlib.contextmanager
def staged(commit: Commit[Url]) -> Iterator[Iterable[Location]]:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    url = commit.path
    repository = cast(Repository, url.store.repository)
    api, where = repository.api, repository.arguments
    additions: dict[str, Any] = {}

    def inside(file: Url) -> str:
        return file.path.split("@", 1)[1].partition("/")[2]

    def add(file: Url, data: pathlib.Path | bytes) -> Any:
        additions[inside(file)] = url.ask(lambda: CommitOperationAdd(inside(file), data))
        return additions[inside(file)]

    def send(files: dict[Url, pathlib.Path]) -> None:
        """At once, so that the disk holds one shard at a time. Nobody sees it until the commit."""
        added = [add(file, local) for file, local in files.items()]
        url.ask(lambda: api.preupload_lfs_files(additions=added, **where))
        for addition, local in zip(added, files.values()):
            if addition.path_or_fileobj == b"":  # Else it is small, and goes with the commit.
                local.unlink()

    def places(folder: pathlib.Path) -> Iterator[Location]:
        for name in commit.shards.names if commit.shards else [url.name]:
            yield folder / name
            send({url.parent / file.relative_to(folder): file for file in files_in(folder / name)})

    with tempfile.TemporaryDirectory() as folder:
        yield places(pathlib.Path(folder))
        if commit.shards:
            add(url.with_name(commit.head_name), commit.shards.index_of(commit.shards.names))
        sha = url.ask(repository.latest)
        commit = dataclasses.replace(commit, path=url.at_commit(sha))
        for name, data in commit.changes_beside().items():
            add(url.parent / name, data)
        old = [inside(file) for path in commit.existing().files for file in files_in(path)]
        deletions = [CommitOperationDelete(name) for name in old if name not in additions]
        try:
            made = url.ask(
                lambda: api.create_commit(
                    operations=[*additions.values(), *deletions],
                    commit_message=f"Save {inside(url)}",
                    parent_commit=sha,  # The hub refuses it if `old` is out of date.
                    **where,
                )
            )
        except FileExistsError:  # Perhaps of another file altogether.
            cause = "another writer made a commit to this branch at the same time."
            raise file_error(url, cause, "Save it again.") from None
    if not url.at_commit(made.oid).with_name(commit.head_name).exists():
        cause = "the hub left this out of the commit."
        raise file_error(url, cause, "Take its name out of the repository's .gitignore.")
