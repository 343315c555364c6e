"use strict";
const content = JSON.parse(document.getElementById("content").textContent);
const { nodes, report } = content;
const results = report ? report.results : [];
const depthOf = new Map(nodes.map((node, depth) => [node.name, depth]));
const SEVERITY = ["unjudged", "passed", "inconclusive", "failed"];
// One colour for each digit of an error map. From the seventh on, an element is over its limit.
const MAP_COLOURS = ["#ffffff", "#e8f4ec", "#cde8d7", "#a9d8bb", "#7cc299", "#e9d46a", "#f29c4b", "#e5603a", "#c62828", "#7a1020"];
const view = { result: results.find((result) => result.status !== "passed") || results[0], node: null, open: new Set() };

for (const result of results) {
  result.byNode = nodes.map(() => []);
  for (const finding of result.nodes) result.byNode[depthOf.get(finding.node)].push(finding);
  // A finding whose cause is earlier in its span is shown at that node too.
  result.shownAt = result.byNode.map((findings) => [...findings]);
  for (const finding of result.nodes) {
    if (finding.cause_node && finding.cause_node !== finding.node) result.shownAt[depthOf.get(finding.cause_node)].push(finding);
  }
  result.statuses = result.shownAt.map((findings) => worst(findings.map((finding) => finding.status)));
}

function worst(statuses) {
  return statuses.reduce((a, b) => (SEVERITY.indexOf(b) > SEVERITY.indexOf(a) ? b : a), "unjudged");
}

// Strings among the children become text nodes, so nothing from a spec is ever parsed as markup.
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") element.addEventListener("click", value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function show(id, ...children) {
  const section = document.getElementById(id);
  section.replaceChildren();
  fill(section, {}, children);
}

function figure(value) {
  if (typeof value !== "number") return value === undefined ? "-" : value;
  return value === 0 || (Math.abs(value) >= 0.01 && Math.abs(value) < 1e4) ? String(+value.toPrecision(3)) : value.toExponential(1);
}

const link = (name, result) => html("button", { onclick: () => pick(depthOf.get(name), result) }, name);
const remarks = (warnings) => warnings.length > 0 && html("span", { class: "inconclusive" }, ` (${warnings.join(", ")})`);
const table = (headings, rows) =>
  html("table", {}, html("tr", {}, headings.map((text) => html("th", {}, text))), rows.map((row) => html("tr", {}, row.map((cell) => html("td", {}, cell)))));
const tally = (findings) => (findings.length ? `${findings.filter((f) => f.status === "passed").length}/${findings.length}` : "-");

function pick(depth, result = view.result) {
  Object.assign(view, { node: depth, result });
  for (const [path] of nodes[depth].calls) view.open.add(path);
  draw();
  const row = document.querySelector(".row.picked"), drawing = document.getElementById("drawing");
  if (Math.abs(row.offsetTop - drawing.scrollTop - drawing.clientHeight / 2) > drawing.clientHeight / 2 - ROW) {
    drawing.scrollTop = row.offsetTop - drawing.clientHeight / 2;
  }
}

function drawVerdict() {
  const status = report && (report.passed ? "passed" : results.every((r) => ["passed", "inconclusive"].includes(r.status)) ? "inconclusive" : "failed");
  const causes = results.filter((result) => result.first_bad || result.first_bad_step).map((result) => {
    const wrong = `${result.target} first goes wrong${result.first_bad_step ? ` in ${result.first_bad_step}` : ""}`;
    if (!result.first_bad) return html("p", {}, `${wrong}.`);
    const bad = result.nodes.find((finding) => finding.status === "failed");
    const { place, line } = nodes[depthOf.get(result.first_bad)];
    return [
      html("p", {}, `${wrong} at `, link(result.first_bad, result),
        result.first_bad !== bad.node && [", seen at ", link(bad.node, result)], `: ${bad.cause || bad.reason}`),
      line && html("pre", {}, `${place}  ${line}`),
    ];
  });
  const warnings = [...new Set(results.flatMap((result) => result.warnings))];
  show("verdict", html("h1", {}, content.name, report && [": ", html("span", { class: status }, status), remarks(warnings)]), causes,
    results.map((result) => result.headline && html("p", {}, `${result.target}: ${result.headline}`)),
    [content.about, ...(report ? report.lines : [])].map((line) => html("p", { class: "faint" }, line)));
}

