// A file in the conversation. It is uploaded once, and after that its uuid stands for it.

import { countTokens } from "./server.js";

// The caps that the slider tries, for an image and for a clip. `null` leaves the choice to the server.
const LEVELS = [
  [2 ** 16, 1], [2 ** 18, 2], [2 ** 19, 4], [2 ** 20, 8], [2 ** 21, 16], [2 ** 22, 32], [2 ** 23, 64],
];
export const DETAILS = [null, ...LEVELS.keys()];

export class Item {
  constructor(file) {
    this.file = file;
    this.kind = /^(video|audio)\//.exec(file.type)?.[1] ?? (/\.(mkv|avi|flv)$/i.test(file.name) ? "video" : "image");
    // `randomUUID` is missing on a page that came over plain HTTP from another machine.
    this.uuid = `playground-${crypto.getRandomValues(new Uint32Array(4)).join("-")}`;
    this.preview = URL.createObjectURL(file);
    this.uploaded = null;
  }

  part(detail, url = null) {
    const field = `${this.kind}_url`;
    const [pixels, frames] = LEVELS[detail] ?? [];
    const options = { image: { max_pixels: pixels }, video: { num_frames: frames }, audio: {} }[this.kind];
    return { type: field, [field]: url && { url }, uuid: this.uuid, mm_processor_kwargs: options };
  }

  async partWithBytes(detail) {
    const reader = new FileReader();
    await new Promise((resolve, reject) => {
      reader.onload = resolve;
      reader.onerror = () => reject(new Error(`${this.file.name} cannot be read; it may be a folder`));
      reader.readAsDataURL(this.file);
    });
    if (!reader.result.split(",", 2)[1]) throw new Error(`${this.file.name} is empty, or too large to send`);
    return this.part(detail, reader.result);
  }

  upload() {
    const send = async () => countTokens([{ role: "user", content: [await this.partWithBytes(null)] }]);
    return (this.uploaded = send());
  }

  release() {
    URL.revokeObjectURL(this.preview);
  }
}

// Calls `send` with the turns as messages. If the server has forgotten a uuid, it sends the files too.
export async function withMessages(turns, detail, send) {
  const messages = (partOf) =>
    Promise.all(
      turns.map(async ({ role, text, items }) => {
        const parts = await Promise.all(items.map(partOf));
        // A template puts its own space before an answer. With two, the answer's KV could not be reused.
        return { role, content: [...parts, { type: "text", text: role === "user" ? text : text.trimStart() }] };
      }),
    );
  try {
    return await send(await messages((item) => item.part(detail)));
  } catch (error) {
    if (error.type !== "media_cache_miss") throw error;
    return send(await messages((item) => item.partWithBytes(detail)));
  }
}
