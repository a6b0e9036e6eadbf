"use strict";
// Canvases, and only what is in view, so that ten thousand nodes stay quick.

const { summary, sides } = JSON.parse(document.getElementById("contents").textContent);
const COLOURS = {
  compute: "#a9c8ee", collective: "#f6b85a", exposed: "#e2574c", input: "#b9e0b4", view: "#e9edf1",
  memory: "#c9bde6", line: "#aab4c0", text: "#1d2530",
};
const tip = document.getElementById("tip");

const time = (us) => (us < 1e4 ? `${+us.toPrecision(4)} µs` : `${+(us / 1e3).toPrecision(5)} ms`);
const bytes = (n) => {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(n, 1)) / 10));
  return `${+(n / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB"][power]}`;
};
const describe = (node) => [`${node.name} = ${node.op}`, node.type, node.source ?? []].flat().join("\n");

// A captioned canvas. `view` draws on it and answers the pointer.
function panel(parent, caption, view) {
  const figure = document.getElementById(parent).appendChild(document.createElement("figure"));
  figure.appendChild(document.createElement("figcaption")).textContent = caption;
  const canvas = figure.appendChild(document.createElement("canvas"));
  const redraw = () => {
    const { clientWidth: width, clientHeight: height } = canvas;
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: "12px system-ui, sans-serif", textBaseline: "middle" });
    canvas.dataset.drawn = view.draw(pen, width, height);
  };
  let dragged = 0;
  canvas.onwheel = (event) => {
    event.preventDefault();
    view.zoom(Math.exp(-event.deltaY / 300), event.offsetX, event.offsetY);
  };
  canvas.onpointerdown = () => (dragged = 0);
  canvas.onclick = (event) => dragged < 4 && view.click?.(event.offsetX, event.offsetY);
  canvas.onpointerleave = () => (tip.hidden = true);
  canvas.onpointermove = (event) => {
    if (event.buttons) {
      dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
      view.move(event.movementX, event.movementY);
    }
    tip.textContent = view.describe(event.offsetX, event.offsetY) ?? "";
    tip.hidden = !tip.textContent;
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${event.clientY + 14}px`;
  };
  addEventListener("resize", redraw);
  return { canvas, redraw };
}

function label(pen, text, x, y, width) {
  const fitting = Math.floor((width - 6) / 6.8);
  pen.fillStyle = COLOURS.text;
  if (fitting > 3) pen.fillText(text.length > fitting ? `${text.slice(0, fitting - 1)}…` : text, x + 3, y);
}

// Each node lies one row under its lowest operand, and as near as it can to the middle of them.
function place(nodes) {
  const [shown, rows] = [nodes.filter((node) => node.kind !== "number"), []];
  for (const node of shown) {
    node.parents = node.operands.map((index) => nodes[index]).filter((parent) => parent.kind !== "number");
    node.row = node.parents.reduce((row, parent) => Math.max(row, parent.row + 1), 0);
  }
  // What feeds only a late node sinks down to it.
  for (const node of shown.toReversed()) {
    node.row = node.latest ?? node.row;
    for (const parent of node.parents) parent.latest = Math.min(parent.latest ?? Infinity, node.row - 1);
  }
  for (const node of shown) (rows[node.row] ??= []).push(node);
  for (const row of rows.filter(Boolean)) {
    const wanted = ({ parents }) => parents.reduce((sum, parent) => sum + parent.column / parents.length, 0);
    const sorted = row.toSorted((a, b) => wanted(a) - wanted(b));
    let free = -Infinity;
    for (const node of sorted) free = (node.column = Math.max(free, wanted(node))) + 1;
    const drift = sorted.reduce((sum, node) => sum + (node.column - wanted(node)) / row.length, 0);
    for (const node of sorted) node.column -= drift;
  }
  return shown;
}

function graphPanel(side) {
  const [COLUMN, ROW, WIDTH, HEIGHT] = [184, 52, 168, 34];
  const nodes = place(side.nodes);
  let [left, top, scale, marked] = [0, 0, 1, null];
  const corner = (node) => [left + node.column * COLUMN * scale, top + node.row * ROW * scale];
  const { canvas, redraw } = panel("graphs", `${side.title}: ${nodes.length} nodes`, {
    draw(pen, width, height) {
      const [w, h] = [WIDTH * scale, HEIGHT * scale];
      const inView = ([x, y]) => x > -w && x < width && y > -h && y < height;
      pen.strokeStyle = COLOURS.line;
      pen.beginPath();
      for (const node of nodes) {
        for (const parent of node.parents) {
          const [from, to] = [corner(parent), corner(node)];
          if (!inView(from) && !inView(to)) continue;
          // An edge that skips rows bows out, or it would hide behind the nodes between.
          const bow = node.row - parent.row > 1 ? w * 1.2 : 0;
          pen.moveTo(from[0] + w / 2, from[1] + h);
          pen.quadraticCurveTo((from[0] + to[0] + w) / 2 + bow, (from[1] + h + to[1]) / 2, to[0] + w / 2, to[1]);
        }
      }
      pen.stroke();
      const visible = nodes.filter((node) => inView(corner(node)));
      pen.strokeStyle = COLOURS.text;
      for (const node of visible) {
        const [x, y] = corner(node);
        pen.fillStyle = COLOURS[node.kind];
        pen.fillRect(x, y, Math.max(w, 1), Math.max(h, 1));
        if (node === marked) pen.strokeRect(x, y, w, h);
        if (h > 12) label(pen, node.op, x, y + (h > 26 ? h / 2 - 7 : h / 2), w);
        if (h > 26) label(pen, node.type, x, y + h / 2 + 8, w);
      }
      return visible.length;
    },
    zoom(factor, x, y) {
      [left, top, scale] = [x - (x - left) * factor, y - (y - top) * factor, scale * factor];
      redraw();
    },
    move(x, y) {
      [left, top] = [left + x, top + y];
      redraw();
    },
    describe(x, y) {
      const under = ([a, b]) => x >= a && x <= a + WIDTH * scale && y >= b && y <= b + HEIGHT * scale;
      const node = nodes.find((node) => under(corner(node)));
      return node && describe(node);
    },
  });
  const show = (node) => {
    if (node) {
      [marked, scale] = [node, 1];
      left = (canvas.clientWidth - WIDTH) / 2 - node.column * COLUMN;
      top = Math.min(12, canvas.clientHeight / 2 - node.row * ROW);
    }
    redraw();
  };
  const find = (text) => {
    const found = nodes.filter((node) => describe(node).includes(text));
    show(found[(found.indexOf(marked) + 1) % found.length]);
  };
  return { canvas, show, find, first: nodes.find((node) => node.kind === "collective") ?? nodes[0] };
}

// Both timelines share one axis and one scale of memory, so that they compare at a glance.
const longest = Math.max(...sides.map((side) => side.end), 1);
const peak = (side) => side.memory.reduce((most, [, live]) => Math.max(most, live), 1);
const axis = { start: 0, length: longest, redraws: [] };

function timelinePanel(side, graph) {
  const [MARGIN, LANE, MEMORY_TOP, MEMORY_HEIGHT] = [84, 22, 94, 52];
  const tops = { compute: 20, collective: 44, exposed: 68 };
  const most = Math.max(...sides.map(peak));
  const perPixel = () => axis.length / (canvas.clientWidth - MARGIN - 8);
  const timeAt = (x) => axis.start + (x - MARGIN) * perPixel();
  const spanAt = (x, y) => {
    const [early, late] = [timeAt(x - 1), timeAt(x + 1)];
    return side.spans.find(({ lane, start, end }) => y >= tops[lane] && y < tops[lane] + LANE && start <= late && end >= early);
  };
  const shift = (start, length) => {
    Object.assign(axis, { start: Math.max(0, Math.min(start, longest - length)), length });
    axis.redraws.forEach((redraw) => redraw());
  };
  const caption = `${side.title}: ${time(side.end)}, at most ${bytes(peak(side))}`;
  const { canvas, redraw } = panel("timelines", caption, {
    draw(pen, width) {
      const step = perPixel();
      const pixel = (us) => Math.min(width, Math.max(MARGIN, MARGIN + (us - axis.start) / step));
      const visible = side.spans.filter(({ start, end }) => end >= axis.start && start <= axis.start + axis.length);
      for (const { lane, start, end, nodes } of visible) {
        const [x, w] = [pixel(start), pixel(end) - pixel(start)];
        pen.fillStyle = COLOURS[lane];
        pen.fillRect(x, tops[lane], w > 3 ? w - 1 : w, LANE);
        if (lane !== "exposed") label(pen, side.nodes[nodes.at(-1)].op, x, tops[lane] + LANE / 2, w);
      }
      pen.fillStyle = COLOURS.memory;
      pen.beginPath();
      side.memory.forEach(([start, live], index) => {
        const [x, h] = [pixel(start), (live / most) * MEMORY_HEIGHT];
        pen.rect(x, MEMORY_TOP + MEMORY_HEIGHT - h, pixel(side.memory[index + 1]?.[0] ?? side.end) - x, h);
      });
      pen.fill();
      for (const [lane, y] of Object.entries({ ...tops, memory: MEMORY_TOP + 16 })) label(pen, lane, 2, y + LANE / 2, MARGIN);
      const power = 10 ** Math.floor(Math.log10(axis.length / 5));
      const tick = power * [1, 2, 5, 10].find((n) => axis.length / (n * power) <= 10);
      for (let n = Math.ceil(axis.start / tick); n * tick <= axis.start + axis.length; n++) {
        label(pen, time(n * tick), pixel(n * tick), 10, 90);
        pen.fillRect(pixel(n * tick), 4, 1, 14);
      }
      return visible.length;
    },
    zoom(factor, x) {
      const length = Math.max(longest / 1e6, Math.min(longest, axis.length / factor));
      shift(timeAt(x) - ((timeAt(x) - axis.start) * length) / axis.length, length);
    },
    move: (x) => shift(axis.start - x * perPixel(), axis.length),
    click(x, y) {
      const span = spanAt(x, y);
      if (!span) return;
      graph.show(side.nodes[span.nodes[0]]);
      graph.canvas.scrollIntoView({ block: "nearest" });
    },
    describe(x, y) {
      const [span, now] = [spanAt(x, y), timeAt(x)];
      const fused = span?.nodes.length > 1 ? `\nfused with ${span.nodes.length - 1} more` : "";
      if (span) return `${describe(side.nodes[span.nodes.at(-1)])}${fused}\n${time(span.end - span.start)}`;
      const live = side.memory.findLast(([start]) => start <= now);
      return y >= MEMORY_TOP && live && now <= side.end ? bytes(live[1]) : null;
    },
  });
  axis.redraws.push(redraw);
}

document.getElementById("summary").textContent = summary;
const graphs = sides.map(graphPanel);
sides.forEach((side, index) => timelinePanel(side, graphs[index]));
axis.redraws.forEach((redraw) => redraw());
graphs.forEach((graph) => graph.show(graph.first));
document.getElementById("search").onkeydown = ({ key, target }) => {
  if (key === "Enter") graphs.forEach((graph) => graph.find(target.value));
};
