import { Editor, rectangle, shape } from "./editor.js";
import { gallery, make, showState } from "./gallery.js";
import { counted, showProgress } from "./progress.js";
import { request, Saver } from "./saving.js";

const POLL_MILLISECONDS = 1000;
const WAITING_MILLISECONDS = 200; // between polls, while the photo has no suggestions
const TOAST_MILLISECONDS = 4000;
const NO_CLASS_COLOUR = "#e9edf2";

const element = (id) => document.getElementById(id);
const tab = Math.random().toString(36).slice(2);
const nameField = element("new-class").querySelector("input");
const visited = []; // the keys of the photos that this tab has shown
const histories = new Map(); // by key, so that a slip can be undone after the photo was left
let place = -1; // in `visited`
let photo = null;
let status = await request("GET", "status");
let currentClass = status.classes[0]?.name ?? "";
let isBusy = false;
let offline = "";
let pollTimer, toastTimer, shownClasses;

const colourOf = (name) => status.classes.find((one) => one.name === name)?.colour ?? NO_CLASS_COLOUR;
const editor = new Editor(element("editor"), {
  colourOf,
  foundNothing: () => toast("The model sees no object there. Drag to draw a box."),
  newName: () => currentClass,
  propose: (point) => request("POST", `photos/${photo.key}/proposal`, { point, labels: editor.labels }).catch(() => null),
  selectionChanged: () => queueMicrotask(render),
  changed() {
    element("toast").hidden = true;
    Object.assign(photo, { isEdited: true, waiting: false });
    save(stateOf() === "confirmed" && !unnamedCount() ? "confirmed" : "draft");
  },
});
const saver = new Saver(status.place, { updated: render, refused: (error) => toast(error.message), resolveConflict });
const openGallery = gallery((key) => go(() => open(key)));

const stateOf = () => saver.pending?.change.state ?? photo.state;
const unnamedCount = () => editor.labels.filter((label) => !label.name).length;
const boxes = (count) => counted(count, "box", "boxes");

function save(state) {
  // A photo that is skipped untouched gets newer suggestions when it comes again.
  const labels = state === "skipped" && !photo.isEdited && photo.isUntouched ? null : editor.labels;
  return saver.save(photo, { state, labels, suggested: photo.suggested ? photo.labels : null });
}

function toast(text) {
  Object.assign(element("toast"), { textContent: text, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (element("toast").hidden = true), TOAST_MILLISECONDS);
}

function ask(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue)));
}

function preview(figure, { picture, size: [width, height] }, labels, state) {
  const svg = figure.querySelector("svg");
  svg.replaceChildren();
  svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  shape(svg, "image", { href: picture, width, height });
  for (const { name, box } of labels) shape(svg, "rect", { ...rectangle(box), stroke: colourOf(name) });
  figure.querySelector("span").textContent = `${boxes(labels.length)}${state === "confirmed" ? ", confirmed" : ""}`;
}

async function resolveConflict(theirs) {
  const mine = saver.pending.change; // which may be newer than the one that was refused
  if (mine.labels) {
    preview(element("theirs"), theirs, theirs.labels, theirs.state);
    preview(element("mine"), theirs, mine.labels, mine.state);
    let answer;
    while (!(answer = await ask(element("conflict"))));
    if (answer === "mine") return true;
  }
  await show(theirs);
  return false;
}

