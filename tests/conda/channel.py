"""A tiny conda channel and wheels, built by the tests themselves."""

import hashlib
import io
import json
import tarfile
import zipfile

PLACEHOLDER = "/opt/anaconda1anaconda2anaconda3"
# It prints where it was installed, and what the activation has set.
GREET = f"""\
#!/bin/sh
echo "$(cat {PLACEHOLDER}/share/word) from {PLACEHOLDER}, ${{MOOD-}} ${{PLACE-}}"
"""


class Channel:
    def __init__(self, root):
        self.root, self.url = root, root.as_uri()
        self._index = {subdir: {} for subdir in ("noarch", "linux-64", "linux-aarch64", "osx-arm64")}
        self._write_index()

    def add(self, name, version="1.0", files=None, depends=(), subdir="noarch", post_link=None):
        files = dict(files or {})
        if post_link:
            files[f"bin/.{name}-post-link.sh"] = post_link
        contents = {path: text.encode() for path, text in files.items()}
        record = {"name": name, "version": version, "build": "0", "build_number": 0, "subdir": subdir}
        record |= {"depends": list(depends)} | ({"noarch": "generic"} if subdir == "noarch" else {})
        paths = [
            {"_path": path, "path_type": "hardlink", "sha256": _sha256(data), "size_in_bytes": len(data)}
            | ({"prefix_placeholder": PLACEHOLDER, "file_mode": "text"} if PLACEHOLDER in files[path] else {})
            for path, data in contents.items()
        ]
        contents["info/index.json"] = json.dumps(record).encode()
        contents["info/paths.json"] = json.dumps({"paths": paths, "paths_version": 1}).encode()
        file = self.root / subdir / f"{name}-{version}-0.tar.bz2"
        with tarfile.open(file, "w:bz2") as archive:
            for path, data in contents.items():
                member = tarfile.TarInfo(path)
                member.size, member.mode = len(data), 0o755 if path.startswith("bin/") else 0o644
                archive.addfile(member, io.BytesIO(data))
        self._index[subdir][file.name] = record | {
            "sha256": _sha256(file.read_bytes()),
            "size": file.stat().st_size,
        }
        self._write_index()
        return file

    def _write_index(self):
        for subdir, packages in self._index.items():
            (self.root / subdir).mkdir(parents=True, exist_ok=True)
            index = {"info": {"subdir": subdir}, "packages": packages}
            (self.root / subdir / "repodata.json").write_text(json.dumps(index))


def with_greet(root):
    channel = Channel(root)
    channel.add("word", "1.0", {"share/word": "hello"})
    channel.add("word", "2.0", {"share/word": "howdy"})
    files = {"bin/greet": GREET, "etc/conda/activate.d/mood.sh": "echo activated; export MOOD=glad"}
    channel.add("greet", files=files, depends=["word"])
    return channel


def wheel(folder, name, version="1.0", requires=(), tag="py3-none-any", code=""):
    folder.mkdir(exist_ok=True)
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    with zipfile.ZipFile(path := folder / f"{name}-{version}-{tag}.whl", "w") as archive:
        archive.writestr(f"{name}.py", code)
        archive.writestr(
            f"{info}/METADATA", "\n".join([*metadata, *(f"Requires-Dist: {one}" for one in requires)])
        )
        archive.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
        archive.writestr(f"{info}/RECORD", "")
    return path


def _sha256(content):
    return hashlib.sha256(content).hexdigest()
