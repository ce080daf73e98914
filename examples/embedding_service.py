"""Serves sentence embeddings on the loopback interface, from one plan for texts of any number and length.

    python examples/embedding_service.py --port 8000
    curl -d '["a cat", "a kitten"]' http://127.0.0.1:8000/

The tokenizer pads each batch, and the plan computes only the real tokens.
"""

import argparse
import itertools
import json
from collections.abc import Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import transformers
from embed_sentences import MODEL, SentenceEmbedder
from torch.export import Dim

import placedc as pc

MAX_REQUEST_BYTES = 1 << 20


class Embeddings:
    def __init__(self, name: str, max_batch: int = 64, max_length: int = 256) -> None:
        self.max_batch, self.max_length = max_batch, max_length
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = SentenceEmbedder(transformers.AutoModel.from_pretrained(name)).eval()
        sizes = [{0: Dim("batch", max=max_batch), 1: Dim("length", max=max_length)}] * 2
        example = self._tokens(["an example", "another"])
        self.run = pc.load(pc.compile(model, example, dynamic_shapes=sizes, padding="attention_mask"))

    def __call__(self, texts: object) -> list[list[float]]:
        if not (isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts)):
            raise ValueError("send a JSON list of one or more strings")
        "".join(texts).encode()  # raises a ValueError for the lone surrogates that JSON allows
        batches = itertools.batched(texts, self.max_batch, strict=False)
        return [vector for batch in batches for vector in self.run(*self._tokens(batch)).tolist()]

    def _tokens(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        tokens = self.tokenizer(list(texts), padding=True, return_tensors="np")
        if (longest := tokens["input_ids"].shape[1]) > self.max_length:
            raise ValueError(f"a text has {longest} tokens, and the most is {self.max_length}")
        return tokens["input_ids"], tokens["attention_mask"]


def make_server(embed: Embeddings, port: int) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_POST(self) -> None:
            try:
                if not 0 < (size := int(self.headers.get("Content-Length", 0))) <= MAX_REQUEST_BYTES:
                    raise ValueError(f"the request must have 1 to {MAX_REQUEST_BYTES} bytes")
                status, reply = HTTPStatus.OK, embed(json.loads(self.rfile.read(size)))
            except (ValueError, RecursionError) as error:
                status, reply = HTTPStatus.BAD_REQUEST, {"error": str(error)}
            body = json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--port", type=int, default=8000)
    port = parser.parse_args().port
    with make_server(Embeddings(MODEL), port) as server:
        print(f"listening on http://127.0.0.1:{server.server_port}/", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
