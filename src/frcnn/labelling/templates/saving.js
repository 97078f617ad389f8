// Talking to the server. A change stays in the browser's storage until the server has it on its disk.

const STORED = "frcnn-unsaved:";

export async function request(method, path, body) {
  let response;
  try {
    const headers = { "Content-Type": "application/json" };
    response = await fetch(`/api/${path}`, { method, headers, body: JSON.stringify(body) });
  } catch {
    throw Object.assign(new Error("The server does not answer. Run frcnn label again, and this page goes on."), { status: 0 });
  }
  const answer = await response.json().catch(() => ({ detail: response.statusText }));
  if (response.ok) return answer;
  const detail = String(answer.detail);
  throw Object.assign(new Error(`${detail[0].toUpperCase()}${detail.slice(1)}.`), { status: response.status, answer });
}

function withStorage(use) {
  try {
    return use(localStorage);
  } catch {} // some browsers store nothing
}

export class Saver {
  pending = null; // the photo, and the change that the server lacks
  problem = "";
  #sending = null;

  // `host` has updated(), refused(error), and resolveConflict(theirs), which says whether to overwrite.
  constructor(place, host) {
    this.prefix = `${STORED}${place}:`;
    this.host = host;
    addEventListener("beforeunload", (event) => this.pending && event.preventDefault());
  }

  // What a tab that was closed could not save.
  leftOver() {
    const keys = withStorage(Object.keys)?.filter((key) => key.startsWith(this.prefix));
    return keys?.map((key) => JSON.parse(localStorage.getItem(key))) ?? [];
  }

  // Whether it has reached the disk.
  save(photo, change) {
    this.pending = { photo, change };
    this.#store();
    return this.flush();
  }

  flush() {
    return (this.#sending ??= this.#sendAll().finally(() => {
      this.#sending = null;
      this.host.updated();
    }));
  }

  async #sendAll() {
    let isSaved = true;
    while (this.pending) {
      const sent = this.pending;
      const { photo, change } = sent;
      try {
        const { version } = await request("PUT", `photos/${photo.key}`, { version: photo.version, ...change });
        Object.assign(photo, { version, state: change.state });
      } catch (error) {
        if (!error.status || error.status >= 500 || error.status === 403) {
          this.problem = error.message;
          return false;
        }
        if (error.status !== 409) this.host.refused(error);
        else if (await this.host.resolveConflict(error.answer.photo)) {
          photo.version = error.answer.photo.version;
          continue;
        }
        isSaved = false;
        this.pending = sent;
      }
      this.problem = "";
      if (this.pending === sent) this.pending = null;
      this.#store(photo);
    }
    return isSaved;
  }

  #store(photo = this.pending.photo) {
    const key = this.prefix + photo.key;
    withStorage((storage) => (this.pending ? storage.setItem(key, JSON.stringify(this.pending)) : storage.removeItem(key)));
  }
}
