// The page puts editor.js before this, in one module.

const CARDS_AT_ONCE = 60;
const FILTERS = ["kind", "class", "state"];
const KEYS = { a: "accept", r: "reject", e: "correct" };
const MENDS = {
  "missing label": (card) => `Add this ${card.name}.`,
  "wrong class": (card) => `Change ${card.name} to ${card.newName}.`,
  "loose box": (card) => `Move the box of this ${card.name}.`,
  "box on nothing": (card) => `Remove this ${card.name}.`,
  duplicate: (card) => `Remove the second label of this ${card.name}.`,
};

const element = (id) => document.getElementById(id);
const { id, header, kinds, classes, cards } = JSON.parse(element("review").textContent);
// Each decision is stored under a key of its own, so that no tab writes over what another has decided.
const storageKey = (rank) => `frcnn-review-${id}-${rank}`;
const unstored = new Map(); // by rank, the decisions that the browser would not store
let matching = []; // the ranks that pass the filters
let atRisk = false; // whether closing the page would lose a decision
const editor = new Editor(element("editor"), { single: true, colourOf: () => "var(--proposed)", changed: showCorrection });

// A decision is stored as its word, or as the JSON of the corrected label that was accepted.
function stored(rank) {
  try {
    return unstored.get(rank) ?? localStorage.getItem(storageKey(rank)) ?? "";
  } catch {
    return "";
  }
}

const correctionOf = (rank) => (stored(rank).startsWith("{") ? JSON.parse(stored(rank)) : null);
const decisionOn = (rank) => (correctionOf(rank) ? "accept" : stored(rank));

function remember(rank, decision) {
  try {
    if (decision) localStorage.setItem(storageKey(rank), decision);
    else localStorage.removeItem(storageKey(rank));
    unstored.delete(rank);
  } catch {
    unstored.set(rank, decision);
    atRisk = true;
  }
}

const decidedRanks = () => [...cards.keys()].filter(decisionOn);
const pictureOf = (card) => `data:image/jpeg;base64,${card.picture}`;
const rankOf = (article) => Number(article.dataset.rank);
const classesOf = (card) => (card.newName === null ? [card.name] : [card.name, card.newName]);

function offer(select, everything, values, order) {
  const counts = new Map();
  for (const value of values) counts.set(value, (counts.get(value) ?? 0) + 1);
  const options = [...counts.keys()].sort(order).map((value) => new Option(`${value} (${counts.get(value)})`, value));
  select.append(new Option(everything, ""), ...options);
}

function draw(svg, card, correction) {
  const outlines = card.neighbours.map((box) => ["neighbour", box]);
  if (card.twin) outlines.push(["twin", card.twin]);
  if (card.kind !== "missing label") outlines.push(["label", card.box]);
  const proposed = correction?.box ?? (card.kind === "missing label" ? card.box : card.newBox);
  if (proposed) outlines.push(["proposed", proposed]);
  svg.replaceChildren(svg.firstElementChild);
  for (const [role, box] of outlines) shape(svg, "rect", { class: role, ...rectangle(box) });
}

function articleFor(rank) {
  const card = cards[rank];
  const article = element("card").content.firstElementChild.cloneNode(true);
  article.dataset.rank = rank;
  const svg = article.querySelector("svg");
  svg.setAttribute("viewBox", Object.values(rectangle(card.window)).join(" "));
  svg.setAttribute("aria-label", `${card.name} in ${card.image}`);
  shape(svg, "image", { ...rectangle(card.window), preserveAspectRatio: "none", ...(card.picture && { href: pictureOf(card) }) });
  article.querySelector(".kind").textContent = card.kind;
  article.querySelector(".score").textContent = card.score.toFixed(2);
  Object.assign(article.querySelector("a"), { textContent: card.image, href: card.link });
  showDecision(article);
  return article;
}

function showDecision(article) {
  const rank = rankOf(article);
  const card = cards[rank];
  const correction = correctionOf(rank);
  article.dataset.decision = decisionOn(rank);
  draw(article.querySelector("svg"), card, correction);
  const mend = correction ? `Label it ${correction.name}, in the box that you set.` : MENDS[card.kind](card);
  article.querySelector(".mend").textContent = mend;
  for (const button of article.querySelectorAll("button[value]")) {
    button.setAttribute("aria-pressed", button.value === article.dataset.decision);
  }
}

function correct(article) {
  const rank = rankOf(article);
  const card = cards[rank];
  const label = correctionOf(rank) ?? { name: card.newName ?? card.name, box: card.newBox ?? card.box };
  const dialog = element("correction");
  dialog.returnValue = "";
  dialog.onclose = () => {
    if (dialog.returnValue !== "accept") return;
    decide(article, JSON.stringify(editor.labels[0]));
    mark(nextUndecided(rank));
  };
  dialog.showModal();
  const context = card.twin ? [card.twin, ...card.neighbours] : card.neighbours;
  editor.show({ picture: card.picture && pictureOf(card), bounds: card.window, labels: [label], context });
  showCorrection();
  editor.element.focus();
}

function showCorrection() {
  element("new-class").value = editor.labels[0].name;
  element("undo").disabled = !editor.canUndo;
}

