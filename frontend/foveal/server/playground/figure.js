// A file as the page shows it: the server's thumbnails, and what the model gets of it.

import { counted, element, number, update } from "./dom.js";

export function figureOf(item) {
  const [pictures, about] = [element("div", "pictures"), element("span", "about")];
  const name = Object.assign(element("span", "name", item.file.name), { title: item.file.name });
  const figure = element("figure", "", pictures, element("figcaption", "", name, about));
  const show = () => {
    const { kind = "", thumbnails = [] } = item.description ?? {};
    figure.className = kind;
    update(pictures, thumbnails.map((src) => Object.assign(element("img"), { src, alt: "" })));
    about.textContent = aboutOf(item);
  };
  item.addEventListener("change", show);
  show();
  return figure;
}

// A player for a clip or a sound. It stays hidden unless the browser can play the file.
export function playerOf(item) {
  const holder = element("div");
  const show = () => {
    const kind = item.description?.kind;
    if (holder.firstChild || !["video", "audio"].includes(kind)) return;
    const player = Object.assign(element(kind), { controls: true, hidden: true, preload: "metadata" });
    player.addEventListener("loadedmetadata", () => (player.hidden = player.videoWidth === 0));
    player.src = item.url();
    holder.append(player);
  };
  item.addEventListener("change", show);
  show();
  return holder;
}

function aboutOf({ description, isUploading, tokens }) {
  if (!description) return isUploading ? "uploading…" : "not uploaded yet";
  const { kind, width, height, seconds, pages, frames } = description;
  const { chosen_pages: chosen, sampled_frames: sampled } = description;
  const share = (some, all, noun) => (some < all ? `${number(some)} of ` : "") + counted(all, noun);
  const facts = [
    width && `${width} × ${height}`,
    seconds && `${seconds.toFixed(1)} s`,
    sampled && share(sampled, frames ?? sampled, "frame"),
    kind === "document" && (pages ? share(chosen, pages, "page") : "text"),
    tokens && counted(tokens, "token"),
  ];
  return facts.filter(Boolean).join(", ");
}
