// The message that has not been sent yet: its text, its files, and the ways in which they arrive.

import { handleOutage } from "./connection.js";
import { button, element, page } from "./dom.js";
import { figureOf } from "./figure.js";
import { Item } from "./media.js";
import { reportAlso, withdraw } from "./problems.js";

const REFUSED = [400, 413];

// Fires "edit" when the user has changed it, and "change" after any change.
class Draft extends EventTarget {
  #rows = new Map(); // each item's element

  get items() {
    return [...this.#rows.keys()];
  }

  get turn() {
    return { role: "user", text: page.question.value, items: this.items };
  }

  attach(files) {
    withdraw("files");
    for (const file of files) this.#add(new Item(file));
    this.edited();
    this.upload();
    page.question.focus();
  }

  // Uploads the files that wait. One that the server refuses is removed, with the reason.
  upload(items = this.items) {
    withdraw("uploads");
    for (const item of items) item.ready().catch((error) => this.#fail(item, error));
  }

  #fail(item, error) {
    if (!this.#rows.has(item) || handleOutage(error)) return;
    const { name } = item.file;
    const message = error.message.startsWith(name) ? error.message : `${name}: ${error.message}`;
    if (!REFUSED.includes(error.status)) return reportAlso("uploads", `${message}. Send tries it again.`);
    reportAlso("files", message);
    this.#discard(item);
    this.#tell("change");
  }

  // Takes a message out, to be sent.
  take({ items }) {
    page.question.value = "";
    for (const item of items) this.#remove(item);
    this.#tell("change");
  }

  // Puts a message back, before whatever has been typed or attached since.
  putBack({ text, items }) {
    const later = this.items;
    page.question.value = [text, page.question.value].filter(Boolean).join("\n");
    for (const item of later) this.#remove(item);
    for (const item of [...items, ...later]) this.#add(item);
    this.#tell("change");
  }

  edited() {
    this.#tell("edit");
    this.#tell("change");
  }

  #tell(name) {
    fitBox();
    this.dispatchEvent(new Event(name));
  }

  #add(item) {
    const remove = button("×", `Remove ${item.file.name}`, () => {
      withdraw("files", "uploads");
      this.#discard(item);
      this.edited();
      page.question.focus();
    });
    this.#rows.set(item, element("li", "", figureOf(item), this.#pagesOf(item), remove));
    page.attached.append(this.#rows.get(item));
  }

  #pagesOf(item) {
    const input = Object.assign(element("input"), { value: item.pages, placeholder: "all" });
    input.setAttribute("aria-label", `Pages of ${item.file.name}`);
    input.title = "Such as 1-3,7";
    input.addEventListener("input", () => {
      item.pages = input.value;
      this.edited();
    });
    const label = element("label", "pages", "Pages", input);
    const show = () => (label.hidden = !(item.description?.pages > 1));
    item.addEventListener("change", show);
    show();
    return label;
  }

  #remove(item) {
    this.#rows.get(item).remove();
    this.#rows.delete(item);
  }

  #discard(item) {
    this.#remove(item);
    item.release();
  }
}

export const draft = new Draft();

// The box grows with its text, up to the limit in the style sheet.
function fitBox() {
  const [box, { scrollTop }] = [page.question, page.scroller];
  box.style.height = "auto";
  if (box.value) box.style.height = `${box.scrollHeight}px`;
  page.scroller.scrollTop = scrollTop;
}

addEventListener("resize", fitBox);
page.question.addEventListener("input", () => draft.edited());
page.attach.addEventListener("click", () => page.files.click());
page.files.addEventListener("change", () => {
  draft.attach([...page.files.files]);
  page.files.value = "";
});

addEventListener("paste", (event) => {
  const [files, text] = [[...event.clipboardData.files], event.clipboardData.getData("text/plain")];
  if (!files.length || event.target === page.key) return;
  event.preventDefault();
  const box = page.question;
  // A file manager gives the names of the files as the text.
  const isName = (line) => files.some(({ name }) => line.split(/[/\\]/).at(-1) === name);
  if (!text.split(/[\r\n]+/).filter(Boolean).every(isName)) {
    box.setRangeText(text, box.selectionStart, box.selectionEnd, "end");
  }
  draft.attach(files);
});

const hasFiles = (transfer) => transfer.types.includes("Files");
addEventListener("dragover", (event) => {
  if (!hasFiles(event.dataTransfer)) return;
  event.preventDefault();
  document.body.classList.add("dragging");
});
addEventListener("dragleave", (event) => event.relatedTarget || document.body.classList.remove("dragging"));
addEventListener("drop", (event) => {
  document.body.classList.remove("dragging");
  if (!hasFiles(event.dataTransfer)) return;
  event.preventDefault();
  draft.attach([...event.dataTransfer.files]);
});
