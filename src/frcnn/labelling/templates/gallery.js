// Every photo, the latest confirmed first, to find one again.

import { counted } from "./progress.js";
import { request } from "./saving.js";

const STATES = { new: "Not looked at", draft: "Not confirmed", skipped: "Skipped", confirmed: "Confirmed" };

const element = (id) => document.getElementById(id);
export const make = (tag, properties, ...children) => {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
};

export function showState(pill, state, text = STATES[state]) {
  pill.dataset.state = state;
  pill.textContent = text ?? "";
  return pill;
}

// Gives the function that opens the gallery. `choose` gets the key of the photo that was picked.
export function gallery(choose) {
  const dialog = element("gallery");
  let latest = 0;

  function card({ key, name, picture, state, boxes }) {
    const text = state === "confirmed" ? `✓ ${boxes ? counted(boxes, "box", "boxes") : "No objects"}` : STATES[state];
    const pill = showState(make("span", { className: "pill" }), state, state === "new" ? "" : text);
    const onclick = () => (dialog.close(), choose(key));
    return make("button", { title: name, onclick }, make("img", { src: picture, alt: "", loading: "lazy" }), pill, make("small", {}, name));
  }

  async function load(start) {
    const ticket = ++latest;
    const query = new URLSearchParams({ state: element("filter").value, search: element("search").value, start });
    const { total, photos } = await request("GET", `photos?${query}`);
    if (ticket !== latest) return;
    element("cards")[start ? "append" : "replaceChildren"](...photos.map(card));
    const shown = element("cards").childElementCount;
    element("shown").textContent = total ? `Showing ${shown} of ${counted(total, "photo")}.` : "No photo matches.";
    element("more").hidden = shown >= total;
  }

  dialog.querySelector("form").oninput = () => load(0);
  dialog.querySelector("form").onsubmit = (event) => event.preventDefault();
  dialog.querySelector(".close").onclick = () => dialog.close();
  element("more").onclick = () => load(element("cards").childElementCount);
  return async () => {
    await load(0);
    dialog.showModal();
    if (matchMedia("(hover: none)").matches) dialog.querySelector(".close").focus(); // or a keyboard would cover it
  };
}
