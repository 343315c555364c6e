// The graph as a list that folds, with a search. The list is one stop for the Tab key, and the arrow keys move in it.

const ROW = 24, LANE = 9, MOST_MATCHES = 200;
const outputs = new Set(content.outputs);
const tree = { open: new Set(), rows: [], edges: [], stop: null };

const nodeRow = (depth, level) => {
  const { name, op, out } = nodes[depth];
  return { label: name, note: `${op} ${out[0][1]}`, level, depth, depths: [depth], writes: [] };
};
const isOpen = (row) => tree.open.has(row.path);

// The inputs, each node of an open call, and one row for each call.
function visibleRows() {
  const rows = content.inputs.map(({ name, type }) => ({ label: name, note: `input ${type}`, level: 0, depths: [], writes: [name] }));
  const calls = new Map();
  nodes.forEach((node, depth) => {
    let row = null, parent = null;
    for (const [level, [path, callee]] of node.calls.entries()) {
      if (!calls.has(path)) rows.push(calls.set(path, { path, label: path, note: callee, level, parent, depths: [], writes: [] }).get(path));
      (parent = calls.get(path)).depths.push(depth);
      if (!tree.open.has(path)) { row = parent; break; }
    }
    if (!row) rows.push(row = { ...nodeRow(depth, node.calls.length), parent });
    row.writes.push(...node.out.map(([name]) => name));
  });
  return rows;
}

// The depths of the nodes that hold every word of the query, or null if it is empty. A node of exactly that name is first.
function matches() {
  const query = byId("search").value.trim(), words = query.toLowerCase().split(/[\s*]+/), exact = depthOf.get(query);
  if (!query) return null;
  const found = [...nodes.keys()].filter((depth) => {
    const node = nodes[depth], text = [node.name, node.op, ...node.out.map(([name]) => name), ...dumpPaths(node).flat()].join(" ").toLowerCase();
    return depth !== exact && words.every((word) => text.includes(word));
  });
  return exact === undefined ? found : [exact, ...found];
}

// Each row's results run down one lane, and turn in to the rows that read them.
function wiring(rows) {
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
  const spine = (busyUntil.length + 1) * LANE;
  const edges = readers.flatMap((set, from) => [...set].map((to) => {
    const x = spine - lanes[from] * LANE, [top, end] = [(from + 0.5) * ROW, (to + 0.5) * ROW];
    return { ends: [rows[from], rows[to]], path: svg("path", { d: `M${spine} ${top}Q${x} ${top} ${x} ${top + 11}V${end - 11}Q${x} ${end} ${spine} ${end}` }) };
  }));
  return { spine, edges };
}

function drawGraph() {
  const onkeydown = (event) => {
    const [first] = tree.rows;
    if (event.key === "Enter" && matches()?.length) choose({ node: first.depth });
    if (event.key === "ArrowDown" && first) { event.preventDefault(); moveTo(first); }
  };
  show("graph",
    html("div", { class: "toolbar" }, html("h2", {}, "Graph"), html("input", {
      id: "search", type: "search", placeholder: "Find a node, op or dump path", "aria-label": "Find a node", autocomplete: "off", spellcheck: false,
      oninput: () => { drawRows(); byId("drawing").scrollTop = 0; if (!matches()) markRow(); }, onkeydown,
    })),
    html("p", { id: "found", class: "faint", role: "status" }), html("div", { id: "drawing" }), html("div", { id: "colours" }),
    faint("The arrow keys move in the list, and open or close a group. The key / starts a search."));
}

