"use strict";
const views = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const LEVELS = ["Tensor", "Tile", "Block"];
let view, chosen = 0, level = "Tile", order = 0, rows = [], charts = [];

function element(tag, text, onclick) {
  return Object.assign(document.createElement(tag), { textContent: text, onclick });
}

function bytes(count) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  return power ? `${(count / 1024 ** power).toFixed(1)} ${["KiB", "MiB", "GiB"][power - 1]}` : `${count} bytes`;
}

const launches = () => view.report.launches;
const measured = (number) => view.profile?.launches[number];
const kernelOf = (number) => measured(number)?.kernel ?? launches()[number].kernel;
const timeOf = (number) => (view.profile ? measured(number)?.microseconds : launches()[number].microseconds);
const named = (number) => `${number} ${kernelOf(number)} ${launches()[number].nodes[0] ?? ""}`;

// The kind of group sets the hue, and its structure shifts it a little.
function colour(number) {
  const [kind, digest] = launches()[number].group.split("_"), shift = parseInt(digest.slice(0, 4), 16);
  const hue = { contract: 212, attention: 22, generic: 140 }[kind] ?? 290;
  return `hsl(${hue + (shift % 41) - 20} 60% ${48 + (shift % 23)}%)`;
}

// Boxes along an axis that zooms and pans. A box is {from, to, top, height, launch, label, tip}; only those in sight are drawn.
function chart(canvas, { height, extent, boxes, window = extent, margin = 0, decorate }) {
  let left = 0, span = Math.min(window, extent), dragged = null;
  const scale = () => (canvas.clientWidth - margin) / span;
  const x = (position) => margin + (position - left) * scale();
  function draw() {
    canvas.style.height = `${height}px`;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const pen = canvas.getContext("2d"), factor = scale();
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px system-ui, sans-serif";
    pen.textBaseline = "middle";
    for (const box of boxes) {
      if (box.to < left || box.from > left + span) continue;
      const start = margin + (box.from - left) * factor, width = Math.max(0.6, (box.to - box.from) * factor);
      pen.fillStyle = box.launch === chosen ? "#d6204b" : box.colour ??= colour(box.launch);
      pen.fillRect(start, box.top, width > 4 ? width - 0.5 : width, box.height);
      if (!box.label || width < 24 || box.height < 12) continue;
      pen.fillStyle = "#fff";
      pen.fillText(box.label.slice(0, (width - 4) / 6), start + 3, box.top + box.height / 2);
    }
    decorate?.(pen, x, left, span);
  }
  function move(from, width) {
    span = Math.min(extent, Math.max(width, extent / 1e5));
    left = Math.max(0, Math.min(from, extent - span));
    draw();
  }
  const at = (event) => left + (event.offsetX - margin) / scale();
  const under = (event) => {
    const position = at(event), slack = 1 / scale(), y = event.offsetY;
    return boxes.findLast((b) => b.from - slack <= position && position <= b.to + slack && b.top <= y && y <= b.top + b.height);
  };
  canvas.onwheel = (event) => {
    event.preventDefault();
    const factor = Math.exp(event.deltaY / 400);
    move(at(event) - (at(event) - left) * factor, span * factor);
  };
  canvas.onpointerdown = (event) => (dragged = { x: event.clientX, left });
  canvas.onpointerleave = () => ((dragged = null), (byId("tip").hidden = true));
  canvas.onpointerup = (event) => {
    if (dragged && Math.abs(event.clientX - dragged.x) < 4 && under(event)) choose(under(event).launch);
    dragged = null;
  };
  canvas.onpointermove = (event) => {
    if (dragged) return move(dragged.left - (event.clientX - dragged.x) / scale(), span);
    const box = under(event), tip = byId("tip");
    tip.hidden = !box;
    if (box) tip.textContent = box.tip?.() ?? named(box.launch);
    tip.style.left = `${Math.min(event.clientX + 12, innerWidth - 300)}px`;
    tip.style.top = `${event.clientY + 14}px`;
  };
  return function showChosen() {
    const box = boxes.find((each) => each.launch === chosen);
    move(box && (box.to < left || box.from > left + span) ? box.from - span / 2 : left, span);
  };
}

