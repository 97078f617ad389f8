// The boxes over the photo, and their captions.
import { layOut } from "./captions.js";
import { byId, element } from "./elements.js";

const stage = byId("stage");
const percent = (share) => `${100 * share}%`;
let boxes = []; // best first

// Scores are float32, and the detector compares them as such.
export const reaches = ({ score }, threshold) => Math.fround(score) >= Math.fround(threshold);

// A caption gives the highest threshold that keeps its box.
export function captionOf(found) {
  const nearest = Math.round(100 * found.score);
  return `${found.class} ${reaches(found, nearest / 100) ? nearest : nearest - 1}%`;
}

export function drawBoxes(detections, { width, height }, colourOf) {
  boxes = detections.map((found, rank) => {
    const [x1, y1, x2, y2] = found.box;
    const [left, top, right, bottom] = found.box.map(Math.round);
    const title = `${captionOf(found)}, from ${left}, ${top} to ${right}, ${bottom}`;
    const box = element("div", { className: "box", role: "listitem", tabIndex: 0, title }, element("span", {}, captionOf(found)));
    box.classList.toggle("rotated", Boolean(found.corners));
    box.style.setProperty("--depth", detections.length - rank);
    box.style.setProperty("--colour", colourOf(found.class));
    Object.assign(box.style, {
      left: percent(x1 / width),
      top: percent(y1 / height),
      width: percent((x2 - x1) / width),
      height: percent((y2 - y1) / height),
    });
    return box;
  });
  byId("boxes").replaceChildren(...boxes);
  placeCaptions();
}

// A caption with no free place shows only while its box is pointed at, or has the focus.
function placeCaptions() {
  // All is measured before anything moves, or the browser would lay the page out again for each box.
  const measure = (node) => node.getBoundingClientRect();
  const captions = boxes.map((box) => box.firstChild);
  const outlines = boxes.map(measure);
  const layout = layOut(outlines, captions.map(measure), measure(stage));
  layout.forEach(({ place, isCrowded }, index) => {
    const { left, top } = outlines[index];
    captions[index].classList.toggle("crowded", isCrowded);
    Object.assign(captions[index].style, { left: `${place.left - left}px`, top: `${place.top - top}px` });
  });
  byId("crowding").style.visibility = layout.some(({ isCrowded }) => isCrowded) ? "visible" : "hidden";
}

// The smallest box under the pointer is the one meant, since a larger one can be reached elsewhere.
function point({ clientX, clientY }) {
  const area = (box) => box.offsetWidth * box.offsetHeight;
  const under = document.elementsFromPoint(clientX, clientY).filter((hit) => hit.matches(".box"));
  const [smallest] = under.sort((a, b) => area(a) - area(b));
  for (const box of boxes) box.classList.toggle("pointed", box === smallest);
}

addEventListener("pointermove", point);
addEventListener("pointerdown", point);
new ResizeObserver(placeCaptions).observe(stage);
