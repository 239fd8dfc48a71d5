"""An emulator of Google Cloud Storage's JSON API, and of a VM's metadata server, on loopback.

Like a real flat bucket it has no objects for folders, and it offers no rename, copy or compose.
"""

import base64
import contextlib
import itertools
import json
import multiprocessing
import re
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.managers import BaseManager
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

_PAGE = 50
_TIME = "2026-01-01T00:00:00.000Z"


class Cloud(ThreadingHTTPServer):
    """Objects go by "bucket/name". Start one with `start_cloud`, and use its methods."""

    daemon_threads, request_queue_size = True, 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address, self.lock = f"127.0.0.1:{self.server_port}", threading.Lock()
        self.counter = itertools.count(1)
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.buckets = {"bkt": "region", "rapid": "zone"}
        self.objects, self.generations, self.uploads, self.attributes = {}, {}, {}, {}
        self.log, self.refused, self.delay = [], None, 0
        self.at_once, self.most_at_once = Counter(), Counter()

    def environment(self):
        """Each client has a variable of its own."""
        urls = (
            "STORAGE_EMULATOR_HOST",
            "CLOUD_STORAGE_EMULATOR_ENDPOINT",
            "TENSORSTORE_GCS_HTTP_URL",
        )
        hosts = ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP")
        return dict.fromkeys(urls, f"http://{self.address}") | dict.fromkeys(hosts, self.address)

    def set(self, **settings):
        """`attributes` of the VM; a `delay` of each answer; `refused`, a method and a pattern."""
        vars(self).update(settings)

    def put(self, objects):
        """None deletes."""
        with self.lock:
            self.objects = {k: v for k, v in (self.objects | objects).items() if v is not None}

    def get(self, name=None):
        return self.objects[name] if name else self.objects

    def requests(self, method):
        """The objects that were asked for so, since this was last called."""
        names = [name for own, name in self.log if own == method]
        self.log = [entry for entry in self.log if entry[0] != method]
        return names

    def most_requests_at_once(self, kind):
        return self.most_at_once.pop(kind, 0)

    def names(self, prefix):
        return sorted(n.removeprefix(prefix) for n in list(self.objects) if n.startswith(prefix))

    def handle_error(self, request, address):
        """A client that is killed leaves in mid-request."""


class _Manager(BaseManager):
    pass


_Manager.register("Cloud", Cloud, exposed=[name for name in vars(Cloud) if name[0] != "_"])


@contextlib.contextmanager
def start_cloud():
    """In a process of its own, since Arrow holds the GIL through some of its requests."""
    with _Manager(ctx=multiprocessing.get_context("spawn")) as manager:
        yield manager.Cloud()


