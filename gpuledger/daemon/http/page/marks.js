// Chips, legend keys, names, buttons and notices, which every part of the page uses.

import { html } from "./dom.js";

/** A state, verdict or severity, in its colour. */
export const chip = (state, words = state) => html("span", `chip is-${state}`, words);

export const key = (colour, ...words) =>
  html("span", "key", html("i", `swatch ${colour}`), html("span", "", words));

/** A tenant's name. If it must wrap, it does so after its punctuation. */
export const name = (text) =>
  html(
    "b",
    "name",
    text.split(/(?<=[/:_@])/).map((part, index) => [index > 0 && html("wbr", ""), part]),
  );

/** One of the daemon's sentences, in which a command is between backticks. */
export const prose = (text) =>
  html(
    "p",
    "",
    text.split(/`(.+?)`/).map((part, index) => (index % 2 ? html("code", "", part) : part)),
  );

/** A button that changes its panel's choices, as in {rows: 50}. */
export const choose = (change, attributes, ...words) =>
  html("button", { ...attributes, "data-choose": JSON.stringify(change) }, words);

export const notice = (severity, lead, words) =>
  html("p", `notice is-${severity}`, html("b", "", lead), " ", words);

/** Join the parts that are present with dots. */
export const dotted = (...parts) =>
  parts.filter(Boolean).map((part, index) => [index > 0 && " · ", part]);
