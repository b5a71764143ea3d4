// The turns that have been sent. A question that gets no answer goes back to the draft.

import { Answer } from "./answer.js";
import { handleOutage } from "./connection.js";
import { element, page } from "./dom.js";
import { draft } from "./draft.js";
import { figureOf, playerOf } from "./figure.js";
import { itemsOf } from "./media.js";
import { explain, report } from "./problems.js";

const NEAR_END_PIXELS = 60;

// Fires "change" when a turn comes or goes.
class Conversation extends EventTarget {
  turns = [];
  #running = null; // the answer that is being written

  get isRunning() {
    return Boolean(this.#running);
  }

  // What a reload would find: the turns that have an answer, and a question that is still without one.
  get saved() {
    const { question, answer } = this.#running ?? {};
    if (!answer || answer.hasBegun) return { turns: this.turns, unanswered: null };
    return { turns: this.turns.slice(0, -2), unanswered: question };
  }

  add(turn) {
    const { text, items } = turn;
    turn.root ??= element("article", "user", ...items.flatMap(viewsOf), element("p", "text", text));
    this.turns = [...this.turns, turn];
    page.turns.append(turn.root);
  }

  // `source` is the chat or the live stream. Its `items` are shown with the question.
  async ask(question, source, items = []) {
    const [answer, controller] = [new Answer(), new AbortController()];
    const running = (this.#running = { question, answer, controller });
    this.add({ ...question, items: [...items, ...question.items] });
    const turns = this.turns;
    this.add(answer);
    draft.take(question);
    isFollowing = true;
    this.#changed();
    try {
      await source.write(answer, turns, controller.signal);
      if (this.#running === running) this.#end();
    } catch (error) {
      if (this.#running !== running) return;
      const isOutage = handleOutage(error);
      const problem = explain(error.message, turns);
      if (answer.hasBegun) answer.set({ problem: isOutage ? "The connection was lost here." : problem });
      else if (!isOutage) report("send", problem);
      this.#end();
      if (error.status === 401) page.key.focus();
      draft.upload();
    }
  }

  stop() {
    if (!this.#running) return;
    this.#running.answer.set({ remark: "stopped" });
    this.#running.controller.abort();
    this.#end();
    draft.upload();
  }

  clear() {
    this.stop();
    for (const item of itemsOf(this.turns)) item.release();
    this.turns = [];
    page.turns.replaceChildren();
    this.#changed();
  }

  #end() {
    const { question, answer } = this.#running;
    this.#running = null;
    answer.end();
    if (!answer.hasBegun) {
      for (const turn of this.turns.slice(-2)) turn.root.remove();
      this.turns = this.turns.slice(0, -2);
      draft.putBack(question);
    }
    this.#changed();
  }

  #changed() {
    page.send.textContent = this.#running ? "Stop" : "Send";
    this.dispatchEvent(new Event("change"));
  }
}

export const conversation = new Conversation();

const viewsOf = (item) => [playerOf(item), figureOf(item)];

// The newest text stays in view, unless the reader has scrolled up.
let [isFollowing, lastTop] = [true, 0];
page.scroller.addEventListener("scroll", () => {
  const { scrollHeight, scrollTop, clientHeight } = page.scroller;
  const isNearEnd = scrollHeight - scrollTop - clientHeight < NEAR_END_PIXELS;
  isFollowing = isNearEnd || (isFollowing && scrollTop >= lastTop);
  lastTop = scrollTop;
});
const follower = new ResizeObserver(() => {
  if (isFollowing && page.turns.firstChild) page.scroller.scrollTop = page.scroller.scrollHeight;
});
follower.observe(page.turns);
follower.observe(page.scroller);
