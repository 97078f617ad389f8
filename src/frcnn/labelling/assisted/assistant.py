"""The work behind the page: learning, suggesting, and looking for the next photo.

One thread does all of it, in `work`. The page only reads what is there already, and so never waits.
"""

import heapq
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import structs

from frcnn.data.dataset import Sample
from frcnn.inference.detector import Detector
from frcnn.labelling.assisted.choosing import Look, ranked
from frcnn.labelling.assisted.labels import UNNAMED, Label
from frcnn.labelling.assisted.project import Photo, Project, State
from frcnn.labelling.assisted.suggesting import MIN_SCORE, TRIALS, Suggester, as_labels, distinct, in_classes
from frcnn.utils.console import log
from frcnn.utils.errors import FrcnnError, ImageError

if TYPE_CHECKING:
    from frcnn.labelling.assisted.learner import Learner

_POOL = 40  # the photos among which the next is chosen
_SCOUTED_PER_ROUND = 3
_SCOUTED_PER_CHANGE = 10
_UPCOMING = 2
_MAX_TRIALS_AT_ONCE = 3
_MAX_LOOKS_AT_ONCE = 100
_OPEN_SECONDS = 10  # since a tab last said which photo it shows
_AGNOSTIC_THRESHOLD = 0.15
_FIRST_LEARNED_THRESHOLD = 0.3
_UNTRIED_MERIT = 0.3


@dataclass(frozen=True)
class Models:
    """They are made when they are first needed, since that takes seconds."""

    first: Callable[[], Detector]
    learner: Callable[[], "Learner"]
    name: str = ""
    """Of the first model, if the user has chosen it."""
    adds_classes: bool = False
    """Whether the first model's classes are suggested even if the project lacks them."""


@dataclass(frozen=True)
class _Found:
    labels: list[Label]
    threshold: float
    basis: object
    """What the model knew at the time."""


