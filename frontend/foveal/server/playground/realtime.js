// One session on `v1/realtime`. Its events become promises: for a frame, for a message and for an answer.

import { Refusal, openSocket } from "./server.js";

const MOST_FRAMES = 8; // in the conversation; more would make each answer slower

export class SessionClosed extends Error {}

// Fires "problem" for an error that belongs to no call, and "close" unless `close` was called.
export class Session extends EventTarget {
  reason = ""; // the server's last error, if nothing has gone well since
  wasOpen = false;
  #socket = openSocket();
  #waiting = new Set();
  #count = 0;
  #answered = Promise.resolve();

  constructor() {
    super();
    this.#socket.onmessage = ({ data }) => this.#receive(JSON.parse(data));
    this.#socket.onclose = () => {
      this.close();
      this.dispatchEvent(new Event("close"));
    };
  }

  async begin(settings, history) {
    const { session } = await this.#until((event) => event.type === "session.created");
    this.wasOpen = true;
    const frames = { max_frames: Math.min(session.max_frames, MOST_FRAMES), drop_unchanged_frames: true };
    await this.update({ ...settings, ...frames });
    for (const { role, text } of history) await this.#say(role, text);
  }

  update(session) {
    return this.#call({ type: "session.update", session }, (event) => event.type === "session.updated");
  }

  // Resolves to the event that says that the frame is done or deleted.
  look(frame) {
    return this.#add("user", { type: "input_image", image_url: frame });
  }

  // Calls `onText` with each piece of the answer, and resolves to its `response.done`.
  ask(text, onText, signal) {
    // An answer that was stopped must have ended on the server before the next is asked for.
    const asking = this.#answered.then(() => this.#ask(text, onText, signal));
    this.#answered = asking.catch(() => {});
    return asking;
  }

  async #ask(text, onText, signal) {
    signal.throwIfAborted();
    const { item } = await this.#say("user", text);
    const cancel = () => this.#send({ type: "response.cancel", event_id: "unwatched" });
    let [isShown, done] = [false, null];
    try {
      signal.throwIfAborted();
      signal.addEventListener("abort", cancel);
      let isCreated = false;
      const isEnd = (event) => {
        isCreated ||= event.type === "response.created";
        if (event.type === "response.output_text.delta" && !signal.aborted) {
          isShown = true;
          onText(event.delta);
        }
        return event.type === "response.done";
      };
      done = await this.#call({ type: "response.create" }, isEnd, () => isCreated);
      const { status, status_details: details } = done.response;
      if (status === "failed") throw new Refusal(details.error);
      isShown ||= !signal.aborted;
      return done;
    } finally {
      signal.removeEventListener("abort", cancel);
      // The page has put the question back, so the model must not see it twice.
      for (const { id } of isShown || !item ? [] : [item, ...(done?.response.output ?? [])]) {
        this.#send({ type: "conversation.item.delete", item_id: id, event_id: "unwatched" });
      }
    }
  }

  close() {
    this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket.close();
    for (const { reject } of this.#waiting) reject(new SessionClosed("The live connection closed."));
    this.#waiting.clear();
  }

  #say(role, text) {
    return this.#add(role, { type: role === "user" ? "input_text" : "output_text", text });
  }

  #add(role, part) {
    const id = `playground_${++this.#count}`;
    const isEnd = ({ type, item, item_id: deleted }) =>
      /^conversation\.item\.(done|deleted)$/.test(type) && (item?.id ?? deleted) === id;
    const item = { id, type: "message", role, content: [part] };
    return this.#call({ type: "conversation.item.create", item }, isEnd);
  }

  // Sends an event, and waits for the one that ends it. An error about it rejects, unless more will follow.
  async #call(event, isEnd, goesOn = () => false) {
    if (this.#socket.readyState !== WebSocket.OPEN) throw new SessionClosed("The live connection closed.");
    const id = `event_${++this.#count}`;
    this.#send({ ...event, event_id: id });
    const last = await this.#until((each) => (each.error?.event_id === id ? !goesOn() : isEnd(each)));
    if (last.error) throw new Refusal(last.error);
    return last;
  }

  #send(event) {
    if (this.#socket.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify(event));
  }

  #until(isEnd) {
    return new Promise((resolve, reject) => this.#waiting.add({ isEnd, resolve, reject }));
  }

  #receive(event) {
    this.reason = event.error?.message ?? "";
    if (event.error && !event.error.event_id) this.dispatchEvent(new Event("problem"));
    for (const waiter of [...this.#waiting].filter(({ isEnd }) => isEnd(event))) {
      this.#waiting.delete(waiter);
      waiter.resolve(event);
    }
  }
}
