// DOM helpers. Elements are never parsed from markup, so user text cannot inject HTML.

export const getElement = (id) => document.getElementById(id);

export const isTextInput = (node) => Boolean(node?.matches("input:not([type=checkbox], [type=range], [type=file])"));

export function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const createSvgElement = (tag, attributes) =>
  setAttributes(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes);

export function setAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

/** Reconcile the children of `parent` with `items` by `item.id`. Reusing a node preserves focus and an active drag. */
export function syncChildren(parent, items, create, update) {
  const existingNodes = new Map([...parent.children].map((node) => [node.itemId, node]));
  for (const [id, node] of existingNodes) if (!items.some((item) => item.id === id)) node.remove();
  items.forEach((item, index) => {
    const node = existingNodes.get(item.id) ?? Object.assign(create(item), { itemId: item.id });
    if (parent.children[index] !== node) parent.insertBefore(node, parent.children[index] ?? null);
    update(node, item, index);
  });
}

export function downloadFile(href, fileName) {
  createElement("a", { href, download: fileName }).click();
}