function drawRows() {
  const found = matches(), rows = found ? found.slice(0, MOST_MATCHES).map((depth) => nodeRow(depth, 0)) : visibleRows();
  const { spine, edges } = wiring(rows), all = report && judged();
  for (const row of rows) {
    row.status = !row.depths.length ? "input" : all ? worst(row.depths.map((depth) => all[depth].status)) : "unjudged";
    row.element = html("div", {
      class: `row ${row.status}`, style: `padding-left: ${4 + 14 * row.level}px`, role: "treeitem", tabindex: -1, "aria-level": row.level + 1,
      "aria-expanded": row.path && isOpen(row), title: all && row.depths.length ? STATUSES[row.status] : undefined,
      onclick: () => (row.path ? toggle(row) : moveTo(row)), onkeydown: (event) => onRowKey(event, row),
    }, html("span", {}, row.path && (isOpen(row) ? "\u25be " : "\u25b8 "), row.label, row.status === "failed" && " \u2717"),
    html("span", { class: "faint" }, row.note, row.writes.some((name) => outputs.has(name)) && ", an output"));
  }
  Object.assign(tree, { rows, edges });
  const { scrollTop, scrollLeft } = byId("drawing");
  show("drawing",
    svg("svg", { width: spine + 10, height: rows.length * ROW, "aria-hidden": true }, edges.map((edge) => edge.path),
      rows.map((row, index) => !isOpen(row) && svg("circle", { class: row.status, cx: spine, cy: (index + 0.5) * ROW, r: row.path ? 5.5 : 3.5 }))),
    html("div", { id: "rows", role: "tree", "aria-label": "Nodes" }, rows.map((row) => row.element)));
  byId("drawing").scrollTo(scrollLeft, scrollTop);
  show("found", found && `${count(found.length, "node matches", "nodes match")}.`, found?.length > MOST_MATCHES && ` The first ${MOST_MATCHES} are shown.`);
  show("colours", all && statusKey(all.map((node) => node.status)));
  if (rows.length) setStop(rows[0]);
  light();
}

function setStop(row) {
  if (tree.stop) tree.stop.element.tabIndex = -1;
  (tree.stop = row).element.tabIndex = 0;
}

// Marks the chosen node's row and its edges, and gives that row if it is on show.
function light() {
  const chosen = tree.rows.find((row) => row.depth === view.node);
  byId("rows").querySelector("[aria-selected]")?.removeAttribute("aria-selected");
  chosen?.element.setAttribute("aria-selected", true);
  for (const { ends, path } of tree.edges) path.classList.toggle("lit", ends.includes(chosen));
  return chosen;
}

// Brings the chosen node into the list, and scrolls the list alone.
function markRow() {
  if (view.node === null) return;
  const hidden = !light();
  if (hidden) {
    byId("search").value = "";
    for (const [path] of nodes[view.node].calls) tree.open.add(path);
    drawRows();
  }
  const row = light(), drawing = byId("drawing"), top = tree.rows.indexOf(row) * ROW;
  setStop(row);
  if (hidden || top < drawing.scrollTop || top + ROW > drawing.scrollTop + drawing.clientHeight) drawing.scrollTop = top - drawing.clientHeight / 2;
}

function focusRow(row) {
  setStop(row);
  row.element.focus({ preventScroll: true });
  row.element.firstChild.scrollIntoView({ block: "nearest" });
}

function moveTo(row) {
  focusRow(row);
  if (row.depth !== undefined) choose({ node: row.depth });
}

function toggle({ path }) {
  if (!tree.open.delete(path)) tree.open.add(path);
  drawRows();
  focusRow(tree.rows.find((row) => row.path === path));
}

function onRowKey(event, row) {
  const by = (steps) => () => moveTo(tree.rows[clamp(tree.rows.indexOf(row) + steps, 0, tree.rows.length - 1)]);
  const press = () => row.element.click();
  const action = {
    ArrowDown: by(1), ArrowUp: by(-1), PageDown: by(10), PageUp: by(-10), End: by(Infinity), Home: by(-Infinity), Enter: press, " ": press,
    ArrowRight: () => row.path && (isOpen(row) ? by(1)() : toggle(row)),
    ArrowLeft: () => (isOpen(row) ? toggle(row) : row.parent && moveTo(row.parent)),
  }[event.key];
  if (!action || event.altKey) return;
  event.preventDefault();
  action();
}
