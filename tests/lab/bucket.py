"""A stand-in for Google Cloud Storage, which keeps its objects in a local folder.

As in a real bucket, there are no empty folders and no appending, and an object appears only once it
is whole. Nothing here opens a connection.
"""

import contextlib
import io
import os
import uuid
from pathlib import Path
from unittest import mock

import fsspec
from etils.epath import backend, gpath
from orbax.checkpoint._src.path import gcs_utils


class _Upload(io.BytesIO):
    def __init__(self, file, drafts):
        super().__init__()
        self._file, self._draft = file, drafts / uuid.uuid4().hex

    def close(self):
        if not self.closed:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._draft.write_bytes(self.getvalue())
            os.replace(self._draft, self._file)
        super().close()


class Bucket(fsspec.AbstractFileSystem):
    protocol, cachable = ("gs", "gcs"), False

    def __init__(self, root, **options):
        super().__init__(**options)
        self.root = root

    def local(self, path):
        name = self._strip_protocol(path)
        if not (self.root / name.partition("/")[0]).is_dir():
            # The real client's errors are not all `OSError`s either.
            raise RuntimeError("Anonymous caller does not have storage.objects.list access, 401")
        return self.root / name

    def info(self, path, **_):
        file, name = self.local(path), self._strip_protocol(path)
        if file.is_file():
            return {"name": name, "type": "file", "size": file.stat().st_size}
        if "/" not in name or any(names for _, _, names in os.walk(file)):
            return {"name": name, "type": "directory", "size": 0}
        raise FileNotFoundError(path)

    def exists(self, path, **_):
        with contextlib.suppress(FileNotFoundError):
            return bool(self.info(path))
        return False

    def ls(self, path, detail=True, **_):
        own, found = self.info(path), []
        for name in os.listdir(self.local(path)) if own["type"] == "directory" else ["."]:
            with contextlib.suppress(FileNotFoundError):
                found.append(self.info(os.path.normpath(f"{own['name']}/{name}")))
        return found if detail else [each["name"] for each in found]

    def _open(self, path, mode="rb", **_):
        assert mode in ("rb", "wb"), "a bucket cannot append, or create exclusively"
        if mode == "rb":
            return io.BytesIO(self.local(path).read_bytes())
        return _Upload(self.local(path), self.root)

    def rm_file(self, path):
        if not self.local(path).is_dir():
            self.local(path).unlink()

    def cp_file(self, source, target, **_):
        if self.isfile(source):
            self.pipe_file(target, self.cat_file(source))


@contextlib.contextmanager
def standing_in(root):
    """`gs://NAME` is then the folder `root/NAME`.

    Orbax has three ways to a bucket: its path library, TensorStore for the arrays, and Google's
    client to ask for the bucket's kind. If a release renames one, this raises before any is used.
    """
    bucket = Bucket(Path(root).absolute())

    def store(path):
        return {
            "driver": "file",
            "path": f"{bucket.local(str(path))}{'/' * str(path).endswith('/')}",
        }

    with (
        # Asked only on the way to TensorFlow, and the real one would call Google.
        mock.patch.object(gpath, "_is_zonal_gcs_bucket", return_value=False, create=True),
        mock.patch.object(backend.fsspec_backend, "_get_filesystem", return_value=bucket),
        mock.patch.object(gcs_utils, "get_kvstore_for_gcs", store),
        mock.patch.object(gcs_utils, "_get_bucket_info", return_value=gcs_utils._BucketInfo()),
    ):
        yield
