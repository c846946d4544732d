// Everything on the page is built from elements and text nodes, never from
// markup, so a name or a label cannot become anything but text.

const $ = (selector) => document.querySelector(selector);
const svgTags = new Set(["svg", "path", "line", "text"]);

// h("td.left", {title: "x"}, "text", child) makes an element.
function h(name, ...parts) {
  const [tag, ...classes] = name.split(".");
  const el = svgTags.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const c of classes) if (c) el.classList.add(c);
  for (const part of parts.flat(Infinity)) {
    if (part === null || part === undefined || part === false || part === "") continue;
    if (part instanceof Node || typeof part !== "object") el.append(part);
    else for (const [key, value] of Object.entries(part)) setAttribute(el, key, value);
  }
  return el;
}

// The page's policy allows styles only through the style object.
function setAttribute(el, key, value) {
  if (key === "style") el.style.cssText = value;
  else el.setAttribute(key, value);
}

// show changes only what differs, so focus, a selection and a click that has
// begun all outlast a refresh.
function show(target, ...children) {
  morphChildren(target, h("div", ...children));
}

// An element with a key is only ever reused for the same key, so a control
// cannot come to mean something else. The others are matched in order.
const keyed = (...parts) => ({ "data-key": JSON.stringify(parts) });
const identity = (node) => node.nodeName + (node.dataset?.key ?? "");

function morphChildren(parent, fresh) {
  const spare = Map.groupBy(parent.childNodes, identity);
  const wanted = [...fresh.childNodes].map((node) => morph(spare.get(identity(node))?.shift(), node));
  for (const node of [...spare.values()].flat()) node.remove();
  wanted.forEach((node, i) => {
    // Moving an element would take its focus, so the others move around it.
    if (node.contains(document.activeElement)) while (parent.childNodes[i] !== node) parent.append(parent.childNodes[i]);
    else if (parent.childNodes[i] !== node) parent.insertBefore(node, parent.childNodes[i] ?? null);
  });
}

function morph(current, node) {
  if (!current) return node;
  if (node instanceof Text) {
    if (current.data !== node.data) current.data = node.data;
    return current;
  }
  for (const key of current.getAttributeNames()) if (!node.hasAttribute(key)) current.removeAttribute(key);
  for (const { name, value } of node.attributes) if (current.getAttribute(name) !== value) setAttribute(current, name, value);
  morphChildren(current, node);
  return current;
}

const tone = (color) => ({ style: `--tone: var(--${color})` });
const sum = (counts) => Object.values(counts).reduce((a, b) => a + b, 0);
const words = (name) => name.replaceAll("_", " ");
const clock = (time) => new Date(time).toLocaleTimeString([], { hour12: false });

function number(n) {
  if (n >= 1e4) return `${+(n / 1e3).toPrecision(3)}k`;
  return n.toLocaleString("en", { maximumFractionDigits: n < 10 ? 1 : 0 });
}

function duration(seconds) {
  if (!seconds) return "0 ms";
  if (seconds < 0.0001) return "<0.1 ms";
  if (seconds < 0.9995) return `${number(seconds * 1000)} ms`;
  if (seconds < 120) return `${number(seconds)} s`;
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}

function countdown(seconds) {
  const s = Math.max(0, Math.ceil(seconds)), two = (n) => String(n).padStart(2, "0");
  const minutes = Math.floor(s / 60) % 60;
  return `${s >= 3600 ? `${Math.floor(s / 3600)}:${two(minutes)}` : minutes}:${two(s % 60)}`;
}
