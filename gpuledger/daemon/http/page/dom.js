// Builds elements, and patches the page to match them. Strings become text nodes, never markup.

const SVG = "http://www.w3.org/2000/svg";

export const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS(SVG, tag), attributes, children);

/** `attributes` is an object, or just the class. Empty children are left out. */
function fill(element, attributes, children) {
  const named = typeof attributes === "string" ? { class: attributes } : attributes;
  for (const [name, value] of Object.entries(named)) {
    if (value !== "") element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter(Boolean).map(plain));
  return element;
}

/** Spell out control and direction characters, with which a name could reverse its sentence. */
const plain = (child) =>
  child.replace?.(/[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu, (character) => {
    const code = character.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  }) ?? child;

/** Give `target` these children. Unchanged nodes are kept, so selection and focus survive. */
export function show(target, ...children) {
  patch(target, html("div", "", children));
}

function patch(target, wanted) {
  const fresh = [...wanted.childNodes];
  while (target.childNodes.length > fresh.length) target.lastChild.remove();
  fresh.forEach((node, index) => {
    const old = target.childNodes[index];
    if (!old) target.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old.nodeName !== node.nodeName || !(node instanceof Element)) old.replaceWith(node);
    else {
      for (const name of old.getAttributeNames()) {
        if (!node.hasAttribute(name)) old.removeAttribute(name);
      }
      for (const { name, value } of node.attributes) old.setAttribute(name, value);
      patch(old, node);
    }
  });
}
