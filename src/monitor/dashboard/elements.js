// Text as elements. Nothing here or elsewhere parses markup, so names and errors stay text.

import { percent } from "./text.js";

export const part = (id) => document.getElementById(id);
export const say = (id, text) => fill(part(id), [new Text(text)]);
export const badge = (state, text = state) => element("span", `badge ${state}`, text);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function withData(made, data) {
  Object.assign(made.dataset, data);
  return made;
}

export function meter(share) {
  const filled = element("span");
  filled.style.width = percent(Math.min(1, share || 0));
  return element("span", "meter", filled);
}

export function showFacts(id, facts) {
  const fact = ([name, ...value]) => element("div", "", element("dt", "", name), element("dd", "", ...value));
  fill(part(id), facts.map(fact));
}

// Changes what is there, so that focus, selected text and a click under way survive a refresh. A child with `data-key`
// takes over the element that has the same key, wherever that is.
export function fill(parent, children) {
  const keyed = new Map([...parent.children].map((old) => [old.dataset.key, old]));
  children.forEach((child, at) => {
    const [key, here] = [child.dataset?.key, parent.childNodes[at]];
    const old = key == null ? here : keyed.get(key);
    const fits = old?.nodeName === child.nodeName && old.dataset?.key === key;
    if (fits) update(old, child);
    if (!fits || old !== here) parent.insertBefore(fits ? old : child, here ?? null);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function update(old, wanted) {
  if (old.isEqualNode(wanted)) return;
  if (old.nodeType === Node.TEXT_NODE) return void (old.data = wanted.data);
  old.getAttributeNames().filter((name) => !wanted.hasAttribute(name)).forEach((name) => old.removeAttribute(name));
  for (const { name, value } of wanted.attributes) {
    // The page's policy refuses `style` as an attribute.
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  fill(old, [...wanted.childNodes]);
}
