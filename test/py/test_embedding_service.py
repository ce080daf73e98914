"""The example service, over HTTP on a port of its own."""

import http.client
import json
import threading
from pathlib import Path

import numpy as np
import torch
import transformers


def test_the_service_embeds_as_pytorch_does(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    from embedding_service import MODEL, Embeddings, SentenceEmbedder, make_server

    def post(body):
        connection = http.client.HTTPConnection(*server.server_address, timeout=60)
        connection.request("POST", "/", body)
        with connection.getresponse() as response:
            return response.status, json.load(response)

    embed, texts = Embeddings(MODEL, max_batch=2, max_length=16), ["The cat is asleep in the sun.", "cat", "a dog"]
    with make_server(embed, port=0) as server, embed.run:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        status, vectors = post(json.dumps(texts))
        refusals = [post(body)[0] for body in ("{", "[]", "[1]", '["\\ud800"]', json.dumps(["word " * 20]))]
        server.shutdown()
    tokens = embed.tokenizer(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = SentenceEmbedder(transformers.AutoModel.from_pretrained(MODEL))(
            tokens.input_ids, tokens.attention_mask
        )
    assert (status, refusals) == (200, [400] * 5)
    np.testing.assert_allclose(vectors, expected, atol=1e-5)
