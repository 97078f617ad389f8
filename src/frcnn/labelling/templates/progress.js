// How far the labelling is, and how the model did on each photo before it learned from it.

const WINDOW = 10; // photos
const MIN_PHOTOS = 3;
const PLOT = { left: 28, right: 238, top: 5, bottom: 62 };

const element = (id) => document.getElementById(id);
export const counted = (count, one, many = `${one}s`) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
const percent = (fraction) => (Number.isNaN(fraction) ? "–" : `${Math.round(100 * fraction)}%`);

function figures(tallies) {
  const total = (name) => tallies.reduce((sum, tally) => sum + tally[name], 0);
  const [right, objects, suggested] = ["right", "objects", "suggested"].map(total);
  return { recall: right / objects, precision: right / suggested, f1: (2 * right) / (objects + suggested) };
}

// Ten photos are too few to tell a plateau from bad luck, so twenty are compared with the twenty before.
function advice(tallies) {
  if (tallies.length < MIN_PHOTOS) return `These figures appear once you have confirmed ${MIN_PHOTOS} photos whose suggestions had classes.`;
  const basis = `This is from your last ${Math.min(tallies.length, WINDOW)} photos.`;
  const now = figures(tallies.slice(-2 * WINDOW)).f1;
  if (tallies.length >= 2 * WINDOW && now >= 0.9) return `${basis} The model needs few corrections, so you could stop and train.`;
  if (tallies.length < 4 * WINDOW) return `${basis} It is too early to say when to stop.`;
  const isRising = now > figures(tallies.slice(-4 * WINDOW, -2 * WINDOW)).f1 + 0.02;
  return `${basis} ${isRising ? "The model is still improving." : "The model has not improved lately, so this is a good time to train."}`;
}

function plot(tallies) {
  const windows = tallies.map((_, index) => figures(tallies.slice(Math.max(index + 1 - WINDOW, 0), index + 1)));
  const shown = windows.slice(MIN_PHOTOS - 1);
  if (shown.length < 2) return element("curve").replaceChildren();
  const { left, right, top, bottom } = PLOT;
  const line = (name) => {
    const point = (one, index) => `${left + ((right - left) * index) / (shown.length - 1)},${bottom - (bottom - top) * one[name]}`;
    return `<polyline class="${name}" points="${shown.map(point).filter((text) => !text.includes("NaN")).join(" ")}"/>`;
  };
  element("curve").innerHTML = `
    <path d="${[top, (top + bottom) / 2, bottom].map((y) => `M${left} ${y}H${right}`).join("")}"/>
    <text x="0" y="${top + 3}">100%</text><text x="10" y="${bottom + 3}">0%</text>
    <text x="${right}" y="74" text-anchor="end">photo ${tallies.length}</text>${line("precision")}${line("recall")}`;
}

export function showProgress(status) {
  const { tallies, confirmed, photos, given, unreadable, suggester, learnedFrom, activity, failure } = status;
  const latest = figures(tallies.length < MIN_PHOTOS ? [] : tallies.slice(-WINDOW));
  element("count").textContent = `${confirmed.toLocaleString("en")} of ${photos.toLocaleString("en")} confirmed`;
  element("brief").textContent = Number.isNaN(latest.recall) ? "" : `· the model finds ${percent(latest.recall)}`;
  Object.assign(document.querySelector("progress"), { max: photos || 1, value: confirmed });
  element("keep").hidden = !given;
  element("keep").textContent = `Confirm the ${counted(given, "unchanged photo")} that came with labels`;
  for (const name of ["recall", "precision"]) element(name).textContent = percent(latest[name]);
  element("advice").textContent = advice(tallies);
  plot(tallies);
  const sentences = failure
    ? [`The model has stopped: ${failure}.`]
    : [learnedFrom && `Your own model has learned from ${counted(learnedFrom, "photo")}.`, `Suggestions come from ${suggester}.`, activity && `${activity}…`];
  if (unreadable) sentences.push(`${counted(unreadable, "photo")} cannot be read.`);
  element("model").textContent = sentences.filter(Boolean).join(" ");
}
