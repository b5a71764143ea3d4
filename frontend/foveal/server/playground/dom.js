// Small helpers for elements. A string always becomes a text node, so nobody's text is ever markup.

// The elements of index.html, by id.
export const page = Object.fromEntries([...document.querySelectorAll("[id]")].map((each) => [each.id, each]));

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// Appends any number of children. A call can take only so many arguments.
export function filled(parent, children) {
  for (const child of children) parent.append(child);
  return parent;
}

// Replaces only the children that differ, so that a selection lasts and an alert is not read out again.
export function update(parent, children) {
  const present = [...parent.childNodes];
  children.forEach((child, index) => {
    if (!present[index]) parent.append(child);
    else if (!present[index].isEqualNode(child)) present[index].replaceWith(child);
  });
  for (const extra of present.slice(children.length)) extra.remove();
}

export function button(text, label, onClick) {
  const made = element("button", "", text);
  made.type = "button";
  made.setAttribute("aria-label", label);
  made.addEventListener("click", onClick);
  return made;
}

export const number = (value) => value.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
