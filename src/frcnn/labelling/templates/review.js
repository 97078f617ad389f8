const CARDS_AT_ONCE = 60;
const FILTERS = ["kind", "class", "state"];
const KEYS = { a: "accept", r: "reject" };
const MENDS = {
  "missing label": (card) => `Add this ${card.name}.`,
  "wrong class": (card) => `Change ${card.name} to ${card.newName}.`,
  "loose box": (card) => `Move the box of this ${card.name}.`,
  "box on nothing": (card) => `Remove this ${card.name}.`,
  duplicate: (card) => `Remove the second label of this ${card.name}.`,
};

const element = (id) => document.getElementById(id);
const { id, header, kinds, cards } = JSON.parse(element("review").textContent);
// Each decision is stored under a key of its own, so that no tab writes over what another has decided.
const storageKey = (rank) => `frcnn-review-${id}-${rank}`;
const unstored = new Map(); // by rank, the decisions that the browser would not store
let matching = []; // the ranks that pass the filters
let atRisk = false; // whether closing the page would lose a decision

function decisionOn(rank) {
  try {
    return unstored.get(rank) ?? localStorage.getItem(storageKey(rank)) ?? "";
  } catch {
    return "";
  }
}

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
const rankOf = (article) => Number(article.dataset.rank);
const classesOf = (card) => (card.newName === null ? [card.name] : [card.name, card.newName]);

function offer(select, everything, values, order) {
  const counts = new Map();
  for (const value of values) counts.set(value, (counts.get(value) ?? 0) + 1);
  const options = [...counts.keys()].sort(order).map((value) => new Option(`${value} (${counts.get(value)})`, value));
  select.append(new Option(everything, ""), ...options);
}

function place(shape, [x1, y1, x2, y2]) {
  for (const [name, value] of Object.entries({ x: x1, y: y1, width: x2 - x1, height: y2 - y1 })) {
    shape.setAttribute(name, value);
  }
}

function draw(svg, card) {
  const [left, top, right, bottom] = card.window;
  svg.setAttribute("viewBox", `${left} ${top} ${right - left} ${bottom - top}`);
  svg.setAttribute("aria-label", `${card.name} in ${card.image}`);
  place(svg.firstElementChild, card.window);
  if (card.picture) svg.firstElementChild.setAttribute("href", `data:image/jpeg;base64,${card.picture}`);
  const outlines = card.neighbours.map((box) => ["neighbour", box]);
  outlines.push([card.kind === "missing label" ? "proposed" : "label", card.box]);
  if (card.newBox) outlines.push(["proposed", card.newBox]);
  for (const [role, box] of outlines) {
    const outline = svg.appendChild(document.createElementNS(svg.namespaceURI, "rect"));
    outline.classList.add(role);
    place(outline, box);
  }
}

function articleFor(rank) {
  const card = cards[rank];
  const article = element("card").content.firstElementChild.cloneNode(true);
  article.dataset.rank = rank;
  draw(article.querySelector("svg"), card);
  article.querySelector(".kind").textContent = card.kind;
  article.querySelector(".score").textContent = card.score.toFixed(2);
  article.querySelector(".mend").textContent = MENDS[card.kind](card);
  Object.assign(article.querySelector("a"), { textContent: card.image, href: card.link });
  showDecision(article);
  return article;
}

function showDecision(article) {
  article.dataset.decision = decisionOn(rankOf(article));
  for (const button of article.querySelectorAll("button")) {
    button.setAttribute("aria-pressed", button.value === article.dataset.decision);
  }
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
  const rows = decidedRanks().map((rank) => `${cards[rank].row}${decisionOn(rank)}\n`);
  const file = new Blob([header, ...rows], { type: "text/csv" });
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: "decisions.csv" }).click();
  atRisk = false;
}

element("cards").addEventListener("click", ({ target }) => {
  if (!target.matches("button")) return;
  const article = target.closest("article");
  // A second click on the same button takes the decision back.
  if (article.dataset.decision === target.value) return decide(article, "");
  decide(article, target.value);
  nextUndecided(rankOf(article))?.focus({ preventScroll: true });
});
addEventListener("keydown", (event) => {
  const decision = KEYS[event.key.toLowerCase()];
  if (!decision || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault(); // or a filter that was just chosen would jump to an option with that letter
  if (event.repeat) return;
  const article = event.target.closest("article");
  if (article && awaitsKey(article)) {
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

offer(element("kind"), "All kinds", cards.map((card) => card.kind), (a, b) => kinds.indexOf(a) - kinds.indexOf(b));
offer(element("class"), "All classes", cards.flatMap(classesOf), new Intl.Collator(undefined, { numeric: true }).compare);
restoreFilters();
filter();
showTally();