function laneChart({ lanes, tasks }) {
  const pitch = Math.max(1, Math.min(20, Math.floor(280 / lanes.length))), margin = 116, boxes = [];
  let extent = 1;
  for (let i = 0; i < tasks.length; i += 4) {
    const [launch, lane, from, to] = tasks.slice(i, i + 4);
    const tip = () => `${named(launch)}: ${((to - from) / 1e3).toFixed(2)} us on ${lanes[lane]}`;
    boxes.push({ from, to, top: 16 + lane * pitch, height: pitch > 3 ? pitch - 1 : pitch, launch, tip });
    extent = Math.max(extent, to);
  }
  const height = 18 + pitch * lanes.length;
  function decorate(pen, x, left, span) {
    pen.clearRect(0, 0, margin, height);
    pen.fillStyle = "#5b6675";
    lanes.forEach((name, lane) => lane % Math.ceil(14 / pitch) || pen.fillText(name, 4, 16 + (lane + 0.5) * pitch));
    const step = 10 ** Math.floor(Math.log10(span / 2)) * (span / 10 ** Math.floor(Math.log10(span / 2)) > 10 ? 2 : 1);
    for (let tick = Math.ceil(left / step) * step; tick < left + span; tick += step) pen.fillText(`| ${tick / 1e3} us`, x(tick) - 1, 8);
  }
  return chart(byId("lanes"), { height, extent, boxes, margin, decorate });
}

// Launches stand in a line. An arc above it joins each to those that it reads from.
function graphChart() {
  const top = 54;
  const boxes = launches().map((each, launch) => ({ from: launch + 0.08, to: launch + 0.92, top, height: 24, launch, label: each.template.split("_").pop() }));
  function decorate(pen, x, left, span) {
    launches().forEach((each, to) => each.not_fused.forEach(({ launch: from }) => {
      if (to + 1 < left || from > left + span || (span > 300 && to !== chosen && from !== chosen)) return;
      const rise = top - Math.min(70, 14 * Math.log2(1 + to - from));
      pen.strokeStyle = to === chosen || from === chosen ? "#d6204b" : "#8b95a3";
      pen.beginPath();
      pen.moveTo(x(from + 0.65), top);
      pen.bezierCurveTo(x(from + 0.65), rise, x(to + 0.35), rise, x(to + 0.35), top);
      pen.stroke();
    }));
  }
  return chart(byId("graph"), { height: 84, extent: Math.max(1, boxes.length), boxes, window: 24, decorate });
}

function arenaChart() {
  const size = view.report.arena.reduce((most, each) => Math.max(most, each.offset + each.bytes), 0), height = 90;
  byId("arena-size").textContent = `${bytes(size)} at the typical shape; each tensor's bytes, from the launch that writes it to the last that reads it`;
  const boxes = view.report.arena.map((each) => ({
    from: each.first, to: each.last + 1, launch: each.first, label: each.name.split("/").pop(),
    top: (each.offset / size) * height, height: Math.max(1, (each.bytes / size) * height - 1),
    tip: () => `${each.name}: ${bytes(each.bytes)} at ${each.offset}`,
  }));
  return chart(byId("arena"), { height, extent: Math.max(1, launches().length), boxes });
}

function columns() {
  return [
    ["#", (n) => n],
    [view.profile ? "us" : "us, modelled", (n) => timeOf(n) ?? 0, (n) => timeOf(n)?.toFixed(1) ?? "-"],
    ...(view.profile ? [["of limit", (n) => measured(n)?.share ?? "-"]] : []),
    ["kernel", kernelOf],
    ["first node", (n) => launches()[n].nodes[0] ?? ""],
  ];
}

