"use strict";
// Names come from users: they reach the page through textContent and fillText only.
const data = JSON.parse(document.getElementById("data").textContent);
const tip = document.getElementById("tip");
const number = (value) => value.toLocaleString("en-US");

function explainOnHover(element, explain) {
  element.addEventListener("pointermove", (event) => {
    const box = element.getBoundingClientRect();
    tip.textContent = explain(event.clientX - box.left, event.clientY - box.top, box);
    tip.hidden = !tip.textContent;
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${event.clientY + 16}px`;
  });
  element.addEventListener("pointerleave", () => (tip.hidden = true));
}

document.querySelectorAll(".chart svg").forEach((svg, chart) => {
  explainOnHover(svg, (left, _, box) => {
    const x = (left * svg.viewBox.baseVal.width) / box.width;
    for (const end of ["x1", "x2"]) svg.querySelector(".pointer").setAttribute(end, x);
    const rows = data.charts[chart].map(({ label, points }) => {
      const [, step, value] = points.reduce((a, b) => (Math.abs(b[0] - x) < Math.abs(a[0] - x) ? b : a));
      return `${label}: ${value} at step ${number(step)}`;
    });
    return rows.join("\n");
  });
});

// Blue at a quarter of an even share, red at four times, black for no tokens.
const COLOURS = Array.from({ length: 256 }, (_, code) => {
  const doublings = (code - data.even) / data.stepsPerDoubling;
  const weight = Math.min(1, Math.abs(doublings) / 2);
  const far = doublings < 0 ? [33, 102, 172] : [178, 24, 43];
  return code ? `rgb(${far.map((channel) => Math.round(243 + (channel - 243) * weight))})` : "#000";
});
const share = (code) =>
  code ? `${(2 ** ((code - data.even) / data.stepsPerDoubling)).toPrecision(2)}× an even share` : "no tokens";

// A grid with the layers down its side. Returns a function that draws it.
function heatMap(canvas, layers, columns, codeAt, columnLabel, explain) {
  const rowHeight = Math.max(4, Math.min(26, Math.floor(360 / layers.length)));
  const height = rowHeight * layers.length;
  const labelEvery = Math.ceil(13 / rowHeight);
  let gutter = 0;
  canvas.style.height = `${height + 18}px`;
  explainOnHover(canvas, (x, y, box) => {
    const column = Math.floor(((x - gutter) / (box.width - gutter)) * columns);
    const layer = Math.floor(y / rowHeight);
    const inside = column >= 0 && column < columns && layer >= 0 && layer < layers.length;
    return inside ? `${layers[layer]}, ${explain(column)}: ${share(codeAt(layer, column))}` : "";
  });
  return () => {
    const width = canvas.clientWidth;
    canvas.width = width * devicePixelRatio;
    canvas.height = (height + 18) * devicePixelRatio;
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px system-ui, sans-serif";
    pen.textBaseline = "middle";
    gutter = Math.min(width / 3, Math.max(...layers.map((name) => pen.measureText(name).width)) + 8);
    const left = (column) => Math.round(gutter + (column * (width - gutter)) / columns);
    const gap = rowHeight > 8 && (width - gutter) / columns > 12 ? 1 : 0;
    layers.forEach((name, layer) => {
      pen.fillStyle = "#59636e";
      if (layer % labelEvery === 0) pen.fillText(name, 0, Math.max(6, (layer + 0.5) * rowHeight), gutter - 4);
      for (let column = 0; column < columns; column++) {
        pen.fillStyle = COLOURS[codeAt(layer, column)];
        pen.fillRect(left(column), layer * rowHeight, Math.max(1, left(column + 1) - left(column) - gap), rowHeight - gap);
      }
    });
    pen.fillStyle = "#59636e";
    for (let column = 0, every = Math.ceil(columns / 8); column < columns; column += every) {
      const label = columnLabel(column);
      const size = pen.measureText(label).width;
      pen.fillText(label, Math.min(width - size, (left(column) + left(column + 1) - size) / 2), height + 10);
    }
  };
}

document.querySelectorAll(".load").forEach((section, run) => {
  const { layers, experts, frames, cells } = data.maps[run];
  const bytes = atob(cells);
  const code = (frame, layer, expert) => bytes.charCodeAt((frame * layers.length + layer) * experts + expert);
  const busiest = (layer, frame) => {
    let most = 0;
    for (let expert = 0; expert < experts; expert++) most = Math.max(most, code(frame, layer, expert));
    return most;
  };
  const steps = (frame) => {
    const [first, last] = frames[frame];
    return first === last ? `step ${number(last)}` : `steps ${number(first)} to ${number(last)}`;
  };
  const slider = section.querySelector("input");
  slider.max = frames.length - 1;
  slider.value = slider.max;

  const drawExperts = heatMap(
    section.querySelector(".by-expert"), layers, experts,
    (layer, expert) => code(slider.valueAsNumber, layer, expert), String, (expert) => `expert ${expert}`,
  );
  const drawSteps = heatMap(
    section.querySelector(".by-step"), layers, frames.length, busiest, (frame) => number(frames[frame][0]), steps,
  );
  const showFrame = () => {
    section.querySelector("output").textContent = steps(slider.valueAsNumber);
    drawExperts();
  };
  const draw = () => {
    showFrame();
    drawSteps();
  };
  slider.addEventListener("input", showFrame);
  addEventListener("resize", draw);
  draw();

  const scale = section.querySelector(".scale");
  [scale.width, scale.height] = [4 * data.stepsPerDoubling + 1, 1];
  const pen = scale.getContext("2d");
  for (let x = 0; x < scale.width; x++) {
    pen.fillStyle = COLOURS[data.even - 2 * data.stepsPerDoubling + x];
    pen.fillRect(x, 0, 1, 1);
  }
});
