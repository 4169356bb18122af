"""A stand-in for the Hugging Face hub, with the part of its HTTP API that treekit's calls reach."""

import base64
import hashlib
import io
import json
import re
import urllib.parse

from tests.checkpoint import servers

REPOSITORY = "owner/model"
_LARGE = 300  # From this many bytes on, a file goes up through LFS.


class Hub:
    """One repository. Each commit is a dict of files."""

    def __init__(self):
        self.commits, self.branches, self._large = {}, {}, {}
        self.gate = None  # Why downloads are refused.
        self.commit({".gitattributes": b"*"})

    def commit(self, files, branch="main"):
        sha = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[sha], self.branches[branch] = files, sha
        return sha

    def files(self, revision="main"):
        return self.commits[self.branches.get(revision, revision)]

    def respond(self, request, body):
        path = urllib.parse.urlsplit(request.path).path
        if match := re.fullmatch(r"/upload/(\w+)", path):
            self._large[match[1]] = body
            return _send(request, {})
        if path == f"/{REPOSITORY}.git/info/lfs/objects/batch":
            return _send(request, self._batch(request, json.loads(body)))
        pattern = rf"(?:/api/models)?/{REPOSITORY}(?:/(\w+)/([^/]+)(?:/(.*))?)?"
        if not (match := re.fullmatch(pattern, path)):
            return _refuse(request, 401, "RepoNotFound", "Repository not found")
        call, revision, name = (urllib.parse.unquote(part or "") for part in match.groups())
        revision = revision or "main"
        if (sha := self.branches.get(revision, revision)) not in self.commits:
            return _refuse(request, 404, "RevisionNotFound", f"Invalid rev id: {revision}")
        files = self.commits[sha]
        if call == "commit":
            return self._commit(request, revision, map(json.loads, body.splitlines()))
        if call == "preupload":
            return _send(request, {"files": list(map(self._mode, json.loads(body)["files"]))})
        if call == "tree" and (found := _listing(files, name)):
            return _send(request, found)
        if call == "resolve" and self.gate:
            return _refuse(request, 403, "GatedRepo", self.gate)
        if call == "resolve" and name in files:
            return servers.send_file(request, io.BytesIO(files[name]), len(files[name]), {})
        if call in ("", "revision"):
            return _send(request, {"id": REPOSITORY, "sha": sha})
        return _refuse(request, 404, "EntryNotFound", "Entry not found")

    def _mode(self, file):
        mode = "lfs" if file["size"] >= _LARGE else "regular"
        return {"path": file["path"], "uploadMode": mode, "shouldIgnore": "ignored" in file["path"]}

    def _batch(self, request, asked):
        url = f"http://127.0.0.1:{request.server.server_port}/upload"
        return {
            "objects": [
                {**blob, "actions": {"upload": {"href": f"{url}/{blob['oid']}"}}}
                for blob in asked["objects"]
            ]
        }

    def _commit(self, request, branch, lines):
        files = dict(self.files(branch))
        for key, value in ((line["key"], line["value"]) for line in lines):
            if key == "header" and value.get("parentCommit") not in (None, self.branches[branch]):
                return _refuse(request, 412, "", "A commit has happened since.")
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                files[value["path"]] = self._large[value["oid"]]
            elif key == "deletedFile":
                del files[value["path"]]
        sha = self.commit(files, branch)
        url = f"http://127.0.0.1:{request.server.server_port}/{REPOSITORY}/commit/{sha}"
        return _send(request, {"commitOid": sha, "commitUrl": url})


def _listing(files, folder):
    prefix, found = f"{folder}/".lstrip("/"), {}
    for path, data in files.items():
        if path.startswith(prefix):
            name, is_folder, _ = path.removeprefix(prefix).partition("/")
            found[name] = {
                "type": "directory" if is_folder else "file",
                "path": prefix + name,
                "size": len(data),
                "oid": hashlib.sha1(data).hexdigest(),
            }
    return list(found.values())


def _send(request, value, status=200, headers=()):
    data = json.dumps(value).encode()
    headers = {"Content-Length": len(data), "Content-Type": "application/json", **dict(headers)}
    request.reply(status, headers, io.BytesIO(data))


def _refuse(request, status, code, reason):
    _send(request, {"error": reason}, status, {"X-Error-Code": code, "X-Error-Message": reason})
