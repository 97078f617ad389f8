// Names come from users' datasets, so they enter the page only as text.
const byId = (id) => document.getElementById(id);
const percent = (share) => `${100 * share}%`;
const rows = new Map();
let result = null;
let latest = null;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function say(text, failed = false) {
  Object.assign(byId("status"), { textContent: text, className: failed ? "failed" : "" });
}

function boxFor({ class: name, score, box: [x1, y1, x2, y2] }) {
  const { width, height } = result;
  const box = element("div", { className: "box" }, element("span", {}, `${name} ${Math.round(100 * score)}%`));
  box.classList.toggle("top", y1 < 0.05 * height);
  box.classList.toggle("right", x1 > 0.75 * width);
  box.style.setProperty("--colour", rows.get(name).colour);
  Object.assign(box.style, {
    left: percent(x1 / width),
    top: percent(y1 / height),
    width: percent((x2 - x1) / width),
    height: percent((y2 - y1) / height),
  });
  return box;
}

function render() {
  const threshold = byId("threshold").valueAsNumber;
  const sure = (result?.detections ?? []).filter((found) => found.score >= threshold);
  const shown = sure.filter((found) => rows.get(found.class).checkbox.checked);
  byId("least").textContent = `${Math.round(100 * threshold)}%`;
  byId("boxes").replaceChildren(...shown.reverse().map(boxFor));
  for (const [name, { count }] of rows) count.textContent = sure.filter((found) => found.class === name).length || "";
  if (result) say(`${latest.name}: ${shown.length} ${shown.length === 1 ? "object" : "objects"}`);
}

async function detect(file) {
  if (!file) return;
  [latest, result] = [file, null];
  byId("stage").hidden = true;
  URL.revokeObjectURL(byId("photo").src);
  byId("photo").src = URL.createObjectURL(file);
  render();
  say(`Looking at ${file.name}…`);
  try {
    const response = await fetch(`detect?threshold=${byId("threshold").min}`, { method: "POST", body: file });
    const answer = await response.json();
    const showable = await byId("photo").decode().then(() => true, () => false);
    if (file !== latest) return;
    if (!response.ok) return say(`${file.name}: ${answer.detail}`, true);
    result = answer;
    byId("stage").hidden = !showable;
    render();
    if (!showable) say(`This browser cannot show ${file.name}, so only the counts are given.`);
  } catch {
    say("The server cannot be reached.", true);
  }
}

byId("file").addEventListener("change", (event) => detect(event.target.files[0]));
byId("threshold").addEventListener("input", render);
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  event.preventDefault();
  detect(event.dataTransfer.files[0]);
});

const model = await (await fetch("model")).json();
model.classes.forEach((name, label) => {
  const checkbox = element("input", { type: "checkbox", checked: true, onchange: render });
  const count = element("b");
  const row = element("label", {}, checkbox, element("i"), element("span", {}, name), count);
  row.style.setProperty("--colour", model.colours[label]);
  rows.set(name, { checkbox, count, colour: model.colours[label] });
  byId("classes").append(row);
});
render();