function rowOf(rank) {
  const correction = correctionOf(rank);
  if (!correction) return `${cards[rank].row}${decisionOn(rank)}\n`;
  const [suspect, proposed] = cards[rank].rowParts;
  return `${[suspect, new Map(classes).get(correction.name), ...correction.box, proposed, "accept"].join(",")}\n`;
}

function showTally() {
  const made = decidedRanks().map(decisionOn);
  const accepted = made.filter((decision) => decision === "accept").length;
  const undecided = cards.length - made.length;
  element("tally").textContent = `${accepted} accepted, ${made.length - accepted} rejected, ${undecided} left`;
  element("save").disabled = !made.length;
}

function showMore() {
  const list = element("cards");
  list.append(...matching.slice(list.childElementCount, list.childElementCount + CARDS_AT_ONCE).map(articleFor));
  element("more").hidden = list.childElementCount === matching.length;
  const none = cards.length ? "No suspect passes these filters." : "No label looks wrong.";
  element("shown").textContent = matching.length ? `Showing ${list.childElementCount} of ${matching.length}.` : none;
}

function filter() {
  const [kind, name, state] = FILTERS.map((id) => element(id).value);
  matching = [...cards.keys()].filter(
    (rank) =>
      (!kind || cards[rank].kind === kind) &&
      (!name || classesOf(cards[rank]).includes(name)) &&
      (state === "all" || decisionOn(rank) === state),
  );
  element("cards").replaceChildren();
  showMore();
}

// The page keeps its filters in the history itself. A browser would put them back too late for the cards.
function changeFilter() {
  history.replaceState(Object.fromEntries(FILTERS.map((id) => [id, element(id).value])), "");
  const listStart = scrollY + document.querySelector("header").getBoundingClientRect().bottom;
  scrollTo(0, Math.min(scrollY, listStart));
  filter();
}

function restoreFilters() {
  for (const [id, value] of Object.entries(history.state ?? {})) {
    if ([...element(id).options].some((option) => option.value === value)) element(id).value = value;
  }
}

function decide(article, decision) {
  remember(rankOf(article), decision);
  showDecision(article);
  showTally();
}

function showEveryDecision() {
  for (const article of element("cards").children) showDecision(article);
  showTally();
}

// Whether a key may decide this card. Its box lies in the middle half of its picture, which must be in view.
function awaitsKey(article) {
  const { top, bottom, height } = article.querySelector("svg").getBoundingClientRect();
  const barBottom = document.querySelector("nav").getBoundingClientRect().bottom;
  return !decisionOn(rankOf(article)) && top + height / 4 >= barBottom && bottom - height / 4 <= innerHeight;
}

// The first undecided card after this rank, which is added to the page if it is not there yet.
function nextUndecided(after) {
  const place = matching.findIndex((rank) => rank > after && !decisionOn(rank));
  while (element("cards").childElementCount <= place) showMore();
  return element("cards").children[place];
}

function mark(article) {
  article?.focus({ preventScroll: true });
  article?.scrollIntoView({ block: "nearest" });
}

function save() {
  const rows = decidedRanks().map(rowOf);
  const file = new Blob([header, ...rows], { type: "text/csv" });
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: "decisions.csv" }).click();
  atRisk = false;
}

element("cards").addEventListener("click", ({ target }) => {
  if (!target.matches("button")) return;
  const article = target.closest("article");
  if (target.matches(".correct")) return correct(article);
  // A second click on the same button takes the decision back.
  if (article.dataset.decision === target.value) return decide(article, "");
  decide(article, target.value);
  nextUndecided(rankOf(article))?.focus({ preventScroll: true });
});
addEventListener("keydown", (event) => {
  if (element("correction").open) {
    if (event.target !== editor.element) return;
    if (event.key === "Enter") element("correct").click();
    if (event.key === "Enter" || editor.handleKey(event)) event.preventDefault();
    return;
  }
  const decision = KEYS[event.key.toLowerCase()];
  if (!decision || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault(); // or a filter that was just chosen would jump to an option with that letter
  if (event.repeat) return;
  const article = event.target.closest("article");
  if (article && awaitsKey(article)) {
    if (decision === "correct") return correct(article);
    decide(article, decision);
    mark(nextUndecided(rankOf(article)));
  } else {
    // The key only shows which card is meant, so that nothing is decided unseen or twice.
    mark([...element("cards").children].find(awaitsKey) ?? nextUndecided(-1));
  }
});
addEventListener("storage", showEveryDecision); // another tab has decided something
addEventListener("beforeunload", (event) => atRisk && event.preventDefault());
// A page that the browser has kept in memory has missed other tabs' decisions, and may lose its filters.
addEventListener("pageshow", () => {
  restoreFilters();
  showEveryDecision();
});
for (const id of FILTERS) element(id).addEventListener("change", changeFilter);
element("more").addEventListener("click", showMore);
element("save").addEventListener("click", save);
element("undo").addEventListener("click", () => editor.undo());
element("new-class").addEventListener("change", ({ target }) => editor.rename(target.value));
element("new-class").append(...classes.map(([name]) => new Option(name, name)));

offer(element("kind"), "All kinds", cards.map((card) => card.kind), (a, b) => kinds.indexOf(a) - kinds.indexOf(b));
offer(element("class"), "All classes", cards.flatMap(classesOf), new Intl.Collator(undefined, { numeric: true }).compare);
restoreFilters();
filter();
showTally();
