// Chips, legend keys and notices, which every part of the page uses.

import { html } from "./dom.js";

/** A state, verdict or severity, in its colour. */
export const chip = (word) => html("span", `chip is-${word}`, word);

export const key = (colour, ...words) => html("span", "", html("i", `swatch ${colour}`), words);

export const notice = (severity, lead, words) =>
  html("p", `notice is-${severity}`, html("b", "", lead), " ", words);
