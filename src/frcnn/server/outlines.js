// The masks over the photo, as one path for each. The server gives the rings around their parts and holes.
import { byId } from "./elements.js";

export function drawOutlines(detections, colourOf) {
  const paths = detections.filter((found) => found.rings).map((found) => {
    const path = document.createElementNS(byId("outlines").namespaceURI, "path");
    path.setAttribute("d", found.rings.map((ring) => `M${ring.join(" ")}Z`).join(""));
    path.style.setProperty("--colour", colourOf(found.class));
    return path;
  });
  byId("outlines").replaceChildren(...paths.reverse());
}
