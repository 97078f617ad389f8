// Choosing photos, and choosing which of their detections are shown.
import { captionOf, drawBoxes, reaches } from "./boxes.js";
import { byId, element } from "./elements.js";
import { drawOutlines } from "./outlines.js";
import { fetchDetections, fetchModel, watchServer } from "./requests.js";

const FEW_CLASSES = 12; // a longer list starts folded
let model = null;
let rows = new Map(); // by class name
let photos = [];
let position = 0;
let result = null;
let request = new AbortController();

const counted = (count, one, many) => `${count} ${count === 1 ? one : many}`;

function say(text, failed = false) {
  Object.assign(byId("status"), { textContent: text, className: failed ? "failed" : "" });
  byId("retry").hidden = !failed;
}

function useModel(latest) {
  if (JSON.stringify(latest) === JSON.stringify(model)) return;
  model = latest;
  rows = new Map(model.classes.map((name, label) => [name, classRow(name, model.colours[label])]));
  byId("rest").open = rows.size <= FEW_CLASSES;
  byId("threshold").value = model.threshold;
  byId("offer-best").hidden = !model.best_thresholds;
  byId("offer-masks").hidden = !model.masks;
  byId("no-masks").hidden = model.masks;
  byId("best").checked &&= Boolean(model.best_thresholds);
  render();
}

function classRow(name, colour) {
  const checkbox = element("input", { type: "checkbox", checked: true, onchange: render });
  const count = element("b");
  const row = element("label", {}, checkbox, element("i"), element("span", {}, name), count);
  row.style.setProperty("--colour", colour);
  return { row, checkbox, count, colour };
}

const thresholdOf = (name) => (byId("best").checked ? model.best_thresholds[name] : byId("threshold").valueAsNumber);

function render() {
  const sure = (result?.detections ?? []).filter((found) => reaches(found, thresholdOf(found.class)));
  const shown = sure.filter((found) => rows.get(found.class).checkbox.checked);
  byId("least").textContent = byId("best").checked ? "by class" : `${Math.round(100 * byId("threshold").value)}%`;
  byId("stage").hidden = !result;
  drawBoxes(shown, result ?? {}, (name) => rows.get(name).colour);
  drawOutlines(shown, result ?? {}, (name) => rows.get(name).colour, byId("masks").checked, model?.skeleton?.links);
  listClasses(sure);
  const hidden = sure.length - shown.length;
  byId("hidden-count").textContent = hidden ? `${counted(hidden, "object", "objects")} hidden` : "";
  if (result) say(`${photos[position].file.name}: ${summary(sure)}`);
}

function summary(sure) {
  const { detections } = result;
  let text = counted(sure.length, "object", "objects");
  if (!sure.length && detections.length) text += `. The best below the threshold is ${captionOf(detections[0])}`;
  return text;
}

// The classes that were found come first, the commonest at the top.
function listClasses(sure) {
  const counts = new Map();
  for (const found of sure) counts.set(found.class, (counts.get(found.class) ?? 0) + 1);
  for (const [name, { count }] of rows) count.textContent = counts.get(name) ?? "";
  const others = [...rows.keys()].filter((name) => !counts.has(name));
  fill(byId("found"), [...counts.keys()].sort((a, b) => counts.get(b) - counts.get(a)));
  fill(byId("others"), others);
  byId("rest").hidden = !others.length;
  byId("rest").firstChild.textContent = counted(others.length, "class", "classes") + (result ? " not found" : "");
  byId("show-all").disabled = [...rows.values()].every(({ checkbox }) => checkbox.checked);
}

function fill(list, names) {
  const wanted = names.map((name) => rows.get(name).row);
  // A row that is put in again loses the keyboard's focus.
  const isSame = wanted.length === list.children.length && wanted.every((row, index) => row === list.children[index]);
  if (!isSame) list.replaceChildren(...wanted);
}

// Only the newest request may change the page, so a late answer or failure never covers a newer one.
async function load(photo) {
  request.abort();
  const { signal } = (request = new AbortController());
  result = null;
  render();
  say(photo ? `Looking at ${photo.file.name}…` : "");
  const subject = photo?.file.name ?? "The classes cannot be listed";
  const stopWatching = watchServer((isAnswering) => {
    if (isAnswering) say(`${subject}: the server is up, but has not finished; it may be busy`);
    else say(`${subject}: the server does not answer, and may be frozen; wait, or restart frcnn serve`, true);
  });
  signal.addEventListener("abort", stopWatching);
  try {
    // The server may have been restarted with another model, or other limits.
    const latest = await fetchModel(signal);
    signal.throwIfAborted();
    useModel(latest);
    if (!photo) return say("");
    // One answer serves every threshold that can be chosen.
    const least = Math.min(byId("threshold").min, ...Object.values(model.best_thresholds ?? {}));
    const answer = await fetchDetections(photo, model, least, signal);
    signal.throwIfAborted();
    byId("photo").src = answer.preview.picture;
    await byId("photo").decode();
    signal.throwIfAborted();
    byId("stage").style.setProperty("--aspect", answer.width / answer.height);
    result = answer;
    render();
  } catch (error) {
    if (!signal.aborted) say(`${subject}: ${error.message}`, true);
  } finally {
    stopWatching();
  }
}

function show(chosen, index = 0) {
  [photos, position] = [chosen, index];
  byId("pager").hidden = photos.length < 2;
  byId("position").textContent = `Photo ${position + 1} of ${photos.length}`;
  byId("previous").disabled = position === 0;
  byId("next").disabled = position === photos.length - 1;
  load(photos[position]);
}

byId("file").addEventListener("change", ({ target }) => {
  if (target.files.length) show([...target.files].map((file) => ({ file })));
  target.value = ""; // or choosing the same file again would be no change
});
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  event.preventDefault();
  const items = [...event.dataTransfer.items].filter((item) => item.kind === "file");
  if (items.length) return show(items.map((item) => ({ file: item.getAsFile(), isFolder: item.webkitGetAsEntry()?.isDirectory })));
  say("That is a link or text, and the server opens no address. Save the photo, and drop its file.", true);
  byId("retry").hidden = true;
});
byId("previous").addEventListener("click", () => show(photos, position - 1));
byId("next").addEventListener("click", () => show(photos, position + 1));
byId("retry").addEventListener("click", () => load(photos[position]));
byId("best").addEventListener("change", render);
byId("masks").addEventListener("change", render);
byId("threshold").addEventListener("input", () => {
  byId("best").checked = false;
  render();
});
byId("show-all").addEventListener("click", () => {
  for (const { checkbox } of rows.values()) checkbox.checked = true;
  render();
});
load();