// A target's row of the matrix: every node in order, in runs of one status.
function strip(result) {
  const cells = [];
  result.statuses.forEach((status, depth) => {
    const last = cells.at(-1);
    if (last && last.status === status) last.count += 1;
    else cells.push({ status, depth, count: 1 });
  });
  cells.sort((a, b) => SEVERITY.indexOf(a.status) - SEVERITY.indexOf(b.status));
  return svg("svg", { viewBox: `0 0 ${nodes.length} 1`, preserveAspectRatio: "none", width: "100%", height: 12 },
    cells.map(({ status, depth, count }) => svg("rect", {
      class: `cell ${status}`, x: depth, width: Math.max(count, nodes.length / 150), height: 1,
      opacity: status === "failed" ? 1 : 0.35, onclick: () => pick(depth, result),
    }, svg("title", {}, `${count} ${status}, from ${nodes[depth].name}`))));
}

function stepTable(result) {
  const headings = [`step on ${result.target}`, "positions", "verdict", "next token", "the golden's", "logits apart", "first bad node"];
  const rows = result.steps.map((step) => [
    step.name, step.positions ? step.positions.join(" to ") : "-", html("b", { class: step.status }, step.status),
    step.token ?? "-", step.golden_token ?? "-", figure(step.drift ?? undefined), step.first_bad_node ? link(step.first_bad_node, result) : "-",
  ]);
  return rows.length > 0 && table(headings, rows);
}

function drawTargets() {
  const headings = ["target", "device", "verdict", "end to end", "node by node", "first bad node", "every node, in order"];
  const rows = results.map((result) => [
    html("button", { "aria-pressed": result === view.result, onclick: () => { view.result = result; draw(); } }, result.target),
    result.device || "-", [html("b", { class: result.status }, result.status), remarks(result.warnings)],
    tally(result.end_to_end), tally(result.nodes),
    result.first_bad ? link(result.first_bad, result) : "-", strip(result),
  ]);
  const unsettled = view.result.end_to_end.filter((finding) => finding.status !== "passed");
  const folded = (summary, lines) => lines.length > 0 && html("details", {}, html("summary", {}, summary), lines);
  show("targets",
    table(headings, rows), stepTable(view.result),
    results.map((result) => result.notes.map((note) => html("p", { class: "faint" }, `${result.target}: ${note}`))),
    folded(`End to end, ${unsettled.length} tensor(s) did not pass on ${view.result.target}`, unsettled.slice(0, 50).map((f) =>
      html("p", {}, `'${f.tensor}' ${f.step ? `in ${f.step} ` : ""}${f.sizes && `with ${f.sizes} `}${f.status}: ${f.reason}`))),
    report.remedy && html("p", {}, `${report.remedy.message} `, report.remedy.option && html("code", {}, report.remedy.option)),
    folded("Precision: the nodes that need a wider dtype first", report.advice.map(({ nodes: names, message }) =>
      html("p", {}, link(names[0]), names.length > 1 && ` and ${names.length - 1} more of its line`, `: ${message}`))));
}

// Each table shows its worst rows, and folds the rest.
function drawCost({ lead, listings, remarks: lines }) {
  const shown = 8, linked = (rows) => rows.map(([first, ...rest]) => [depthOf.has(first) ? link(first) : first, ...rest]);
  show("cost", html("h2", {}, "What did quantising cost?"), html("p", {}, lead),
    listings.map(([headings, rows]) => [
      table(headings, linked(rows.slice(0, shown))),
      rows.length > shown && html("details", {}, html("summary", {}, `and ${rows.length - shown} more`), table(headings, linked(rows.slice(shown)))),
    ]),
    lines.map((line) => html("p", { class: "faint" }, line)));
}

