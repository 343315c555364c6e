// The details of the chosen node. They stay beside the page on a wide screen, and cover its foot on a narrow one.

// One colour for each digit of an error map, and the share of an element's limit at which each colour ends.
const MAP_COLOURS = ["#ffffff", "#e8f4ec", "#cde8d7", "#a9d8bb", "#7cc299", "#e9d46a", "#f29c4b", "#e5603a", "#c62828", "#7a1020"];
const MAP_LEVELS = [0, 0.025, 0.05, 0.1, 0.3, 1, 3, 10, 100];

function errorMap(rows) {
  const canvas = html("canvas", { width: rows[0].length, height: rows.length, role: "img", "aria-label": "Error map" }), pen = canvas.getContext("2d");
  rows.forEach((row, y) => [...row].forEach((digit, x) => { pen.fillStyle = MAP_COLOURS[digit]; pen.fillRect(x, y, 1, 1); }));
  const scale = html("div", { class: "scale" }, MAP_COLOURS.map((colour, digit) => html("div", { style: `border-color: ${colour}` }, html("span", {}, MAP_LEVELS[digit]))));
  return html("figure", {}, canvas, scale,
    html("figcaption", {}, "Each cell shows its worst element's error, divided by that element's limit. Above 1, the element fails. The last axis runs across."));
}

function describe(finding) {
  const metrics = [
    ["largest absolute error", finding.max_error], ["relative L2 error", finding.relative_error], ["allowed relative L2 error", finding.allowed_error],
    ["cosine similarity", typeof finding.cosine === "number" ? finding.cosine.toFixed(7) : undefined],
    ["RMS error, in yardsticks", finding.rms_yardsticks], ["worst error, in yardsticks", finding.worst_yardsticks],
  ].filter(([, value]) => value !== undefined);
  const here = nodes[view.node].name, elsewhere = blamed(finding) !== here;
  return [
    finding.cause && paragraph(html("b", {}, "Cause", elsewhere && [", at ", link(blamed(finding))], `: ${finding.cause}.`)),
    finding.node !== here && paragraph("This node's result was not recorded. These figures are from ", link(finding.node), "."),
    finding.reason && paragraph(sentence(finding.reason)),
    finding.at && paragraph(`At [${finding.at.join(", ")}] the value is ${figure(finding.actual, 7)}, and the golden has ${figure(finding.expected, 7)}.`),
    finding.ranks.length > 0 && paragraph(`It fails on these ranks: ${finding.ranks.join(", ")}.`),
    finding.span?.length > 1 && paragraph(`It was judged as a span of ${finding.span.length} nodes, from `, link(finding.span[0]), " to ", link(finding.node), "."),
    finding.status === "passed" && !metrics.length && faint("The result is exact."),
    html("table", { class: "metrics" }, metrics.map(([name, value]) => html("tr", {}, html("th", {}, name), html("td", {}, figure(value))))),
    finding.map && errorMap(finding.map),
  ];
}

// The worst finding comes first, and is open.
function findingList(title, findings, open) {
  return findings.length > 0 && [html("h3", {}, title), [...findings].sort((a, b) => severity(b.status) - severity(a.status)).map((finding, index) =>
    folded([verdictWord(finding.status), ` ${finding.tensor} `, html("span", { class: "faint" }, round(finding))], () => describe(finding), index === 0 && open(finding)))];
}

function whyNoFinding(span) {
  if (span) return ["This node's result was not recorded. It was judged in a span that ends at ", link(span.node), ". That span's verdict is ", verdictWord(span.status), "."];
  if (view.result.error !== null) return "This node was not judged, because the run crashed.";
  return `This node was not judged${view.step ? ` in ${view.step}` : ""}. It was not run, or no recorded tensor depends on it.`;
}

function verdictOn(node) {
  const { result, step } = view, { findings, span } = judged()[view.node];
  const own = (list) => list.filter((finding) => finding.node === node.name), notPassed = (finding) => finding.status !== "passed";
  return [
    dumpPaths(node).map(([name, path]) => paragraph(`In the dump, '${name}' is `, code(path), ".")),
    result.doubts.filter((doubt) => writerOf.get(doubt.tensor) === view.node).map((doubt) =>
      paragraph(html("b", { class: "inconclusive" }, "Doubtful match: "), `'${doubt.tensor}' may be `, doubt.paths.map((path, index) => [index > 0 && " or ", code(path)]), `: ${doubt.reason}.`)),
    !findings.length && paragraph(whyNoFinding(span)),
    findingList("Node by node", findings, (finding) => notPassed(finding) || !own(result.gradients).some(notPassed)),
    findingList("Gradients of its operands", own(result.gradients), notPassed),
    findingList("End to end", own(inStep(result.end_to_end, step)), (finding) => notPassed(finding) && !findings.some(notPassed)),
  ];
}

function drawDetail() {
  if (view.node === null) return show("detail", faint("Choose a node to see its details here."));
  const node = nodes[view.node], hadFocus = byId("detail").contains(document.activeElement);
  show("detail",
    html("div", { class: "toolbar" }, html("h2", {}, `${node.op} '${node.name}'`, report && ` on ${chosenName()}`), html("button", { id: "close", onclick: closeDetail }, "Close")),
    specLine(node), report && verdictOn(node), html("h3", {}, "Tensors"),
    node.in.map(([name, type]) => faint("reads ", linkTo(writerOf.get(name) < view.node ? writerOf.get(name) : undefined, name), `: ${type}`)),
    node.out.map(([name, type]) => faint(`writes ${name}: ${type}`)));
  byId("detail").scrollTop = 0;
  if (hadFocus) byId("detail").focus({ preventScroll: true });
}

let chosenFrom = null;

function openDetail() {
  document.body.classList.add("detail-open");
  if (!document.querySelector("main").contains(document.activeElement)) return;
  chosenFrom = document.activeElement;
  (chosenFrom.matches(".row") ? chosenFrom.firstChild : chosenFrom).scrollIntoView({ block: "nearest" });
}

function closeDetail() {
  if (byId("detail").contains(document.activeElement)) (chosenFrom?.isConnected ? chosenFrom : tree.stop?.element)?.focus();
  document.body.classList.remove("detail-open");
}
