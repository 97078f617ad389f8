// The box editor of the labelling page and of the review page. Boxes are x1, y1, x2, y2 in the photo's pixels.

const SVG = "http://www.w3.org/2000/svg";
const DRAG_PIXELS = { mouse: 4, pen: 6, touch: 10 }; // a pointer that moves less has clicked
const REACH_PIXELS = { mouse: 7, pen: 10, touch: 20 };
const MARGIN_PIXELS = 18;
const HOVER_MILLISECONDS = 70;
const MAX_SCALE = 40;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
// The coordinates that each handle moves, and its cursor.
const HANDLES = { "01": "nwse", "21": "nesw", "03": "nesw", "23": "nwse", 0: "ew", 2: "ew", 1: "ns", 3: "ns" };

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const areaOf = ([x1, y1, x2, y2]) => (x2 - x1) * (y2 - y1);
const centreOf = ([x1, y1, x2, y2]) => [(x1 + x2) / 2, (y1 + y2) / 2];
const ordered = ([a, b, c, d]) => [Math.min(a, c), Math.min(b, d), Math.max(a, c), Math.max(b, d)];
const holds = ([x1, y1, x2, y2], [x, y], reach = 0) =>
  x >= x1 - reach && x <= x2 + reach && y >= y1 - reach && y <= y2 + reach;
export const rectangle = ([x1, y1, x2, y2]) => ({ x: x1, y: y1, width: x2 - x1, height: y2 - y1 });