// Each node's finding that is nearest to its limit, on a logarithmic scale. An exact result has no point.
function drawDepth() {
  const [width, height, left, bottom] = [1200, 170, 44, 18];
  const badness = (f) => (f.status === "failed") * 1e9 + (f.relative_error / f.allowed_error || 0);
  const points = view.result.byNode
    .map((findings, depth) => ({ depth, ...findings.reduce((a, b) => (badness(b) > badness(a) ? b : a), findings[0]) }))
    .filter((point) => point.status === "failed" || point.allowed_error > 0);
  const logs = points.flatMap((p) => [p.relative_error, p.allowed_error]).filter((e) => e > 0 && isFinite(e)).map(Math.log10);
  const high = logs.length ? Math.ceil(logs.reduce((a, b) => Math.max(a, b)) + 0.1) : 0;
  const low = Math.max(high - 12, Math.min(high - 2, Math.floor(logs.reduce((a, b) => Math.min(a, b), high))));
  const step = (width - left) / nodes.length, x = (depth) => left + (depth + 0.5) * step;
  const y = (error) => 6 + (height - bottom - 6) * Math.min(1, (high - Math.log10(error)) / (high - low));
  const decades = Array.from({ length: high - low + 1 }, (_, index) => low + index);
  const marks = [...new Set([0, 1, 2, 3, 4, 5].map((part) => Math.floor((part * nodes.length) / 6)))];
  const title = (p) => svg("title", {}, `${p.tensor}: ${figure(p.relative_error)}; ${figure(p.allowed_error)} is allowed`);
  show("depth", html("h2", {}, `Error against depth: ${view.result.target} `, html("span", { class: "faint" }, "(each node's own, relative L2; the band is what is allowed)")),
    svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "error against depth" },
      points.map((p, index) => p.allowed_error > 0 && svg("rect", {
        class: "band", x: x(p.depth) - step / 2, y: y(p.allowed_error), height: height - bottom - y(p.allowed_error),
        width: step * ((points[index + 1] || { depth: nodes.length }).depth - p.depth) + 0.3,
      })),
      decades.map((power) => [svg("line", { x1: left, x2: width, y1: y(10 ** power), y2: y(10 ** power) }), svg("text", { x: 0, y: y(10 ** power) + 4 }, `1e${power}`)]),
      marks.map((depth) => svg("text", { x: x(depth) - step / 2, y: height - 3 }, nodes[depth].name.slice(0, 28))),
      points.map((p) => svg("circle", {
        class: p.status, cx: x(p.depth), cy: typeof p.relative_error === "number" ? y(p.relative_error) : y(10 ** high),
        r: p.status === "failed" ? 5 : 2.2, onclick: () => pick(p.depth),
      }, title(p)))));
}

// The rows on show: the inputs, each node of an open call, and one row for each call.
function visibleRows() {
  const rows = content.inputs.map(({ name, type }) => ({ label: name, note: `input ${type}`, level: 0, depths: [], writes: [name] }));
  const calls = new Map();
  nodes.forEach((node, depth) => {
    let row = null;
    for (const [level, [path, callee]] of node.calls.entries()) {
      if (!calls.has(path)) rows.push(calls.set(path, { path, label: path, note: callee, level, depths: [], writes: [] }).get(path));
      calls.get(path).depths.push(depth);
      if (!view.open.has(path)) { row = calls.get(path); break; }
    }
    if (!row) rows.push(row = { label: node.name, note: `${node.op} ${node.out[0][1]}`, level: node.calls.length, depths: [depth], writes: [] });
    row.writes.push(...node.out.map(([name]) => name));
  });
  return rows;
}

const ROW = 24, LANE = 9;

// Rows run down in the order of the nodes. Each row's results run down one lane, and turn in to the rows that read them.
function drawGraph() {
  const rows = visibleRows(), isOpen = (row) => view.open.has(row.path);
  const writer = new Map(rows.flatMap((row, index) => row.writes.map((name) => [name, index])));
  const readers = rows.map(() => new Set());
  rows.forEach((row, index) => {
    for (const [name] of isOpen(row) ? [] : row.depths.flatMap((depth) => nodes[depth].in)) {
      if (writer.get(name) < index) readers[writer.get(name)].add(index);
    }
  });
  const busyUntil = [], ends = readers.map((set) => [...set].at(-1));
  const lanes = ends.map((end, index) => {
    if (end === undefined || (end === index + 1 && readers[index].size === 1)) return 0;
    const free = busyUntil.findIndex((until) => until <= index), lane = free < 0 ? busyUntil.length : free;
    busyUntil[lane] = end;
    return lane + 1;
  });
  const spine = (busyUntil.length + 1) * LANE, y = (index) => (index + 0.5) * ROW;
  const picked = rows.findIndex((row) => !row.path && row.depths[0] === view.node);
  const edges = readers.flatMap((set, from) => [...set].map((to) => {
    const x = spine - lanes[from] * LANE, [top, end] = [y(from), y(to)];
    return svg("path", { class: from === picked || to === picked ? "lit" : "", d: `M${spine} ${top}Q${x} ${top} ${x} ${top + 11}V${end - 11}Q${x} ${end} ${spine} ${end}` });
  }));
  const status = (row) => (report ? worst(row.depths.map((depth) => view.result.statuses[depth])) : "unjudged");
  const press = (row) => () => {
    if (row.path) { if (!view.open.delete(row.path)) view.open.add(row.path); drawGraph(); }
    else if (row.depths.length) pick(row.depths[0]);
  };
  const scrolled = document.getElementById("drawing")?.scrollTop || 0;
  show("graph", html("h2", {}, "Graph"), html("div", { id: "drawing" },
    svg("svg", { width: spine + 10, height: rows.length * ROW }, edges,
      rows.map((row, index) => !isOpen(row) && svg("circle", { class: status(row), cx: spine, cy: y(index), r: row.path ? 5.5 : 3.5 }))),
    html("div", { id: "rows" }, rows.map((row, index) => html("button", {
      class: `row ${status(row)} ${index === picked ? "picked" : ""}`, style: `padding-left: ${4 + 14 * row.level}px`,
      onclick: press(row), ...(row.path ? { "aria-expanded": isOpen(row) } : {}),
    }, html("span", {}, row.path && (isOpen(row) ? "\u25be " : "\u25b8 "), row.label, status(row) === "failed" && " \u2717"),
    html("span", { class: "faint" }, row.note, row.writes.some((name) => content.outputs.includes(name)) && ", an output"))))));
  document.getElementById("drawing").scrollTop = scrolled;
}

