// A file in the conversation. It is uploaded once, and after that its uuid stands for it.

import { Refusal, describe, tokenize } from "./server.js";

// The caps that the slider tries, for an image or a page, and for a clip. `null` leaves them to the server.
const LEVELS = [
  [2 ** 16, 1], [2 ** 18, 2], [2 ** 19, 4], [2 ** 20, 8], [2 ** 21, 16], [2 ** 22, 32], [2 ** 23, 64],
];
export const DETAILS = [null, ...LEVELS.keys()];
export const pixelsOf = (detail) => LEVELS[detail]?.[0];
const MOST_RETRIES = 3; // a proxy may cut off the same upload every time

// `randomUUID` is missing on a page that came over plain HTTP from another machine.
const newUuid = () => `playground-${crypto.getRandomValues(new Uint32Array(4)).join("-")}`;
const isMiss = (error) => error.type === "media_cache_miss";

// Fires "change" when there is something new to show of it.
export class Item extends EventTarget {
  description = null; // the server's, once it has had the file
  isUploading = false;
  tokens = null; // of a document
  #upload = null;
  #retries = 0;
  #cancel = new AbortController();
  #measured = "";
  #url = null;

  constructor(file, { uuid = newUuid(), pages = "" } = {}) {
    super();
    Object.assign(this, { file, uuid, pages });
  }

  toJSON() {
    return { uuid: this.uuid, name: this.file.name, pages: this.pages };
  }

  // Whether to upload it automatically, now that the server is back. Send tries without a limit.
  takeRetry() {
    return !this.description && this.#retries++ < MOST_RETRIES;
  }

  // Resolves once the file has been described. After a failure, the next call tries again.
  async ready() {
    if (!this.description) await this.upload();
  }

  upload() {
    return (this.#upload ??= this.#send().finally(() => {
      this.#upload = null;
      this.#change({ isUploading: false });
    }));
  }

  async #send() {
    this.#change({ isUploading: true });
    const reader = this.file.stream().getReader();
    await reader.read().catch(() => {
      throw new Refusal({ message: `${this.file.name} cannot be read; it may be a folder` }, 400);
    });
    reader.cancel();
    const form = new FormData();
    form.set("uuid", this.uuid);
    form.set("file", this.file, "file");
    try {
      const description = await describe(form, this.#cancel.signal);
      this.description ??= description;
    } catch (error) {
      if (error instanceof Refusal) error.message = error.message.replace(/^file\b/, () => this.file.name);
      throw error;
    }
  }

  // Finds the frames or the pages that the model gets at this detail, and what a document costs.
  async measure(detail) {
    const [{ kind, pages }, options] = [this.description, this.#options(detail)];
    const wanted = JSON.stringify(options);
    if (!["video", "document"].includes(kind) || wanted === this.#measured) return;
    this.#measured = wanted;
    const change = (fields) => wanted === this.#measured && this.#change(fields);
    change({ tokens: null });
    try {
      if (kind === "video" || pages) change({ description: await this.#describe(options) });
      if (kind === "document") change({ tokens: (await countOf([this], detail)) - (await countOf([])) });
    } catch {
      if (wanted === this.#measured) this.#measured = ""; // the count of the whole prompt says what is wrong
    }
  }

  async #describe(options) {
    try {
      return await describe({ uuid: this.uuid, kind: this.description.kind, mm_processor_kwargs: options });
    } catch (error) {
      if (!isMiss(error)) throw error;
      const form = new FormData();
      form.set("mm_processor_kwargs", JSON.stringify(options));
      form.set("file", this.file, "file");
      return describe(form, this.#cancel.signal);
    }
  }

  #options(detail) {
    const [pixels, frames] = LEVELS[detail] ?? [];
    return {
      image: { max_pixels: pixels },
      video: { num_frames: frames },
      document: this.description.pages ? { max_pixels: pixels, pages: this.pages.trim() || undefined } : {},
      audio: {},
    }[this.description.kind];
  }

  part(detail, url = null) {
    const field = `${this.description.kind}_url`;
    const content =
      this.description.kind === "document"
        ? { type: "file", file: url && { file_data: url } }
        : { type: field, [field]: url && { url } };
    return { ...content, uuid: this.uuid, mm_processor_kwargs: this.#options(detail) };
  }

  async partWithBytes(detail) {
    const reader = new FileReader();
    await new Promise((resolve) => {
      reader.onloadend = resolve;
      reader.readAsDataURL(this.file.slice()); // without its type, which is only the browser's guess
    });
    if (reader.result?.split(",", 2)[1]) return this.part(detail, reader.result);
    throw new Error(`${this.file.name} cannot be sent: it has been moved, or needs a larger --uuid-cache-mb`);
  }

  url() {
    return (this.#url ??= URL.createObjectURL(this.file));
  }

  release() {
    this.#cancel.abort();
    if (this.#url) URL.revokeObjectURL(this.#url);
  }

  #change(fields) {
    Object.assign(this, fields);
    this.dispatchEvent(new Event("change"));
  }
}

async function countOf(items, detail) {
  return (await withMessages([{ role: "user", text: "", items }], detail, tokenize)).count;
}

export const itemsOf = (turns) => turns.flatMap((turn) => turn.items);

// A template puts its own space before an answer. With two, the answer's KV could not be reused.
export const textOf = ({ role, text }) => (role === "user" ? text : text.trimStart());

let unkept = ""; // the uuids of the files that last did not fit the server's cache together

// Calls `send` with the turns as messages. If the server has forgotten a uuid, the files are uploaded again.
// If it cannot keep them, they go into the messages.
export async function withMessages(turns, detail, send) {
  const items = itemsOf(turns);
  const names = items.map((item) => item.uuid).join();
  const messageOf = async (turn, partOf) => ({
    role: turn.role,
    content: [...(await Promise.all(turn.items.map(partOf))), { type: "text", text: textOf(turn) }],
  });
  const attempt = async (partOf) => send(await Promise.all(turns.map((turn) => messageOf(turn, partOf))));
  await Promise.all(items.map((item) => item.ready()));
  for (const isAgain of names && names === unkept ? [] : [false, true]) {
    if (isAgain) await Promise.all(items.map((item) => item.upload()));
    try {
      return await attempt((item) => item.part(detail));
    } catch (error) {
      if (!isMiss(error)) throw error;
    }
  }
  unkept = names;
  return attempt((item) => item.partWithBytes(detail));
}
