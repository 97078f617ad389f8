"""The labelling page's server."""

import ipaddress
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.resources import files
from typing import Annotated, Any, Literal

import msgspec
from fastapi import Body, Depends, FastAPI, HTTPException, Query, Request
from fastapi.responses import Response

from frcnn.labelling.assisted.assistant import Assistant, noting_errors
from frcnn.labelling.assisted.labels import Label, Point, boxes_of
from frcnn.labelling.assisted.photos import as_jpeg
from frcnn.labelling.assisted.project import Photo, State, printable
from frcnn.labelling.assisted.suggesting import proposal
from frcnn.report.palette import class_colour
from frcnn.utils.errors import FrcnnError

_FILES = {
    "label.html": "text/html",
    "label.css": "text/css",
    "editor.css": "text/css",
    **{f"{name}.js": "text/javascript" for name in ("label", "editor", "saving", "progress", "gallery")},
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_THUMBNAIL_SIDE = 320
_GALLERY_PAGE = 60
_MAX_BODY = 50_000_000


class _Save(msgspec.Struct):
    version: str
    state: Literal["draft", "skipped", "confirmed"]
    labels: list[Label] | None = None
    suggested: list[Label] | None = None


class _Click(msgspec.Struct):
    point: Point
    labels: list[Label]


async def _content(request: Request) -> bytes:
    if int(request.headers.get("content-length", _MAX_BODY)) >= _MAX_BODY:
        raise HTTPException(413, f"a request must state its length, which must be under {_MAX_BODY:,} bytes")
    return await request.body()


Content = Annotated[bytes, Depends(_content)]


def create_app(assistant: Assistant, password: str = "") -> FastAPI:
    """With a `password`, a browser must first open `/?key=PASSWORD`. Without one, it must be local."""
    app = FastAPI(openapi_url=None)
    project = assistant.project
    run = secrets.token_hex(4)  # so that a browser keeps no picture from another server on this port

    @app.middleware("http")
    async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        if refusal := _refusal(request, password):
            return _json({"detail": refusal}, 403)
        response = await answer(request)
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        if password and "key" in request.query_params:
            response.set_cookie(_cookie(request), password, httponly=True, samesite="strict")
        return response

    @app.exception_handler(FrcnnError)
    @app.exception_handler(msgspec.DecodeError)
    @app.exception_handler(OSError)
    def explain(_: Request, error: Exception) -> Response:
        return _json({"detail": printable(str(error))}, 507 if isinstance(error, OSError) else 400)

    def photo_of(key: str) -> Photo:
        if key not in project.photos:
            raise HTTPException(404, "this photo is not among those that are being labelled")
        return project.photos[key]

    def picture_of(photo: Photo) -> str:
        return f"/pictures/{photo.key}?run={run}"

    def described(photo: Photo) -> dict[str, Any]:
        suggestions = assistant.suggestions(photo) if photo.needs_suggestions else None
        with project.lock:
            return {
                "key": photo.key,
                "name": photo.name,
                "picture": picture_of(photo),
                "size": tuple(photo.size),
                "state": photo.record.state,
                "version": photo.version,
                "labels": photo.labels() if suggestions is None else suggestions,
                "isUntouched": photo.record.labels is None,
                "suggested": suggestions is not None,
                "waiting": photo.needs_suggestions and suggestions is None and not assistant.failure,
            }

    @app.get("/api/status")
    def status(tab: str = "", photo: str = "") -> Response:
        if photo in project.photos:
            assistant.show(tab, project.photos[photo])
        return _json(_status(assistant) | {"upcoming": list(map(picture_of, assistant.next_photos(2)))})

    @app.post("/api/next")
    def next_photo(tab: str = "", after: str = "") -> Response:
        """The photo that is most worth labelling, but for the one that the tab is leaving, or null."""
        while others := [photo for photo in assistant.next_photos(2, tab) if photo.key != after]:
            with noting_errors(others[0]):
                answer = _json(described(others[0]))
                assistant.show(tab, others[0])
                return answer
        return _json(None)

    @app.get("/api/photos")
    def gallery(state: str = "", search: str = "", start: Annotated[int, Query(ge=0)] = 0) -> Response:
        def matches(photo: Photo) -> bool:
            texts = [photo.name, *(label.name for label in photo.record.labels or ())]
            is_wanted = not state or photo.record.state == state
            return is_wanted and any(search.casefold() in text.casefold() for text in texts)

        photos = sorted(filter(matches, project.listed()), key=lambda p: (-p.record.confirmed_at, p.name))
        cards = [
            {
                "key": photo.key,
                "name": photo.name,
                "picture": f"{picture_of(photo)}&small=true",
                "state": photo.record.state,
                "boxes": None if photo.record.labels is None else len(photo.record.labels),
            }
            for photo in photos[start : start + _GALLERY_PAGE]
        ]
        return _json({"total": len(photos), "photos": cards})

    @app.get("/api/photos/{key}")
    def open_photo(key: str, tab: str = "") -> Response:
        assistant.jump_to(tab, photo := photo_of(key))
        return _json(described(photo))

    @app.put("/api/photos/{key}")
    def save(key: str, content: Content) -> Response:
        """A save that builds on an older version gets 409, unless it only repeats what is there."""
        photo = photo_of(key)
        change = msgspec.json.decode(content, type=_Save)
        with project.lock:
            if change.version != photo.version and not project.holds(
                photo, State(change.state), change.labels
            ):
                return _json({"detail": "this photo has changed", "photo": described(photo)}, 409)
            project.save(photo, State(change.state), change.labels, change.suggested)
            answer = _json({"version": photo.version})
        assistant.wake()
        return answer

    @app.post("/api/photos/{key}/proposal")
    def propose(key: str, content: Content) -> Response:
        photo = photo_of(key)
        click = msgspec.json.decode(content, type=_Click)
        return _json(proposal(assistant.candidates(photo), click.point, boxes_of(click.labels), photo.size))

    @app.post("/api/classes")
    def name_class(new: Annotated[str, Body()], old: Annotated[str, Body()] = "") -> Response:
        if old:
            project.rename_class(old, new)
        else:
            project.add_classes([new])
        assistant.wake()
        return _json(None)

    @app.post("/api/keep")
    def keep_given_labels() -> Response:
        """Confirm, as they are, the labels of a dataset that nobody has changed."""
        for photo in project.listed():
            with project.lock, noting_errors(photo):
                if _is_given(photo):
                    project.save(photo, State.CONFIRMED, photo.labels())
        assistant.wake()
        return _json(None)

    @app.get("/pictures/{key}")
    def picture(key: str, small: bool = False) -> Response:
        content = as_jpeg(photo_of(key).path, _THUMBNAIL_SIDE if small else None)
        return Response(content, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=3600"})

    @app.get("/")
    @app.get("/{name}")
    def file(name: str = "label.html") -> Response:
        if name not in _FILES:
            raise HTTPException(404)
        return Response((files("frcnn.labelling") / "templates" / name).read_bytes(), media_type=_FILES[name])

    return app


def _status(assistant: Assistant) -> dict[str, Any]:
    project = assistant.project
    photos = project.listed()
    confirmed = sorted((p.record for p in photos if p.is_confirmed), key=lambda record: record.confirmed_at)
    counts = Counter(label.name for record in confirmed for label in record.labels or ())
    return {
        "folder": printable(str(project.folder)),
        "place": printable(str(project.folder.resolve())),
        "classes": [
            {"name": name, "colour": f"#{bytes(class_colour(label)).hex()}", "count": counts[name]}
            for label, name in enumerate(project.classes)
        ],
        "photos": len(photos),
        "confirmed": len(confirmed),
        "given": sum(map(_is_given, photos)),
        "unreadable": sum(bool(photo.error) for photo in photos),
        "tallies": [record.tally for record in confirmed if record.tally],
        "activity": assistant.activity,
        "failure": printable(assistant.failure),
        "suggester": assistant.suggester.name,
        "learnedFrom": assistant.learned_from,
    }


def _is_given(photo: Photo) -> bool:
    return photo.came_labelled and photo.record.state is State.NEW and not photo.error


def _refusal(request: Request, password: str) -> str:
    """Another site's page may send requests here, under its own origin or under a name that leads here."""
    host = request.headers.get("host", "")
    if request.headers.get("origin", f"http://{host}") != f"http://{host}":
        return "the pages of other sites may not use this server"
    if password:
        given = request.query_params.get("key") or request.cookies.get(_cookie(request), "")
        is_right = secrets.compare_digest(given.encode(), password.encode())
        return "" if is_right else "open the whole address that `frcnn label` printed, with its key"
    return "" if is_loopback(request.url.hostname or "") else "this server answers only as localhost"


def _cookie(request: Request) -> str:
    """Browsers share cookies among a host's ports."""
    return f"frcnn-{request.url.port}"


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _json(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")
