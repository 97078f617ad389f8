// Asking the server. Each way to fail throws an error whose message gives the user its cause.

const PATIENCE = 3000; // milliseconds

async function ask(route, key, options) {
  const response = await fetch(route, options).catch(async () => {
    throw new Error(await causeOfSilence(options));
  });
  const answer = await response.json().catch(() => null);
  if (response.ok && answer?.[key]) return answer;
  throw new Error(typeof answer?.detail === "string" ? answer.detail : causeOf(response));
}

// A browser reports a connection that was cut during an upload just as it does a server that is down.
async function causeOfSilence({ body, signal }) {
  const isUp = body && (await fetch("health", { signal, cache: "no-store" }).then(({ ok }) => ok, () => false));
  if (isUp) return "the upload was cut off, although the server answers; a proxy may limit its size or its time";
  return "the server cannot be reached; check that frcnn serve is running";
}

// The server explains its own refusals, so these come from a crash, or from something in front of it.
function causeOf({ ok, status, statusText }) {
  const code = `${status} ${statusText}`.trim();
  if (ok) return "the answer is not one that this page knows; reload the page";
  if (status === 413) return `a proxy refused the upload as too large (${code}); raise its limit, such as nginx's client_max_body_size`;
  if (status === 500) return `the server failed (${code}); its log says why`;
  return `a proxy in front of the server answered ${code}`;
}

// A frozen server leaves a request open for ever. A busy one does so for a while, but answers "health" at once.
// This keeps reporting which it is, and gives the function that stops that. The request itself is not given up.
export function watchServer(report) {
  const watch = new AbortController();
  let isAnswering = null;
  const timer = setInterval(() => {
    if (isAnswering !== null) report(isAnswering);
    if (isAnswering === false) return; // the last question is still open
    isAnswering = false;
    fetch("health", { signal: watch.signal, cache: "no-store" }).catch(() => null).then(() => (isAnswering = true));
  }, PATIENCE);
  return () => {
    clearInterval(timer);
    watch.abort();
  };
}

export const fetchModel = (signal) => ask("model", "classes", { signal, cache: "no-store" });

export async function fetchDetections({ file, isFolder }, model, threshold, signal) {
  if (isFolder) throw new Error("this is a folder; open it, and drop the photos that are in it");
  // The server cuts off a vast upload, and a browser then reports only a broken connection.
  if (file.size > model.most_bytes) {
    const limit = model.most_bytes.toLocaleString("en");
    throw new Error(`the file is larger than the limit of ${limit} bytes; frcnn serve --max-megabytes raises it`);
  }
  const body = await file.arrayBuffer().catch(() => {
    throw new Error("the browser cannot read it; it may be a folder, or have changed since you chose it");
  });
  const answer = await ask(`detect?threshold=${threshold}&preview=true`, "preview", { method: "POST", body, signal });
  if (answer.detections.some((found) => !model.classes.includes(found.class))) {
    throw new Error("the server changed its model during the upload");
  }
  return answer;
}
