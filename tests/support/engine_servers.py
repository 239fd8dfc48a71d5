"""The stand-ins keep the limits and replies of vLLM 0.32, its TPU back end, and SGLang 1.0.1."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np


def refusal(message, status=400):
    return status, {"error": {"message": message}}


def vllm(export, max_logprobs=20, on_tpu=False):
    def answer(route, body):
        prompts, wanted = body.get("prompt"), body.get("logprob_token_ids")
        if route != "/v1/completions":
            return 404, {"detail": "Not Found"}
        if body.get("model", "items") != "items":
            return refusal(f"The model `{body['model']}` does not exist.", 404)
        if len(prompts) > 1024:
            return refusal("prompt list length exceeds the maximum allowed count of 1024.")
        if (count := len(wanted or ()) or body["logprobs"]) > (128 if wanted else max_logprobs):
            return refusal(f"Requested logprobs of {count}, which is greater than max allowed")
        if max(*map(max, prompts), *(wanted or [0])) >= export.model.config.vocab_size:
            return refusal("Token id is out of vocabulary")
        if wanted and on_tpu:
            return refusal("list index out of range", 500)
        assert body["max_tokens"] == 1 and body["return_tokens_as_token_ids"]
        choices = []
        for length in set(map(len, prompts)):
            indices = [index for index, prompt in enumerate(prompts) if len(prompt) == length]
            rows = export.logprobs([prompts[index] for index in indices]).numpy()
            for index, row in zip(indices, rows, strict=True):
                tokens = [row.argmax(), *(wanted or np.argsort(-row)[:count])]
                top = {f"token_id:{token}": float(row[token]) for token in tokens}
                choices.append({"index": index, "logprobs": {"top_logprobs": [top]}})
        return 200, {"choices": choices}

    return answer


def sglang(export, max_running_requests=4096):
    def answer(route, body):
        if route != "/generate":
            return 404, {"detail": "Not Found"}
        options = body["sampling_params"]
        width, count = options["beam_width"], options.get("n", 1)
        assert options["max_new_tokens"] == 3 and count <= width
        if width > max_running_requests:
            return refusal(f"beam_width ({width}) needs {width} req-to-token slots")
        if width > len({path[:2] for path in export.tokens.values()}):
            return refusal(f"beam_width ({width}) exceeds the trie frontier capacity")
        beams = [
            {"output_ids": path, "meta_info": {"sequence_score": score / 3}}
            for path, score in zip(*export.generate(body["input_ids"], width), strict=True)
        ]
        return 200, {"meta_info": {"beam_results": beams[:count]}}

    return answer


@contextlib.contextmanager
def serving(answer, api_key=None):
    """A server with its `url`, the `bodies` that it got, and an `answer` that can be replaced."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if api_key and self.headers["Authorization"] != f"Bearer {api_key}":
                status, reply = 401, {"error": "Unauthorized"}
            else:
                status, reply = server.answer(self.path, server.bodies[-1])
            server.sessions.append(self.headers["X-Session-Token"])
            self.send_response(status)
            self.send_header("x-session-token", "replica 2")
            self.end_headers()
            self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.bodies = f"http://127.0.0.1:{server.server_port}", []
        server.answer, server.sessions = answer, []
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
