"""Sentence embeddings by all-MiniLM-L6-v2, in its ONNX form from huggingface.co."""

import io
from collections.abc import Iterable

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from sklearn.preprocessing import normalize
from tokenizers import Tokenizer

from benchmarks.downloads import cached

MODEL = "Xenova/all-MiniLM-L6-v2"


def embed(texts: Iterable[str]) -> NDArray:
    """Return the mean of each text's token vectors, at unit length."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    network = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))

    def pooled(text: str) -> NDArray:
        ids = np.array([tokenizer.encode(text, padding=None).ids], np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        return network.run(["last_hidden_state"], inputs)[0][0].mean(axis=0)

    return normalize([pooled(text) for text in texts])


def minilm(name: str, texts: Iterable[str]) -> NDArray:
    """Return the texts' embeddings, which are cached under `name` in half precision."""

    def pack() -> bytes:
        file = io.BytesIO()
        np.save(file, embed(texts).astype(np.float16))
        return file.getvalue()

    return np.load(cached(f"{name}-minilm.npy", pack)).astype(float)