// The boxes wait for their picture, so that they never lie on the last one.
async function show(shown) {
  if (photo) histories.set(photo.key, editor.history);
  if (shown) {
    const picture = Object.assign(new Image(), { src: shown.picture });
    await picture.decode().catch(() => toast(`${shown.name} cannot be shown.`));
    editor.show({ ...shown, bounds: [0, 0, ...shown.size], history: histories.get(shown.key) });
    if (visited[place] !== shown.key) visited.splice(++place, Infinity, shown.key);
  } else if (photo) place += 1;
  photo = shown;
  history.replaceState(null, "", `/${photo ? `#${photo.key}` : ""}`);
  editor.element.focus();
  render();
  poll();
}

const open = async (key) => show(await request("GET", `photos/${key}?tab=${tab}`));

async function visit(index) {
  const shown = await request("GET", `photos/${visited[index]}?tab=${tab}`);
  place = index;
  await show(shown);
}

async function forward() {
  if (place + 1 < visited.length) return visit(place + 1);
  return show(await request("POST", `next?tab=${tab}&after=${photo?.key ?? ""}`));
}

// One move at a time, and none before everything is saved.
async function go(move) {
  if (isBusy || editor.isDragging) return;
  isBusy = true;
  editor.element.style.pointerEvents = "none";
  try {
    if (await saver.flush()) await move();
  } catch (error) {
    toast(error.message);
  } finally {
    isBusy = false;
    editor.element.style.pointerEvents = "";
    render();
  }
}

function confirmPhoto() {
  if (!photo) return;
  if (photo.waiting) return toast("The model is still looking. If there are no objects here, press Clear first.");
  if (unnamedCount()) {
    editor.select(-1);
    if (!status.classes.length) nameField.focus();
    return toast(`Choose a class for the ${boxes(unnamedCount())} with a question mark, or delete them.`);
  }
  go(async () => (await save("confirmed")) && forward());
}

const skip = () => photo && go(async () => (photo.state === "confirmed" || (await save("skipped"))) && forward());
const back = () => place > 0 && go(() => visit(place - 1));

function clear() {
  if (!photo) return;
  editor.change([], -1);
  if (stateOf() === "confirmed") toast("This confirmed photo now counts as one without objects. Undo brings its boxes back.");
}

// A class goes to the selected box, or else to all boxes that have none. New boxes get it too.
function chooseClass(name) {
  currentClass = name;
  if (photo && editor.selected >= 0) editor.rename(name);
  else if (photo && unnamedCount()) editor.change(editor.labels.map((label) => (label.name ? label : { ...label, name })));
  render();
}

// The field keeps the focus, or the letters of a second name would act as keys.
async function submitClass(event) {
  event.preventDefault();
  const known = (typed) => status.classes.find((one) => one.name.toLowerCase() === typed.toLowerCase())?.name;
  const text = nameField.value.trim();
  const names = known(text) ? [text] : text.split(",").map((name) => name.trim()).filter(Boolean);
  nameField.value = "";
  if (!names.length) return editor.element.focus();
  for (const name of names) if (!known(name)) await request("POST", "classes", { new: name });
  await poll();
  if (names.length === 1) chooseClass(known(names[0]) ?? names[0]);
}

async function renameClass(old) {
  const dialog = element("rename");
  dialog.querySelector("h2").textContent = `Rename ${old}`;
  dialog.querySelector("input").value = old;
  if ((await ask(dialog)) !== "rename") return;
  const name = dialog.querySelector("input").value.trim();
  await go(async () => {
    await request("POST", "classes", { old, new: name });
    if (currentClass === old) currentClass = name;
    await poll();
    histories.clear(); // they have the old name
    editor.reset(editor.labels);
    if (photo) await open(photo.key);
  });
}

function classRow({ name, colour, count }, index) {
  const title = `${counted(count, "confirmed box", "confirmed boxes")}`;
  const parts = [make("i", {}, index < 9 ? index + 1 : ""), make("span", {}, name), make("small", { title }, count)];
  const choose = make("button", { className: "choose", onclick: () => (editor.element.focus(), chooseClass(name)) }, ...parts);
  const rename = make("button", { className: "rename", title: "Rename", onclick: () => renameClass(name) });
  rename.setAttribute("aria-label", `Rename ${name}`);
  rename.innerHTML = '<svg><use href="#i-pen"/></svg>';
  const row = make("li", {}, choose, rename);
  row.style.setProperty("--colour", colour);
  return row;
}

function renderClasses() {
  const names = status.classes.map((one) => one.name);
  if (!names.includes(currentClass)) currentClass = names[0] ?? "";
  if (shownClasses !== (shownClasses = JSON.stringify(status.classes))) {
    element("classes").replaceChildren(...status.classes.map(classRow));
    element("names").replaceChildren(...names.map((name) => new Option(name)));
    if (!editor.isDragging) editor.render();
  }
  const marked = editor.labels[editor.selected]?.name ?? currentClass;
  document.querySelectorAll(".choose").forEach((button, index) => button.setAttribute("aria-pressed", names[index] === marked));
  nameField.placeholder = names.length > 9 ? "Find or add a class" : "Add a class";
}

function hint() {
  if (!photo) return "";
  if (status.classes.length && document.activeElement === nameField) return "Type a class and press Enter. Press Esc to go back to the photo.";
  if (!status.classes.length && !editor.labels.some((label) => label.name)) return "Add a class for what you want to find. Then draw a box around each one, or correct the suggestions.";
  if (editor.selected >= 0) return "Choose a class for this box. Drag its edges to resize it, or click on it and drag to move it.";
  if (unnamedCount()) return "Delete the wrong suggestions, and choose a class for those with a question mark.";
  if (editor.labels.some((label) => label.score)) return "Dashed boxes are suggestions. Correct them, drag or click to add what is missing, and confirm.";
  return "Drag to draw a box, or click on an object to have one proposed.";
}

function render() {
  const count = editor.labels.length;
  const state = photo && stateOf();
  const problem = saver.problem ? `Not saved yet. ${saver.problem} Your boxes are kept in this browser.` : offline;
  Object.assign(element("problem"), { textContent: problem, hidden: !problem });
  element("name").textContent = element("name").title = photo?.name ?? "";
  showState(element("state"), state ?? "", state === "new" ? "" : undefined);
  element("saved").textContent = saver.pending ? "Saving…" : photo?.isEdited ? "Saved" : "";
  element("hint").textContent = hint();
  element("waiting").hidden = !photo?.waiting;
  element("unconfirm").hidden = state !== "confirmed";
  element("confirm").firstChild.textContent = count || !photo || photo.waiting ? `Confirm ${photo && count ? boxes(count) : ""}` : "No objects here";
  element("skip").firstChild.textContent = state === "confirmed" ? "Next" : "Skip";
  const enabled = { undo: editor.canUndo, redo: editor.canRedo, delete: editor.selected >= 0, clear: count || photo?.waiting, back: place > 0, skip: photo, confirm: photo && !photo.waiting };
  for (const [id, isEnabled] of Object.entries(enabled)) element(id).disabled = !isEnabled;
  element("done").hidden = Boolean(photo) || isBusy;
  const left = status.photos - status.confirmed - status.unreadable;
  element("done").querySelector("h2").textContent = left > 0 ? `${counted(left, "photo is", "photos are")} left, under Photos` : "Every photo is confirmed";
  const folder = /^[\w./-]+$/.test(status.folder) ? status.folder : `'${status.folder.replaceAll("'", "'\\''")}'`;
  element("done").querySelector("code").textContent = `frcnn train ${folder} --out runs/mine`;
  renderClasses();
  showProgress(status);
}

// Suggestions fill only a photo that is still empty, so that nothing changes under a person's eyes.
async function awaitSuggestions(waiting) {
  const fresh = await request("GET", `photos/${waiting.key}?tab=${tab}`);
  if (fresh.waiting || photo !== waiting || !photo.waiting || editor.isDragging) return;
  Object.assign(photo, fresh);
  editor.reset(photo.labels);
}

async function poll() {
  clearTimeout(pollTimer);
  try {
    status = await request("GET", `status?tab=${tab}&photo=${photo?.key ?? ""}`);
    offline = "";
    for (const picture of status.upcoming) new Image().src = picture; // which the browser then has ready
    if (photo?.waiting) await awaitSuggestions(photo);
    if (saver.problem) saver.flush();
  } catch (error) {
    offline = error.message;
  }
  render();
  clearTimeout(pollTimer);
  pollTimer = setTimeout(poll, photo?.waiting ? WAITING_MILLISECONDS : POLL_MILLISECONDS);
}

async function keepGivenLabels() {
  if (!confirm(`Confirm the labels of ${counted(status.given, "photo")} without looking at them?`)) return;
  toast("Copying the photos…");
  await go(async () => {
    await request("POST", "keep");
    await forward();
  });
}

const CLICKS = {
  undo: () => editor.undo(),
  redo: () => editor.redo(),
  delete: () => editor.remove(),
  clear,
  unconfirm: () => save("draft"),
  "zoom-in": () => editor.zoom(1.5),
  "zoom-out": () => editor.zoom(1 / 1.5),
  fit: () => editor.fit(),
  back,
  skip,
  confirm: confirmPhoto,
  keep: keepGivenLabels,
  "open-gallery": openGallery,
  "open-help": () => element("help").showModal(),
};
const KEYS = { enter: confirmPhoto, a: back, d: skip, c: clear, g: openGallery, n: () => nameField.focus(), "?": CLICKS["open-help"] };

for (const [id, action] of Object.entries(CLICKS)) {
  element(id).addEventListener("click", (event) => {
    if (event.detail) editor.element.focus(); // or Enter would press this button again
    action();
  });
}
element("new-class").addEventListener("submit", submitClass);
for (const type of ["focus", "blur"]) nameField.addEventListener(type, render);
addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  toast(event.reason.message);
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && event.target === nameField) editor.element.focus();
  if (document.querySelector("dialog[open]") || event.target.matches("input") || isBusy) return;
  if (photo && editor.handleKey(event)) return event.preventDefault();
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Enter" && event.target.matches("button, summary")) return;
  const chosen = status.classes[Number(event.key) - 1];
  const action = chosen ? () => chooseClass(chosen.name) : KEYS[event.key.toLowerCase()];
  if (!action) return;
  event.preventDefault();
  if (!event.repeat) action(); // a held key must not confirm photos unseen
});
element("progress").open = !matchMedia("(max-width: 760px)").matches;

await go(async () => {
  for (const unsaved of saver.leftOver()) {
    await show({ ...unsaved.photo, labels: unsaved.change.labels ?? [], suggested: false, waiting: false, isEdited: true });
    if (!(await saver.save(photo, unsaved.change))) return;
  }
  if (!photo) await (location.hash ? open(location.hash.slice(1)).catch(forward) : forward());
});
