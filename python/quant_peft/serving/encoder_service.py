"""Serves the embeddings of an encoder."""

import asyncio
import base64
import concurrent.futures
import json
from collections.abc import Callable, Mapping

import numpy as np
from aiohttp import web
from aiohttp.typedefs import Handler

from quant_peft.serving.api_error import ApiError
from quant_peft.serving.bodies import EmbeddingBody
from quant_peft.serving.catalog import Catalog
from quant_peft.serving.embedding import Encoder
from quant_peft.serving.jobs import Admission
from quant_peft.serving.metrics import Metrics
from quant_peft.serving.transport import read_body


class EncoderService:
    """One request runs at a time, and `queue` more may wait."""

    def __init__(self, encoder: Encoder, queue: int) -> None:
        self.catalog = Catalog(encoder.name)
        self._encoder, self._admission = encoder, Admission(1 + queue)
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "encoder")
        self._tokens = 0

    def start(self, metrics: Metrics, on_failure: Callable[[Exception], object]) -> None:
        pass

    def list_handlers(self) -> Mapping[str, Handler]:
        return {"/v1/embeddings": self._embed}

    async def read_statistics(self) -> Mapping[str, int]:
        return {"prompt_tokens": self._tokens}

    async def reload(self) -> None:
        pass

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _write_answer(self, body: EmbeddingBody) -> str:
        try:
            vectors, tokens = self._encoder.encode(body.input)
        except ValueError as error:
            raise ApiError(str(error), param="input") from None
        self._tokens += tokens
        if body.dimensions is not None:
            vectors = vectors[:, : body.dimensions]
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        if body.encoding_format == "base64":
            encoded = [base64.b64encode(row.tobytes()).decode() for row in vectors.astype("<f4")]
        else:
            encoded = vectors.tolist()
        data = [{"object": "embedding", "index": i, "embedding": e} for i, e in enumerate(encoded)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json.dumps(
            {"object": "list", "model": self.catalog.base, "data": data, "usage": usage}
        )

    async def _embed(self, request: web.Request) -> web.Response:
        body = await read_body(request, EmbeddingBody)
        self.catalog.resolve(body.model)
        if (body.dimensions or 0) > (most := self._encoder.dimensions):
            message = f"dimensions is {body.dimensions}, and the model has {most}"
            raise ApiError(message, param="dimensions")
        with self._admission.admit(1):
            text = await asyncio.wrap_future(self._thread.submit(self._write_answer, body))
        return web.json_response(text=text)
