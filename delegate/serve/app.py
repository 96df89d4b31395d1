"""The routes."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from delegate.serve import tasks
from delegate.serve.bodies import Fields, read_form, read_json
from delegate.serve.chat import Chat
from delegate.serve.completions import Completion
from delegate.serve.errors import ApiError, as_api_error, bad_field, json_response
from delegate.serve.generation import Generation
from delegate.serve.guard import Guard
from delegate.serve.models import EMBEDDING, GENERATION, TRANSCRIPTION, Generator, Model

_Answer = Callable[[Request, Any, str, Fields], Awaitable[Response]]


def make_app(
    models: Mapping[str, Model], api_key: str | None, origins: Collection[str], is_local: bool
) -> Starlette:
    def find(name: str) -> Model:
        if name not in models:
            message = f"there is no model {name!r:.80}; there are {list(models)}"
            raise ApiError(404, message, "model", "model_not_found")
        return models[name]

    def described(name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": find(name).created,
            "owned_by": "delegate",
        }

    async def health(request: Request) -> Response:
        if any(model.is_lost for model in models.values()):
            raise ApiError(503, "the GPU was lost; restart the server")
        return json_response({"status": "ok"})

    async def all_models(request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(described, models))})

    async def one_model(request: Request) -> Response:
        return json_response(described(request.path_params["name"]))

    def post(path: str, task: str, answer: _Answer) -> Route:
        async def endpoint(request: Request) -> Response:
            try:
                fields = await (read_form if task == TRANSCRIPTION else read_json)(request)
                name = fields.need("model", str)
                if find(name).task != task:
                    raise bad_field("model", f"its task is {find(name).task}, not {task}")
                return await answer(request, find(name), name, fields)
            except RecursionError:
                return ApiError(400, "the request is nested too deeply").response()
            except Exception as error:  # or uvicorn would log the request's text unescaped
                return await _refusal(request, error)

        return Route(path, endpoint, methods=["POST"])

    routes = [
        Route("/health", health),
        Route("/v1/models", all_models),
        Route("/v1/models/{name:path}", one_model),
        post("/v1/chat/completions", GENERATION, _generating(Chat)),
        post("/v1/completions", GENERATION, _generating(Completion)),
        post("/v1/embeddings", EMBEDDING, tasks.embed),
        post("/v1/audio/transcriptions", TRANSCRIPTION, tasks.transcribe),
    ]
    middleware = [Middleware(Guard, api_key, origins, is_local)]
    if origins:
        cors = Middleware(CORSMiddleware, list(origins), ["GET", "POST"], allow_headers=["*"])
        middleware.insert(0, cors)
    handlers: dict[Any, Any] = dict.fromkeys((ApiError, HTTPException), _refusal)
    return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)


def _generating(kind: type[Generation]) -> _Answer:
    def answer(request: Request, model: Generator, name: str, fields: Fields) -> Any:
        return kind(model, name, fields).respond(request)

    return answer


async def _refusal(request: Request, error: Exception) -> Response:
    return as_api_error(error).response()