class Assistant:
    def __init__(self, project: Project, models: Models, seed: int = 0) -> None:
        self.project = project
        self.activity = "Starting the model"
        self.failure = ""
        self.learned_from = 0
        """How many confirmed photos the model has been given."""
        self._models = models
        self._random = random.Random(seed)
        self._wake = threading.Event()
        self._open: dict[str, tuple[Photo, float]] = {}  # by tab
        self._found: dict[Photo, _Found] = {}
        self._looks: dict[Photo, Look] = {}
        self._pool = deque[Photo](maxlen=_POOL)
        self._unscouted: list[Photo] = []
        self._to_scout = _POOL
        self._queue: list[Photo] = []
        self._repeats: set[Photo] = set()  # near duplicates of better photos
        self._taught: dict[Photo, object] = {}  # with the labels that the learner has of each
        self._tried_on = {photo for photo in project.listed() if photo.is_confirmed}
        self._round = 0
        self._is_learning = False
        self._first = Suggester(
            models.name or "the built-in model", self._first_detections, _AGNOSTIC_THRESHOLD, 0
        )
        self._own = Suggester(
            "your own model", self._own_detections, _FIRST_LEARNED_THRESHOLD, _UNTRIED_MERIT
        )
        if models.name:
            self._first.default_merit = 1

    def show(self, tab: str, photo: Photo) -> None:
        """Note that a tab shows this photo, whose suggestions then come before all other work."""
        self._open[tab] = photo, time.monotonic()
        if photo not in self._found:
            self.wake()

    def jump_to(self, tab: str, photo: Photo) -> None:
        """A photo out of turn may have suggestions from long ago, which are not worth showing."""
        if photo not in self._shown() and photo.needs_suggestions and self._is_stale(photo):
            self._found.pop(photo, None)
        self.show(tab, photo)

    def wake(self) -> None:
        self._wake.set()

    def next_photos(self, count: int, tab: str = "") -> list[Photo]:
        """Unfinished work first, then a dataset's labels in their order, and then the ranking."""
        shown = set(self._shown(but_for=tab))
        places = {photo: place for place, photo in enumerate(self._queue)}

        def order(photo: Photo) -> tuple[object, ...]:
            state = photo.record.state
            urgency = photo in shown, state is State.SKIPPED, state is not State.DRAFT
            if photo.came_labelled:
                return *urgency, False, -1
            # A key is a hash, so its order is as good as a random one.
            return *urgency, photo in self._repeats, places.get(photo, len(places)), photo.key

        waiting = (photo for photo in self.project.listed() if not (photo.is_confirmed or photo.error))
        return heapq.nsmallest(count, waiting, key=order)

    def candidates(self, photo: Photo) -> list[Label]:
        """Every box that the model thinks possible, best first."""
        found = self._found.get(photo)
        if not found or self._models.adds_classes:
            return found.labels if found else []
        classes = set(self.project.classes)  # of which one may have been renamed since
        return [one if one.name in classes else structs.replace(one, name=UNNAMED) for one in found.labels]

    def suggestions(self, photo: Photo) -> list[Label] | None:
        """None until the model has looked at the photo."""
        found = self._found.get(photo)
        return distinct(self.candidates(photo), found.threshold) if found else None

    @property
    def suggester(self) -> Suggester:
        """The model that has lately saved more work."""
        return self._own if self._round and self._own.merit() >= self._first.merit() else self._first

    def run(self) -> None:
        """Work for ever. Labelling goes on without suggestions if a model fails."""
        try:
            while True:
                self._wake.clear()
                if not self.work():
                    self.activity = ""
                    self._wake.wait()
        except Exception as error:
            expected = isinstance(error, FrcnnError | OSError)
            self.failure = str(error) if expected else f"{type(error).__name__}: {error}"
            self.activity = ""
            log.error("%s; labelling goes on without new suggestions", self.failure)

    def work(self) -> bool:
        """Do one round of all that there is to do, and say whether there was anything."""
        if self._taught or not self._tried_on:  # after a restart, the model that was saved is needed first
            self._serve_tabs()
        has_news = self._take_labels()
        self._serve_tabs()
        has_learned = self._is_learning and self._learner.has_more_to_learn
        if has_learned:
            self.activity = "Learning"
            self._learner.learn(self._serve_tabs)
            self._round += 1
            self._refresh_upcoming()
            self.learned_from = len(self._taught)
        scouted = self._scout()
        if has_news or scouted:
            self._rank()
        return self._refresh_upcoming() or has_news or has_learned or scouted

    @cached_property
    def _detector(self) -> Detector:
        detector = self._models.first()
        if self._models.name:
            self._first.default_threshold = detector.threshold
        return detector

    @cached_property
    def _learner(self) -> "Learner":
        return self._models.learner()

    def _first_detections(self, photo: Photo) -> list[Label]:
        found = as_labels(self._detector.detect(photo.path, MIN_SCORE))
        if self._models.adds_classes:
            return found
        return in_classes(found, self._detector.classes, self.project.classes)

    def _own_detections(self, photo: Photo) -> list[Label]:
        sample = Sample(photo.key, photo.path, photo.path, size=photo.size)
        # Most of the pool is never labelled.
        is_wanted = photo.is_confirmed or photo in [*self._shown(), *self.next_photos(_UPCOMING)]
        return as_labels(self._learner.detect(sample, keeps_features=is_wanted))

    def _shown(self, but_for: str | None = None) -> list[Photo]:
        since = time.monotonic() - _OPEN_SECONDS
        return [photo for tab, (photo, seen) in list(self._open.items()) if seen > since and tab != but_for]

    def _serve_tabs(self) -> None:
        for photo in self._shown():
            if photo not in self._found and not photo.error:
                self._detect(photo)

    def _detect(self, photo: Photo) -> None:
        suggester = self.suggester
        basis = self._basis()
        with noting_errors(photo):
            self._found[photo] = _Found(suggester.detect(photo), suggester.threshold(), basis)

    def _take_labels(self) -> bool:
        """Try the models on what was confirmed since the last round, and then hand that to the learner."""
        with self.project.lock:
            confirmed = [photo for photo in self.project.listed() if photo.is_confirmed and not photo.error]
            labels: dict[Photo, object] = {photo: photo.record.labels for photo in confirmed}
        if labels == self._taught:
            return False
        self.activity = "Learning"
        new = [photo for photo in confirmed if photo not in self._tried_on]
        self._tried_on.update(new)
        self._to_scout = max(self._to_scout, _SCOUTED_PER_CHANGE)
        for photo in new[-_MAX_TRIALS_AT_ONCE:]:
            with noting_errors(photo):
                if not (self.suggester is self._own and len(self._own.trials) == TRIALS):
                    self._first.try_on(photo)
                if self._round:
                    self._own.try_on(photo)
        for photo in confirmed:
            with noting_errors(photo):
                _ = photo.size
        dataset = self.project.dataset([photo for photo in confirmed if not photo.error])
        self._is_learning = bool(len(dataset.ordinary_objects()))
        if self._is_learning:
            changed = [photo.key for photo in confirmed if labels[photo] != self._taught.get(photo)]
            self._learner.take(dataset, changed)
            self._round = max(self._round, self._learner.is_restored)
        self._taught = labels
        return True

    def _scout(self) -> bool:
        """Detect in a few more photos, which take the places of the pool's oldest."""
        waiting = [p for p in self.project.listed() if p.needs_suggestions and p.record.state is State.NEW]
        others = set(waiting).difference(self._shown())
        eligible = others.difference(self._pool) or set(filter(self._is_stale, others))
        count = min(self._to_scout, _SCOUTED_PER_ROUND, len(eligible))
        self._to_scout -= count
        for _ in range(count):
            self.activity = "Choosing photos"
            while not self._unscouted or self._unscouted[-1] not in eligible:
                self._unscouted = self._unscouted[:-1] or self._random.sample(waiting, len(waiting))
            photo = self._unscouted.pop()
            eligible.remove(photo)
            if photo not in self._pool:
                self._pool.append(photo)
            self._detect(photo)
            self._serve_tabs()
        return count > 0

    def _rank(self) -> None:
        shown = self._shown()
        labelled = [*self._taught, *shown]
        # The best stay in the running when the pool moves on.
        pool = [p for p in dict.fromkeys([*self._queue[:_UPCOMING], *self._pool]) if p.needs_suggestions]
        pool = [photo for photo in pool if photo not in shown]
        for photo in [p for p in [*pool, *labelled] if p not in self._looks][:_MAX_LOOKS_AT_ONCE]:
            with noting_errors(photo):
                self._looks[photo] = Look.of(photo.path)
        pool = [photo for photo in pool if photo in self._looks]
        order = ranked(
            [self._looks[photo] for photo in pool],
            [distinct(self.candidates(photo), MIN_SCORE) for photo in pool],
            [self._looks[photo] for photo in labelled if photo in self._looks],
            [[label.name for label in photo.labels()] for photo in self._taught],
        )
        self._repeats = self._repeats.difference(pool) | {pool[index] for index, worth in order if not worth}
        self._queue = [pool[index] for index, worth in order if worth]

    def _refresh_upcoming(self) -> bool:
        """Give the next photos the suggestions of the latest weights."""
        shown = self._shown()
        upcoming = [photo for photo in self.next_photos(_UPCOMING) if photo not in shown]
        stale = [photo for photo in upcoming if self._is_stale(photo)]
        for photo in stale:
            self._detect(photo)
            self._serve_tabs()
        return bool(stale)

    def _basis(self) -> object:
        return self._round if self.suggester is self._own else tuple(self.project.classes)

    def _is_stale(self, photo: Photo) -> bool:
        found = self._found.get(photo)
        return not found or found.basis != self._basis()


@contextmanager
def noting_errors(photo: Photo) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        if not photo.error:
            log.warning("%s; it is skipped", error)
        photo.error = str(error)
