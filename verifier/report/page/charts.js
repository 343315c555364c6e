// The charts. Each is drawn at its real width, and again when that changes, so that its labels keep their size.

const LETTER = 7.5;

function chart(id, draw) {
  const frame = html("div", { id, class: "chart" });
  let drawnAt = 0;
  const observer = new ResizeObserver(() => {
    if (!frame.isConnected) return observer.disconnect();
    if (frame.clientWidth !== drawnAt) frame.replaceChildren(draw((drawnAt = frame.clientWidth)));
  });
  observer.observe(frame);
  return frame;
}

// As many of the names as fit side by side. `x` gives the left edge of an item.
function namesAlong(names, x, width, y) {
  let free = 0;
  return names.map((name, index) => {
    const text = name.length > 22 ? `${name.slice(0, 21)}\u2026` : name, end = x(index) + LETTER * text.length;
    if (x(index) < free || end > width) return null;
    free = end + 16;
    return [svg("line", { x1: x(index), x2: x(index), y1: y - 16, y2: y - 11 }), svg("text", { x: x(index), y }, text)];
  });
}

// Each node's finding that is nearest to its limit. An exact result has no point.
function depthPoints() {
  const badness = (f) => (f.status === "failed") * 1e9 + (f.relative_error / f.allowed_error || 0);
  return judged()
    .map(({ findings }, depth) => ({ depth, ...findings.reduce((a, b) => (badness(b) > badness(a) ? b : a), findings[0]) }))
    .filter((point) => point.status === "failed" || point.allowed_error > 0);
}

let markDepth = () => {};

function depthChart(points, width) {
  const [height, left, top, floor] = [170, 44, 8, 148];
  const logs = points.flatMap((p) => [p.relative_error, p.allowed_error]).filter((e) => e > 0 && isFinite(e)).map(Math.log10);
  const high = logs.length ? Math.ceil(logs.reduce((a, b) => Math.max(a, b)) + 0.1) : 0;
  const low = clamp(Math.floor(logs.reduce((a, b) => Math.min(a, b), high)), high - 12, high - 2);
  const edge = (depth) => left + (depth * (width - left - 6)) / nodes.length, x = (depth) => edge(depth + 0.5);
  const y = (error) => top + (floor - top) * (typeof error === "number" ? clamp((high - Math.log10(error)) / (high - low), 0, 1) : 0);
  const decades = Array.from({ length: high - low + 1 }, (_, index) => high - index).filter((_, index) => high - low < 9 || index % 2 === 0);
  const limits = points.filter((p) => p.allowed_error > 0);
  const band = limits.map((p, index) => `V${y(p.allowed_error)}H${edge(limits[index + 1]?.depth ?? p.depth + 1)}`).join("");
  const onclick = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    const distance = (p) => Math.hypot(box.left + x(p.depth) - event.clientX, box.top + y(p.relative_error) - event.clientY);
    choose({ node: points.reduce((a, b) => (distance(b) < distance(a) ? b : a)).depth });
  };
  const marker = svg("line", { class: "marker" });
  (markDepth = () => view.node !== null && fill(marker, { x1: x(view.node), x2: x(view.node), y1: top, y2: floor }, []))();
  return svg("svg", { width, height, role: "img", "aria-label": "The error of each node, in order", onclick },
    limits.length > 0 && svg("path", { class: "band", d: `M${edge(limits[0].depth)} ${floor}${band}V${floor}Z` }),
    decades.map((power) => [svg("line", { x1: left, x2: width, y1: y(10 ** power), y2: y(10 ** power) }), svg("text", { x: 0, y: y(10 ** power) + 4 }, `1e${power}`)]),
    namesAlong(nodes.map((node) => node.name), edge, width, height - 5), marker,
    [...points].sort((a, b) => severity(a.status) - severity(b.status)).map((p) =>
      svg("circle", { class: p.status, cx: x(p.depth), cy: y(p.relative_error), r: p.status === "failed" ? 5 : 2.2 },
        svg("title", {}, `${p.tensor}: ${figure(p.relative_error)}. The limit is ${figure(p.allowed_error)}.`))));
}

function drawDepth() {
  const points = depthPoints(), present = [...new Set(points.map((point) => point.status))];
  show("depth", points.length > 0 && [
    html("h2", {}, `The relative L2 error of each node on ${chosenName()}`),
    chart("errors", (width) => depthChart(points, width)),
    key([...present.map((status) => [status, status]), ["allowed", "the allowed error"]]),
  ]);
}

// A bar for each layer, in the order of the model.
function costChart(layers, width) {
  const [height, left, top, floor] = [130, 44, 8, 108], share = (layer) => Number(layer.share) || 0;
  const most = Math.ceil(10 * Math.max(0.01, ...layers.map(share))) / 10, step = (width - left) / layers.length;
  const edge = (index) => left + index * step, y = (value) => floor - ((floor - top) * value) / most;
  return svg("svg", { width, height, role: "img", "aria-label": "Each layer's share of the error" },
    [0, most / 2, most].map((value) => [svg("line", { x1: left, x2: width, y1: y(value), y2: y(value) }), svg("text", { x: 0, y: y(value) + 4 }, `${Math.round(100 * value)}%`)]),
    namesAlong(layers.map((layer) => layer.name), edge, width, height - 5),
    layers.map((layer, index) => svg("rect", {
      class: "bar", x: edge(index), width: 0.8 * step, y: y(share(layer)) - 1, height: floor - y(share(layer)) + 1,
      onclick: () => startOfCall.has(layer.name) && choose({ node: startOfCall.get(layer.name) }),
    }, svg("title", {}, `${layer.name}: ${figure(100 * share(layer))}%`))));
}

function drawCost({ lead, layers, listings, remarks: lines }) {
  const ordered = [...layers].sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  show("cost", html("h2", {}, "What did quantising cost?"), paragraph(lead),
    layers.length > 0 && [html("h3", {}, "Each layer's share of the error"), chart("shares", (width) => costChart(ordered, width))],
    listings.map(([headings, rows]) => firstRows(headings, rows, ([first, ...rest]) => [link(first), ...rest], 5)),
    lines.map((line) => faint(line)));
}