export function shape(parent, tag, attributes) {
  const made = parent.appendChild(document.createElementNS(SVG, tag));
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

// A label that a person has changed is no longer a suggestion, and so has no score.
function withBox({ score, ...label }, box) {
  const old = label.box;
  const moved = (value, axis) =>
    box[axis] + ((value - old[axis]) * (box[axis + 2] - box[axis])) / (old[axis + 2] - old[axis]);
  const carried = (points) => points?.map((point) => point.map(moved));
  return { ...label, box, outline: label.outline?.map(carried), corners: carried(label.corners) };
}

export class Editor {
  labels = []; // replaced and never changed in place, so that the history can keep them
  selected = -1;
  #past = [];
  #future = [];
  #bounds = [0, 0, 1, 1];
  #context = [];
  #view = { scale: 1, x: 0, y: 0 };
  #isFitted = true;
  #pointers = new Map();
  #gesture = null;
  #ghost = null;
  #cursor = null;
  #hover = 0;
  #lastNudge = 0;
  #isSpaceDown = false;
  #isPicked = false; // whether the selected box was clicked on, and not just made

  // `host` has colourOf(name) and changed(), and may have selectionChanged(), propose(point) and
  // foundNothing(). It has newName() too, unless it is `single`: there is then always one box, which a newly
  // drawn one replaces.
  constructor(element, host) {
    this.element = element;
    this.host = host;
    element.classList.add("editor");
    element.tabIndex = 0;
    this.image = element.appendChild(Object.assign(new Image(), { alt: "", draggable: false }));
    this.overlay = shape(element, "svg", {});
    const listen = (type, method) => element.addEventListener(type, method.bind(this), { passive: false });
    listen("pointerdown", this.#press);
    listen("pointermove", this.#move);
    listen("pointerup", this.#release);
    listen("pointercancel", this.#release);
    listen("pointerleave", () => this.#hoverAt(null));
    listen("wheel", this.#wheel);
    listen("contextmenu", (event) => event.preventDefault());
    listen("touchmove", (event) => event.preventDefault()); // or a quick drag is a fling, which eats the next tap
    addEventListener("keyup", this.#letGo.bind(this));
    addEventListener("blur", this.#letGo.bind(this));
    new ResizeObserver(() => (this.#isFitted ? this.fit() : this.render())).observe(element);
  }

  // `bounds` is the part of the photo that the picture shows, and `context` are boxes that cannot be edited.
  // `history` is what the editor had when it last showed this photo.
  show({ picture, bounds, labels, context = [], history }) {
    if (picture) this.image.src = picture;
    else this.image.removeAttribute("src");
    this.#bounds = bounds;
    this.#context = context;
    this.#gesture = this.#ghost = null;
    this.reset(labels, history);
    this.fit();
  }

  reset(labels, { past = [], future = [] } = {}) {
    this.labels = labels;
    this.#past = past;
    this.#future = future;
    this.select(this.host.single ? 0 : -1);
  }

  get history() {
    return { past: this.#past, future: this.#future };
  }

  get canUndo() {
    return this.#past.length > 0;
  }

  get canRedo() {
    return this.#future.length > 0;
  }

  get isDragging() {
    return this.#gesture !== null;
  }

  select(index) {
    this.selected = this.host.single ? 0 : index;
    this.render();
    this.host.selectionChanged?.();
  }

  // One step of the history, from the labels as they were `before`.
  change(labels, selected = this.selected, before = this.labels) {
    if (before) this.#past.push(before);
    this.#future = [];
    this.#ghost = null;
    this.#lastNudge = 0;
    this.labels = labels;
    this.select(selected);
    this.host.changed();
  }

  add(label) {
    if (this.host.single) this.change([withBox(this.labels[0], label.box)]);
    else this.change([...this.labels, label], this.labels.length);
  }

  remove(index = this.selected) {
    if (index >= 0 && !this.host.single) this.change(this.labels.toSpliced(index, 1), -1);
  }

  rename(name) {
    const label = this.labels[this.selected];
    if (label && label.name !== name) this.#replace({ ...withBox(label, label.box), name });
  }

  undo() {
    this.#travel(this.#past, this.#future);
  }

  redo() {
    this.#travel(this.#future, this.#past);
  }

  fit() {
    const { width, height } = rectangle(this.#bounds);
    const { clientWidth, clientHeight } = this.element;
    const room = [clientWidth, clientHeight].map((side) => Math.max(side - 2 * MARGIN_PIXELS, 1));
    this.#view.scale = this.fittedScale = Math.min(room[0] / width, room[1] / height);
    this.#centreOn(centreOf(this.#bounds));
    this.#isFitted = true;
  }

  zoom(factor, about) {
    const selected = this.labels[this.selected];
    about ??= selected ? this.toScreen(centreOf(selected.box)) : this.#middle();
    const view = this.#view;
    if (view.scale * factor <= this.fittedScale) return this.fit();
    const growth = Math.min(factor, Math.max(MAX_SCALE, this.fittedScale) / view.scale);
    view.scale *= growth;
    this.#pan((about[0] - view.x) * (1 - growth), (about[1] - view.y) * (1 - growth));
  }

  toScreen(values) {
    const { scale, x, y } = this.#view;
    return values.map((value, index) => value * scale + (index % 2 ? y : x));
  }

  // Whether the key was one of the editor's.
  handleKey(event) {
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    if (this.#gesture) return key === "Escape" ? (this.#abandon(), true) : true;
    if (event.ctrlKey || event.metaKey) {
      if (key === "y" || (key === "z" && event.shiftKey)) this.redo();
      else if (key === "z") this.undo();
      return key === "y" || key === "z";
    }
    if (key in ARROWS) this.#nudge(ARROWS[key], event);
    else if (event.altKey) return false;
    else if (key === "Tab") return event.target === this.element && !this.host.single && this.#step(event.shiftKey ? -1 : 1);
    else if (key === "Escape") return !this.host.single && (this.select(-1), true);
    else if (key === "Delete" || key === "Backspace") this.remove();
    else if (key === "b") this.#addInMiddle();
    else if (key === "+" || key === "=") this.zoom(1.5);
    else if (key === "-") this.zoom(1 / 1.5);
    else if (key === "f") this.fit();
    else if (key === "h") this.element.classList.add("bare");
    else if (key === " " && !event.target.closest("button")) this.#isSpaceDown = true;
    else return false;
    return true;
  }

  render() {
    const frame = rectangle(this.toScreen(this.#bounds));
    const [left, top, width, height] = Object.values(frame).map((value) => `${value}px`);
    Object.assign(this.image.style, { left, top, width, height });
    const overlay = this.overlay;
    overlay.replaceChildren();
    for (const box of this.#context) shape(overlay, "rect", { class: "context", ...rectangle(this.toScreen(box)) });
    this.labels.forEach((label, index) => index === this.selected || this.#draw(label, ""));
    if (this.selected >= 0) this.#draw(this.labels[this.selected], "selected");
    if (this.#ghost) this.#draw(this.#ghost, "ghost");
    if (this.#cursor) {
      const [x, y] = this.#cursor;
      shape(overlay, "path", { class: "guides", d: `M${x} ${frame.y}v${frame.height}M${frame.x} ${y}h${frame.width}` });
    }
  }

  #draw(label, role) {
    const box = this.toScreen(label.box);
    const kind = `${role === "ghost" ? "" : "box"} ${role} ${label.score === undefined ? "" : "suggested"}`;
    const group = shape(this.overlay, "g", { class: kind });
    group.style.color = this.host.colourOf(label.name);
    for (const part of label.outline ?? (label.corners ? [label.corners] : [])) shape(group, "polygon", { points: this.toScreen(part.flat()).join(" ") });
    shape(group, "rect", { class: "shadow", ...rectangle(box) });
    shape(group, "rect", { class: "edge", ...rectangle(box) });
    const name = label.name || "?";
    // A caption that is far wider than its box would hide the neighbours.
    if (role || box[2] - box[0] > 4 * name.length) {
      const y = box[1] < 20 ? box[1] + 15 : box[1] - (role === "selected" ? 9 : 5);
      shape(group, "text", { x: box[0] + 2, y }).textContent = name;
    }
    if (role !== "selected") return;
    for (const [x, y] of ["01", "21", "03", "23"]) shape(group, "circle", { cx: box[x], cy: box[y], r: 5 });
  }

  #press(event) {
    this.element.focus({ preventScroll: true });
    this.element.setPointerCapture(event.pointerId);
    const start = this.#onScreen(event);
    this.#pointers.set(event.pointerId, start);
    this.#hoverAt(null, this.#ghost);
    if (this.#pointers.size > 1) {
      this.#abandon();
      this.#gesture = { kind: "pinch" };
      return;
    }
    const isPanning = event.button === 1 || this.#isSpaceDown;
    const grip = isPanning || event.button === 2 ? { kind: "pan" } : this.#gripAt(start, event);
    this.#gesture = { ...grip, start, before: this.labels, selected: this.selected, button: event.button };
  }

  #move(event) {
    const here = this.#onScreen(event);
    const gesture = this.#gesture;
    const last = this.#pointers.get(event.pointerId);
    if (!gesture || !last) return this.#hoverOver(here, event);
    this.#pointers.set(event.pointerId, here);
    if (gesture.kind === "pinch") return this.#pinch(event.pointerId, last, here);
    const distance = Math.hypot(here[0] - gesture.start[0], here[1] - gesture.start[1]);
    if (!(gesture.hasMoved ||= distance >= (DRAG_PIXELS[event.pointerType] ?? DRAG_PIXELS.mouse))) return;
    this.#ghost = null;
    if (gesture.kind === "pan") return this.#pan(here[0] - last[0], here[1] - last[1]);
    const [from, to] = [gesture.start, here].map((point) => this.#inPhoto(point));
    if (gesture.kind === "draw") {
      const box = this.#inside([...from, ...to]);
      const { before } = gesture;
      this.#isPicked = false;
      this.labels = this.host.single ? [withBox(before[0], box)] : [...before, { name: this.host.newName(), box }];
      this.selected = this.labels.length - 1;
    } else {
      const label = gesture.before[this.selected];
      const box = this.#shifted(label.box, [to[0] - from[0], to[1] - from[1]], gesture.sides);
      this.labels = gesture.before.with(this.selected, withBox(label, box));
    }
    this.render();
  }

  #release(event) {
    const gesture = this.#gesture;
    if (!this.#pointers.delete(event.pointerId) || !gesture) return;
    if (gesture.kind === "pinch") return void (this.#pointers.size || (this.#gesture = null));
    const isEdited = gesture.hasMoved && gesture.kind !== "pan";
    const { width, height } = isEdited ? rectangle(this.labels[this.selected].box) : {};
    if (event.type === "pointercancel" || (isEdited && Math.min(width, height) < 1)) return this.#abandon();
    this.#gesture = null;
    if (isEdited) this.change(this.labels, this.selected, gesture.before);
    else if (gesture.hasMoved || this.#isSpaceDown) return;
    else if (gesture.button === 2) this.remove(this.#boxAt(gesture.start, event));
    else if (gesture.button === 0) this.#click(gesture.start, event);
  }

  #abandon() {
    const gesture = this.#gesture;
    this.#gesture = null;
    if (!gesture?.before) return;
    this.labels = gesture.before;
    this.select(gesture.selected);
  }

  async #click(screenPoint, event) {
    const index = event.shiftKey ? -1 : this.#boxAt(screenPoint, event);
    const wasSelected = this.selected >= 0; // a click beside it may only mean to let it go
    this.#isPicked = index >= 0;
    this.select(index);
    const labels = this.labels;
    const proposed = index < 0 && (await this.#proposalAt(screenPoint));
    if (index >= 0 || labels !== this.labels || this.#gesture) return;
    if (proposed) this.add(proposed);
    else if (!wasSelected) this.host.foundNothing?.();
  }

  async #proposalAt(screenPoint) {
    const point = this.#inPhoto(screenPoint);
    const proposed = holds(this.#bounds, point) && (await this.host.propose?.(point));
    return proposed ? { name: proposed.name || this.host.newName(), box: proposed.box } : null;
  }

  #hoverOver(here, event) {
    const grip = this.#gripAt(here, event);
    const cursor = { draw: "crosshair", move: "move" }[grip.kind] ?? `${HANDLES[grip.sides]}-resize`;
    this.element.style.cursor = this.#isSpaceDown ? "grab" : cursor;
    const isFree = grip.kind === "draw" && (event.shiftKey || this.#boxAt(here, event) < 0);
    const stays = isFree && this.#ghost && holds(this.#ghost.box, this.#inPhoto(here));
    this.#hoverAt(grip.kind === "draw" ? here : null, stays ? this.#ghost : null);
    if (!isFree) return;
    // The box that a click would add.
    const hover = (this.#hover = setTimeout(async () => {
      const labels = this.labels;
      const proposed = await this.#proposalAt(here);
      if (hover === this.#hover && labels === this.labels) this.#hoverAt(here, proposed);
    }, HOVER_MILLISECONDS));
  }

  #hoverAt(cursor, ghost = null) {
    clearTimeout(this.#hover);
    this.#hover = 0;
    this.#cursor = cursor;
    this.#ghost = ghost;
    this.render();
  }

  // What a drag from here does. Only a box that was clicked on moves, so that boxes can be drawn over others.
  #gripAt(point, event) {
    const label = this.labels[this.selected];
    const box = label && this.toScreen(label.box);
    const reach = REACH_PIXELS[event.pointerType] ?? REACH_PIXELS.mouse;
    if (!label || event.shiftKey || !holds(box, point, reach)) return { kind: "draw" };
    const sides = [0, 1].map((axis) => {
      const inward = Math.min(reach, (box[axis + 2] - box[axis]) / 4); // a small box keeps a middle to hold
      if (point[axis] <= box[axis] + inward) return axis;
      return point[axis] >= box[axis + 2] - inward ? axis + 2 : "";
    }).join("");
    if (sides) return { kind: "resize", sides };
    return this.#isPicked || this.host.single ? { kind: "move", sides: "0123" } : { kind: "draw" };
  }

  // Of the boxes around a point, the smallest.
  #boxAt(point, event) {
    const reach = (REACH_PIXELS[event.pointerType] ?? REACH_PIXELS.mouse) / 2;
    const around = [...this.labels.keys()].filter((index) => holds(this.toScreen(this.labels[index].box), point, reach));
    return around.sort((a, b) => areaOf(this.labels[a].box) - areaOf(this.labels[b].box))[0] ?? -1;
  }

  #shifted(box, shift, sides) {
    const bounds = this.#bounds;
    if (sides.length === 4) {
      shift = shift.map((by, axis) => clamp(by, bounds[axis] - box[axis], bounds[axis + 2] - box[axis + 2]));
    }
    return this.#inside(box.map((value, index) => (sides.includes(index) ? value + shift[index % 2] : value)));
  }

  #inside(box) {
    const bounds = this.#bounds;
    const clipped = ordered(box).map((value, index) => clamp(value, bounds[index % 2], bounds[2 + (index % 2)]));
    return clipped.map((value) => Math.round(100 * value) / 100);
  }

  #nudge(direction, event) {
    const label = this.labels[this.selected];
    if (!label) return this.#isFitted || this.#pan(...direction.map((sign) => -80 * sign));
    const shift = direction.map((sign) => (sign * (event.altKey ? 1 : 6)) / this.#view.scale);
    const box = this.#shifted(label.box, shift, event.shiftKey ? "23" : "0123");
    if (Math.min(box[2] - box[0], box[3] - box[1]) < 1) return;
    const goesOn = event.timeStamp - this.#lastNudge < 600 && event.repeat; // a held key is one step to undo
    this.#replace(withBox(label, box), goesOn ? null : this.labels);
    this.#lastNudge = event.timeStamp;
  }

  // After the last box, Tab leaves the editor as it would any control.
  #step(direction) {
    const index = this.selected + direction;
    const label = this.labels[index];
    this.select(label ? index : -1);
    const { clientWidth, clientHeight } = this.element;
    if (label && !holds([0, 0, clientWidth, clientHeight], this.toScreen(centreOf(label.box)))) {
      this.#centreOn(centreOf(label.box));
    }
    return Boolean(label);
  }

  #addInMiddle() {
    const [x, y] = this.#inPhoto(this.#middle());
    const half = 50 / this.#view.scale;
    this.add({ name: this.host.newName?.(), box: this.#inside([x - half, y - half, x + half, y + half]) });
  }

  #replace(label, before = this.labels) {
    this.change(this.labels.with(this.selected, label), this.selected, before);
  }

  #travel(from, to) {
    if (!from.length) return;
    to.push(this.labels);
    this.labels = from.pop();
    this.select(-1);
    this.host.changed();
  }

  #wheel(event) {
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
    // A pinch on a touchpad comes as a wheel with Ctrl, in small steps.
    this.zoom(Math.exp(-clamp(pixels * (event.ctrlKey ? 5 : 1), -150, 150) / 400), this.#onScreen(event));
  }

  #pinch(id, last, here) {
    const other = [...this.#pointers].find(([otherId]) => otherId !== id)?.[1];
    if (!other) return;
    const span = ([x, y]) => Math.max(Math.hypot(x - other[0], y - other[1]), 1);
    this.#pan((here[0] - last[0]) / 2, (here[1] - last[1]) / 2);
    this.zoom(span(here) / span(last), centreOf([...here, ...other]));
  }

  // Some of the photo always stays in the middle of the screen.
  #pan(right, down) {
    const [x1, y1, x2, y2] = this.toScreen(this.#bounds);
    const [x, y] = this.#middle();
    this.#view.x += clamp(right, x - x2, x - x1);
    this.#view.y += clamp(down, y - y2, y - y1);
    this.#isFitted = false;
    this.render();
  }

  #centreOn(point) {
    const [x, y] = this.#middle().map((middle, axis) => middle - point[axis] * this.#view.scale);
    Object.assign(this.#view, { x, y });
    this.render();
  }

  #letGo() {
    this.#isSpaceDown = false;
    this.element.classList.remove("bare");
  }

  #middle() {
    return [this.element.clientWidth / 2, this.element.clientHeight / 2];
  }

  #onScreen({ clientX, clientY }) {
    const { left, top } = this.element.getBoundingClientRect();
    return [clientX - left, clientY - top];
  }

  #inPhoto([screenX, screenY]) {
    const { scale, x, y } = this.#view;
    return [(screenX - x) / scale, (screenY - y) / scale];
  }
}
