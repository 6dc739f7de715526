// Build and update elements. A string child is always a text node, so nothing from the fleet is ever read as markup.

const given = new WeakMap();

/** el("td", { class: "num", onclick }, "text", node, [more]). Null, undefined and false are left out. */
export function el(tag, props, ...children) {
  return fill(document.createElement(tag), props, children);
}

export function svg(tag, props, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), props, children);
}

/** Make `parent` hold `children`, keeping the nodes that are there, and so focus, selection and scrolling.
 * A node with a `key` only ever stands for that key: a button under the pointer never turns into another row's. */
export function patch(parent, ...children) {
  const wanted = nodes(children);
  const spare = [...parent.childNodes];
  const kept = wanted.map((node) => {
    const index = spare.findIndex((old) => old.nodeName === node.nodeName && keyOf(old) === keyOf(node));
    return index < 0 ? node : update(spare.splice(index, 1)[0], node);
  });
  for (const old of spare) old.remove();
  kept.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

function update(old, node) {
  if (old instanceof Text) {
    if (old.data !== node.data) old.data = node.data;
  } else {
    setProps(old, given.get(node));
    // An option that was first in its new list arrives selected, and would replace the operator's choice.
    const chosen = old.selectedOptions?.[0];
    patch(old, [...node.childNodes]);
    if (chosen && !chosen.selected) chosen.selected = true;
  }
  return old;
}

function fill(node, props, children) {
  setProps(node, props ?? {});
  node.append(...nodes(children));
  return node;
}

function setProps(node, props) {
  const before = given.get(node) ?? {};
  for (const name of Object.keys({ ...before, ...props })) {
    const value = props[name];
    if (name === "key" || value === before[name]) continue;
    if (name.startsWith("on")) node[name] = value;
    else if (absent(value)) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : value);
  }
  given.set(node, props);
}

const absent = (value) => value == null || value === false;
const keyOf = (node) => given.get(node)?.key;

function nodes(children) {
  const present = children.flat(Infinity).filter((child) => !absent(child));
  return present.map((child) => (child instanceof Node ? child : new Text(child)));
}
