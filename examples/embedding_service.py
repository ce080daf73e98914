"""Serves sentence embeddings on the loopback interface, from one plan with an entry for each shape bucket.

    python examples/embedding_service.py --port 8000
    curl -d '["a cat", "a kitten"]' http://127.0.0.1:8000/

A plan never pads. The service does, with a mask, to the smallest bucket that holds the texts.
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

import placedc as pc

BATCHES, LENGTHS = (1, 8), (16, 64, 256)
MAX_REQUEST_BYTES = 1 << 20


class Embeddings:
    def __init__(self, name: str, batches: Sequence[int] = BATCHES, lengths: Sequence[int] = LENGTHS) -> None:
        self.batches, self.lengths = sorted(batches), sorted(lengths)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = SentenceEmbedder(transformers.AutoModel.from_pretrained(name)).eval()
        entries = {
            f"{batch}x{length}": ((np.zeros((batch, length), np.int64), np.ones((batch, length), np.int64)), {})
            for batch, length in itertools.product(batches, lengths)
        }
        self.run = pc.load(pc.compile(model, entries=entries))

    def __call__(self, texts: object) -> list[list[float]]:
        if not (isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts)):
            raise ValueError("send a JSON list of one or more strings")
        "".join(texts).encode()  # raises a ValueError for the lone surrogates that JSON allows
        rows = self.tokenizer(texts)["input_ids"]
        if (longest := max(map(len, rows))) > self.lengths[-1]:
            raise ValueError(f"a text has {longest} tokens, and the most is {self.lengths[-1]}")
        # Texts of like length share a call.
        order, vectors = sorted(range(len(rows)), key=lambda number: len(rows[number])), {}
        for start in range(0, len(order), self.batches[-1]):
            group = order[start : start + self.batches[-1]]
            vectors.update(zip(group, self._embed([rows[number] for number in group]), strict=True))
        return [vectors[number].tolist() for number in range(len(rows))]

    def _embed(self, rows: list[list[int]]) -> np.ndarray:
        batch = next(size for size in self.batches if size >= len(rows))
        length = next(size for size in self.lengths if size >= max(map(len, rows)))
        ids, mask = np.zeros((2, batch, length), np.int64)
        for number, row in enumerate(rows):
            ids[number, : len(row)], mask[number, : len(row)] = row, 1
        return self.run(ids, mask)[: len(rows)]  # the shape picks the entry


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