def _token(key):
    """Clients put it into a URL as it is."""
    return "\0".join(key).encode().hex()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def answer(self):
        cloud, url = self.server, urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        size = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            return
        with self.counted():
            time.sleep(cloud.delay)
            with cloud.lock:
                status, content, *headers = self.route(url.path, body)
        if status >= 400 and not content:
            content = {"error": {"code": status, "message": self.responses.get(status, "?")[0]}}
        content = json.dumps(content).encode() if isinstance(content, dict) else content
        self.send_response(status)
        usual = {"Content-Length": len(content), "Metadata-Flavor": "Google"}
        for header in (usual | {"Content-Type": "application/json"} | dict(*headers)).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = do_PATCH = answer

    @contextlib.contextmanager
    def counted(self):
        cloud, kind = self.server, "read" if self.query.get("alt") == "media" else self.command
        with cloud.lock:
            cloud.at_once[kind] += 1
            cloud.most_at_once[kind] = max(cloud.most_at_once[kind], cloud.at_once[kind])
        yield
        with cloud.lock:
            cloud.at_once[kind] -= 1

    def route(self, path, body):
        cloud = self.server
        if path.startswith("/session/"):
            return self.go_on_uploading(path, body)
        found = re.fullmatch(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(/o)?/?([^/]*)", path)
        if not found:
            return self.metadata_server(path)
        bucket, is_object, name = found[1], found[2], unquote(found[3])
        if bucket not in cloud.buckets:
            return 404, b""
        if not is_object:
            return 200, {"name": bucket, "id": bucket, "locationType": cloud.buckets[bucket]}
        if self.command == "POST":
            return self.upload(bucket, body)
        if not name:
            return self.refusal("list", bucket) or self.listing(bucket)
        key, is_read = f"{bucket}/{name}", self.query.get("alt") == "media"
        if refusal := self.refusal("read" if is_read else self.command, key):
            return refusal
        if key not in cloud.objects:
            return 404, b""
        if self.command == "DELETE":
            del cloud.objects[key]
            return 204, b""
        return self.download(key) if is_read else (200, self.described(key))

    def refusal(self, method, key):
        self.server.log.append((method, key))
        refused = self.server.refused
        return refused and refused[0] == method and re.search(refused[1], key) and (403, b"")

    def metadata_server(self, path):
        name = path.rpartition("/")[2]
        if "/attributes/" in path:
            self.server.log.append(("metadata", name))
            value = self.server.attributes.get(name)
            return (404, b"") if value is None else (200, value.encode())
        if name == "token":
            return 200, {"access_token": "test", "expires_in": 3600, "token_type": "Bearer"}
        if "service-accounts" in path:
            return 200, {"email": "test", "scopes": ["test"], "aliases": []}
        if path.startswith("/storage"):
            self.server.log.append(("unknown", path))
        return 404, b""

    def described(self, key):
        content, (bucket, _, name) = self.server.objects[key], key.partition("/")
        checksum = base64.b64encode(google_crc32c.Checksum(content).digest()).decode()
        generation = str(self.server.generations.get(key, 1))
        sizes = {"size": str(len(content)), "generation": generation, "metageneration": "1"}
        times = {"timeCreated": _TIME, "updated": _TIME}
        return {"bucket": bucket, "name": name, "crc32c": checksum} | sizes | times

    def listing(self, bucket):
        prefix, entries = self.query.get("prefix", ""), {}
        for rest in self.server.names(f"{bucket}/{prefix}"):
            name, (head, slash, _) = prefix + rest, rest.partition("/")
            if (
                self.query.get("startOffset", "")
                <= name
                < self.query.get("endOffset", "\U0010ffff")
            ):
                if slash and self.query.get("delimiter"):
                    entries[f"{prefix}{head}/", "prefixes"] = f"{prefix}{head}/"
                if not (slash and self.query.get("delimiter")) or (
                    rest == f"{head}/" and self.query.get("includeTrailingDelimiter") == "true"
                ):
                    entries[name, "items"] = self.described(f"{bucket}/{name}")
        left = [key for key in sorted(entries) if _token(key) > self.query.get("pageToken", "")]
        shown, page = left[: min(_PAGE, int(self.query.get("maxResults", _PAGE)))], {}
        for key in shown:
            page.setdefault(key[1], []).append(entries[key])
        return 200, page | ({"nextPageToken": _token(shown[-1])} if shown != left else {})

    def download(self, key):
        content = self.server.objects[key]
        headers = {"x-goog-generation": self.server.generations.get(key, 1)}
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, headers
        first, last = int(asked[1]), min(int(asked[2] or len(content)), len(content) - 1)
        if first >= len(content):
            return 416, b""
        headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
        return 206, content[first : last + 1], headers

    def upload(self, bucket, body):
        if self.query["uploadType"] == "media":
            return self.store(f"{bucket}/{self.query['name']}", body)
        session = f"/session/{next(self.server.counter)}"
        self.server.uploads[session] = f"{bucket}/{json.loads(body)['name']}", bytearray()
        return 200, b"", {"Location": f"http://{self.server.address}{session}"}

    def go_on_uploading(self, session, body):
        key, content = self.server.uploads[session]
        if self.command == "DELETE":
            del self.server.uploads[session]
            return 499, b""
        content += body
        if self.headers["Content-Range"].endswith("*"):
            return 308, b"", {"Range": f"bytes=0-{len(content) - 1}"}
        return self.store(key, bytes(content))

    def store(self, key, content):
        cloud = self.server
        if refusal := self.refusal("write", key):
            return refusal
        now = cloud.generations.get(key, 1) if key in cloud.objects else 0
        if int(self.query.get("ifGenerationMatch", now)) != now:
            return 412, b""
        cloud.objects[key], cloud.generations[key] = content, 1 + next(cloud.counter)
        return 200, self.described(key)