function listLaunches() {
  const wanted = byId("filter").value.toLowerCase(), key = columns()[order][1], direction = order === 1 ? -1 : 1;
  const matches = (n) => [launches()[n].group, kernelOf(n), ...launches()[n].nodes].some((text) => text.toLowerCase().includes(wanted));
  const shown = [...launches().keys()].filter(matches).sort((a, b) => direction * ((key(a) > key(b)) - (key(a) < key(b))));
  byId("rows").replaceChildren(...shown.map((number) => rows[number]));
}

function choose(number) {
  rows[chosen]?.classList.remove("chosen");
  const launch = launches()[(chosen = number)];
  charts.forEach((showChosen) => showChosen());
  if (!launch) return;
  rows[number].classList.add("chosen");
  const row = rows[number], scroller = byId("scroller");
  if (row.offsetTop < scroller.scrollTop + 24 || row.offsetTop > scroller.scrollTop + scroller.clientHeight) scroller.scrollTop = row.offsetTop - 80;
  const kernel = kernelOf(number), onChip = Object.entries(launch.on_chip_bytes).map(([name, count]) => `${bytes(count)} of ${name}`);
  const facts = [
    ["group", launch.group + (launch.members > 1 ? `, ${launch.members} side by side` : "")],
    ["nodes", launch.nodes.join(", ")],
    ["template", `${launch.template} ${launch.tiles}`],
    ...launch.other_shapes.map((each) => ["other shapes", each]),
    ["precision", launch.precision],
    ...(launch.kept_wide ?? []).map((each) => ["kept wide", `${each.tensors.join(", ")}: ${each.reason}`]),
    ...(launch.checked ?? []).map((each) => ["checked", each]),
    ["on chip", onChip.join(", ") || "registers only"],
    ...(launch.warning ? [["warning", launch.warning]] : []),
    ...(launch.chained_with?.length ? [["chained with", launch.chained_with.join(", ")]] : []),
    ...(launch.is_posted ? [["result", "posted to its readers"]] : []),
    ...launch.not_fused.map((each) => ["not fused", `with ${each.launch}: ${each.reason}`]),
  ];
  byId("facts").replaceChildren(...facts.flatMap(([name, text]) => [element("dt", name), element("dd", text)]));
  byId("levels").replaceChildren(...LEVELS.map((name) => element("button", `${name} IR`, () => ((level = name), choose(chosen)))));
  byId("levels").children[LEVELS.indexOf(level)].className = "chosen";
  // A kernel that only runs within another has a suffix.
  const own = (named) => Object.keys(named).sort().find((name) => name.startsWith(kernel));
  byId("level").textContent = level === "Block" ? view.report.blocks[own(view.report.blocks)] : view.report.groups[launch.group]?.[level.toLowerCase()];
  const file = own(view.sources);
  byId("file").textContent = file;
  byId("source").textContent = view.sources[file];
}

function open(position) {
  view = views[position];
  order = view.profile ? 1 : 0;
  byId("summary").textContent = view.summary;
  byId("timeline").hidden = !view.profile;
  byId("method").textContent = view.profile?.method;
  const shown = columns();
  byId("heads").replaceChildren(...shown.map(([name], column) => element("th", name, () => ((order = column), listLaunches()))));
  rows = launches().map((_, number) => {
    const row = element("tr", "", () => choose(number));
    row.append(...shown.map(([, key, text = key]) => element("td", text(number))));
    return row;
  });
  listLaunches();
  charts = [graphChart(), arenaChart(), ...(view.profile ? [laneChart(view.profile)] : [])];
  choose(Math.max(0, rows.indexOf(byId("rows").firstChild)));
}

byId("view").append(...views.map((each) => element("option", each.title)));
byId("view").onchange = (event) => open(event.target.selectedIndex);
byId("filter").oninput = listLaunches;
onresize = () => choose(chosen);
open(0);
