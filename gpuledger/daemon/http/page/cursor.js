// Moves the charts' cursor with a mouse, a finger or the keyboard.

const STEPS = 50; // presses of an arrow key that cross the chart

/**
 * Follow the input on the charts under `root`. `viewOf` gives a chart's view, and `changed` is
 * called with each GPU whose cursor has moved. Returns a function that gives a GPU's cursor.
 */
export function trackCursor(root, viewOf, changed) {
  let cursor = null; // {uuid, at}

  function move(view, at) {
    const before = cursor?.uuid;
    cursor = view && { uuid: view.gpu.uuid, at: Math.min(view.to, Math.max(view.from, at)) };
    new Set([before, cursor?.uuid].filter(Boolean)).forEach(changed);
  }

  function on(type, handle) {
    root.addEventListener(type, (event) => {
      const chart = event.target.closest(".chart");
      if (chart) handle(event, chart, viewOf(chart));
    });
  }

  function point(event, chart, view) {
    const { left, width } = chart.getBoundingClientRect();
    move(view, view.from + ((event.clientX - left) / width) * (view.to - view.from));
  }

  on("pointermove", point);
  on("pointerdown", (event, chart, view) => {
    point(event, chart, view);
    chart.focus({ preventScroll: true, focusVisible: false }); // so that a tap elsewhere closes the readout
  });
  on("pointerout", (event, chart) => {
    if (event.pointerType === "mouse" && !chart.contains(event.relatedTarget)) move(null);
  });
  on("focusin", (_event, _chart, view) => cursor?.uuid === view.gpu.uuid || move(view, view.to));
  on("focusout", (_event, _chart, view) => cursor?.uuid === view.gpu.uuid && move(null));
  on("keydown", (event, _chart, view) => {
    if (event.key === "Escape") return move(null);
    const at = target(event.key, cursor?.uuid === view.gpu.uuid ? cursor.at : view.to, view);
    if (at === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    move(view, at);
  });
  return (uuid) => (cursor?.uuid === uuid ? cursor.at : null);
}

/** Where a key takes the cursor. An arrow key never steps over an event. */
function target(key, at, { marks, from, to }) {
  const times = marks.map((event) => event.at);
  const earlier = times.reduce((best, time) => (time < at ? Math.max(best, time) : best), from);
  const later = times.reduce((best, time) => (time > at ? Math.min(best, time) : best), to);
  const step = (to - from) / STEPS;
  return {
    ArrowLeft: Math.max(at - step, earlier),
    ArrowRight: Math.min(at + step, later),
    PageUp: earlier,
    PageDown: later,
    Home: from,
    End: to,
  }[key];
}