function errorMap(rows) {
  const canvas = html("canvas", { width: rows[0].length, height: rows.length }), pen = canvas.getContext("2d");
  rows.forEach((row, y) => [...row].forEach((digit, x) => { pen.fillStyle = MAP_COLOURS[digit]; pen.fillRect(x, y, 1, 1); }));
  return html("figure", {}, canvas, "Error map: the last axis runs across. Green and yellow are within an element's limit.");
}

function describe(finding) {
  const metrics = [
    ["largest absolute", figure(finding.max_error)], ["relative L2", figure(finding.relative_error)],
    ["cosine", typeof finding.cosine === "number" ? finding.cosine.toFixed(7) : "-"],
    ["RMS, yardsticks", figure(finding.rms_yardsticks)], ["worst, yardsticks", figure(finding.worst_yardsticks)],
  ];
  const exact = finding.status === "passed" && finding.max_error === undefined;
  return [
    html("h3", {}, html("span", { class: finding.status }, finding.status), ` ${finding.tensor} `, html("span", { class: "faint" }, [finding.step, finding.sizes].filter(Boolean).join(", "))),
    finding.cause && html("p", {}, html("b", {}, `Cause: ${finding.cause}`), finding.cause_node && finding.cause_node !== finding.node && [", at ", link(finding.cause_node)]),
    finding.reason && html("p", {}, finding.reason),
    finding.at && html("p", {}, `At [${finding.at.join(", ")}] it is ${figure(finding.actual)}, and the golden has ${figure(finding.expected)}.`),
    finding.span.length > 1 && html("p", {}, `Tensors are missing, so this spans ${finding.span.length} nodes, from `, link(finding.span[0])),
    exact ? html("p", { class: "faint" }, "Exact.") : html("div", { class: "finding" },
      html("table", {}, metrics.map(([name, value]) => html("tr", {}, html("th", {}, name), html("td", {}, value)))), finding.map && errorMap(finding.map)),
  ];
}

function drawDetail() {
  if (view.node === null) return show("detail", html("p", { class: "faint" }, "Choose a node."));
  const node = nodes[view.node], findings = report ? view.result.shownAt[view.node] : [];
  const tensors = (label, list) => list.map(([name, type]) => html("p", { class: "faint" }, `${label} ${name}: ${type}`));
  show("detail", html("h2", {}, `${node.op} '${node.name}'`, report && ` on ${view.result.target}`),
    node.place && html("pre", {}, `${node.place}  ${node.line}`), findings.map(describe),
    report && !findings.length && html("p", {}, "No tensor of this node was there to judge."),
    html("h3", {}, "Tensors"), tensors("in", node.in), tensors("out", node.out));
}

function draw() {
  if (report) { drawTargets(); drawDepth(); }
  drawGraph();
  drawDetail();
}

drawVerdict();
if (report?.cost) drawCost(report.cost);
if (view.result?.first_bad) pick(depthOf.get(view.result.first_bad));
else draw();
