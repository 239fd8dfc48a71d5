"""A folder of versions at a gs:// URI, against the emulator."""

import json

from served import Fake

from tpurec.buckets import as_path
from tpurec.serving.service import Service
from tpurec.serving.versions import Watcher


def load(path):
    return Fake(json.loads((as_path(path, "path") / "config.json").read_bytes()))


def test_versions_in_a_bucket_are_followed(cloud, capsys):
    cloud.put({"bkt/models/1/config.json": b"1", "bkt/models/1/a/empty": b""})
    service = Service()
    watcher = Watcher(service, "gs://bkt/models", load)
    watcher.load_first()
    for text, expected in [(b"{", ("1", 1)), (b"2", ("2", 2))]:
        cloud.put({"bkt/models/2/": b""})
        as_path("gs://bkt/models/2/config.json", "path").write_bytes(text)
        for _ in range(3):
            watcher.poll()
        number, model = service.find("model")
        assert (number, model.factor) == expected
    assert capsys.readouterr().err.count("Cannot") == 1
