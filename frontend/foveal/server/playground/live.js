// A live stream from the camera or the screen: send its frames, and answer questions about them.

import { MAX_TOKENS, SAMPLING } from "./answer.js";
import { closeCapture, fileOf, openCapture, takeFrame } from "./capture.js";
import { check, connection, handleOutage } from "./connection.js";
import { conversation } from "./conversation.js";
import { element, page, update } from "./dom.js";
import { draft } from "./draft.js";
import { DETAILS, Item, pixelsOf, textOf } from "./media.js";
import { clearTiles, showStatus, showTiles, showUnchanged } from "./overlay.js";
import { explain, report, withdraw } from "./problems.js";
import { Session, SessionClosed } from "./realtime.js";

const FRAME_MS = 1000;
const FIRST_DETAIL = DETAILS.find((detail) => pixelsOf(detail) === 2 ** 20); // few tiles keep a CPU in step
const ENDED = { camera: "The camera has stopped.", screen: "The screen is no longer shared." };
const PAUSED = "Paused until the server can be used.";
const NO_SOCKET = "The server took no live connection. It may be full, or a proxy may block WebSockets.";

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

// Fires "change" when it starts or ends, and when it takes a new sample frame.
class Live extends EventTarget {
  detail = FIRST_DETAIL;
  unit = "prompt tokens for one frame";
  #source = null;
  #stream = null;
  #sample = null; // a frame as a file, for the slider to count
  #session = null;
  #hasFrame = null; // resolves once the session has been sent one
  #frame = null; // the last that was sent
  #attempt = 0;

  get isOn() {
    return Boolean(this.#stream);
  }

  turns() {
    return [{ role: "user", text: "", items: this.#sample ? [this.#sample] : [] }];
  }

  async start(source) {
    const attempt = ++this.#attempt;
    withdraw("live", "send");
    try {
      const stream = await openCapture(source);
      if (attempt !== this.#attempt) return closeCapture(stream);
      this.stop();
      conversation.stop();
      [this.#source, this.#stream, page.preview.srcObject] = [source, stream, stream];
      stream.getVideoTracks()[0].addEventListener("ended", () => this.stop(ENDED[source]));
      showStatus(`Waiting for the ${source}…`);
      this.#changed();
    } catch (error) {
      if (attempt === this.#attempt) report("live", error.message);
    }
  }

  stop(...problems) {
    if (!this.#stream) return;
    this.#disconnect();
    closeCapture(this.#stream);
    this.#stream = this.#sample = page.preview.srcObject = null;
    report("live", ...problems);
    this.#changed();
  }

  // Begins a session, once the preview has a picture and the server has read one like it.
  async connect() {
    const stream = this.#stream;
    if (!stream || !page.preview.videoWidth) return;
    const sample = (this.#sample = this.#itemOf(takeFrame()));
    this.#changed();
    try {
      await sample.ready();
    } catch (error) {
      if (sample !== this.#sample) return;
      return handleOutage(error) ? showStatus(PAUSED) : this.stop(error.message);
    }
    if (sample === this.#sample && !this.#session) this.#open();
  }

  // Forgets the frames and the questions so far.
  restart() {
    this.#disconnect();
    this.connect();
  }

  async applyDetail() {
    await this.#hasFrame;
    this.#session?.update(this.#budget()).catch((error) => this.#complain(error));
  }

  send() {
    const question = { ...draft.turn, items: [] };
    if (!question.text.trim()) return;
    if (!page.login.hidden) return page.key.focus();
    if (!this.#session) return report("send", "The stream has not reached the server yet.");
    const item = this.#itemOf(this.#frame ?? takeFrame());
    conversation.ask(question, this, [item]);
    item.ready().catch(() => {}); // it is only shown, until a question in the chat needs it
  }

  async write(answer, turns, signal) {
    const session = this.#session;
    answer.wait("reading the stream");
    await this.#hasFrame;
    const done = await session.ask(turns.at(-1).text, (text) => answer.add({ text }), signal);
    if (signal.aborted) return;
    const { input_tokens: prompt, output_tokens: written, prompt_tokens_details } = done.response.usage;
    answer.add({ usage: { prompt_tokens: prompt, completion_tokens: written, prompt_tokens_details } });
    answer.set({ warnings: done.warnings ?? [] });
    if (done.response.status === "incomplete") answer.cutOff();
  }

  #open() {
    const session = (this.#session = new Session());
    session.addEventListener("problem", () => report("live", explain(session.reason)));
    session.addEventListener("close", () => this.#closed(session));
    withdraw("live");
    showStatus("Looking at the first frame…");
    const settings = { ...SAMPLING, max_output_tokens: MAX_TOKENS, ...this.#budget() };
    this.#hasFrame = session.begin(settings, historyOf(conversation.turns)).then(
      () => void this.#watch(session),
      (error) => error instanceof SessionClosed || this.stop(explain(error.message)),
    );
  }

  // A frame is sent only when the one before has been dealt with, so a slow server never falls behind.
  async #watch(session) {
    while (session === this.#session) {
      const rest = pause(FRAME_MS);
      try {
        const event = await session.look((this.#frame = takeFrame()));
        if (event.reason === "unchanged") showUnchanged();
        else if (!event.reason) showTiles(event);
        if (event.reason !== "refused") withdraw("live");
        const warnings = (event.warnings ?? []).map((line) => element("p", "warning", explain(line)));
        if (!event.reason) update(page.cautions, warnings);
      } catch (error) {
        this.#complain(error);
      }
      await rest;
      // A frame would only wait for the answer, and be old by then.
      while (conversation.isRunning && session === this.#session) await pause(FRAME_MS / 4);
    }
  }

  // A browser does not say why a WebSocket failed, so a plain request finds out.
  async #closed(session) {
    const stream = this.#stream;
    this.#disconnect();
    showStatus(PAUSED);
    if (!(await check()) || stream !== this.#stream || this.#session) return;
    const reason = session.reason ? `: ${session.reason}` : "";
    this.stop(session.wasOpen ? `The live connection closed${reason}.` : NO_SOCKET);
  }

  #disconnect() {
    this.#session?.close();
    this.#session = this.#frame = null;
    clearTiles();
    update(page.cautions, []);
  }

  #complain(error) {
    if (!(error instanceof SessionClosed)) report("live", explain(error.message));
  }

  #budget() {
    return { mm_processor_kwargs: { max_pixels: pixelsOf(this.detail) } };
  }

  #itemOf(frame) {
    return new Item(fileOf(frame, `The ${this.#source} at ${new Date().toLocaleTimeString()}`));
  }

  #changed() {
    page.live.hidden = !this.isOn;
    this.dispatchEvent(new Event("change"));
  }
}

export const live = new Live();

// The words of the earlier questions and their answers. A session takes no clips or documents.
function historyOf(turns) {
  const hasWords = (turn) => turn?.text.trim();
  const kept = turns.filter((turn, index) => hasWords(turn) && hasWords(turns[index ^ 1]));
  return kept.map((turn) => ({ role: turn.role, text: textOf(turn) }));
}

page.preview.addEventListener("loadeddata", () => live.connect());
// A shared window may change its size, and with it the count of tokens.
page.preview.addEventListener("resize", () => page.preview.readyState > 1 && live.connect());
connection.addEventListener("ready", () => live.connect());
