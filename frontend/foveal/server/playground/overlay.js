// The tiles over the live preview, and the line under it.

import { counted, page } from "./dom.js";

export function showStatus(text) {
  page.watching.textContent = text;
}

export function clearTiles() {
  page.tiles.replaceChildren();
}

export function showUnchanged() {
  for (const tile of page.tiles.children) tile.classList.remove("changed");
  showStatus("Nothing changed, so nothing was encoded.");
}

// `event` is a frame's `conversation.item.done`.
export function showTiles({ frames, prompt_tokens_details: details }) {
  const tiles = frames?.[0]?.tiles ?? [];
  const { videoWidth: width, videoHeight: height } = page.preview;
  page.tiles.setAttribute("viewBox", `0 0 ${width} ${height}`); // so that it is fitted as the video is
  page.tiles.replaceChildren(...tiles.map((tile) => rectangleOf(tile, width, height)));
  const changed = tiles.filter((tile) => tile.changed).length;
  const seen = tiles.length > 1 ? `${changed} of ${tiles.length} tiles` : "the whole frame";
  const encoded = details?.encoded_tokens ?? null;
  showStatus(`Looked at ${seen}${encoded === null ? "" : `, and encoded ${counted(encoded, "token")}`}.`);
}

// A tile of the whole picture is only outlined, since it would hide which of the others changed.
function rectangleOf({ box: [left, top, right, bottom], changed }, width, height) {
  const rectangle = document.createElementNS(page.tiles.namespaceURI, "rect");
  const [x, y] = [left * width, top * height];
  const sides = { x, y, width: right * width - x, height: bottom * height - y };
  for (const [name, value] of Object.entries(sides)) rectangle.setAttribute(name, value);
  rectangle.classList.toggle("changed", changed);
  rectangle.classList.toggle("whole", (right - left) * (bottom - top) > 0.99);
  return rectangle;
}
