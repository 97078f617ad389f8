// What is drawn over the photo but its upright boxes. The server gives the rings around a mask's parts and holes.
import { byId } from "./elements.js";

const UNITS = 10000; // across the photo, and down it
const MIN_KEYPOINT_SCORE = 0.5;

export function drawOutlines(detections, { width, height }, colourOf, withMasks, links) {
  const place = ([x, y]) => `${(UNITS * x) / width} ${(UNITS * y) / height}`;
  const paths = detections.flatMap((found) => {
    const shown = (found.keypoints ?? []).map((point) => point[2] >= MIN_KEYPOINT_SCORE && place(point));
    const figures = {
      points: found.keypoints && shown.filter(Boolean).map((point) => `M${point}h0.01`).join(""),
      links: found.keypoints && links.filter(([a, b]) => shown[a] && shown[b]).map(([a, b]) => `M${shown[a]} ${shown[b]}`).join(""),
      mask: withMasks && found.rings?.map((ring) => `M${ring.join(" ")}Z`).join(""),
      rotated: found.corners && `M${found.corners.map(place).join(" ")}Z`,
    };
    return Object.entries(figures).filter(([, steps]) => typeof steps === "string").map(([kind, steps]) => {
      const path = document.createElementNS(byId("outlines").namespaceURI, "path");
      path.setAttribute("d", steps);
      path.setAttribute("class", kind);
      path.style.setProperty("--colour", colourOf(found.class));
      return path;
    });
  });
  byId("outlines").replaceChildren(...paths.reverse());
}
