// Draws the page, and follows the reader's choices. A choice redraws only what it changes,
// so the keyboard focus and the open lists stay as they are.

const chosenName = () => view.result.target + (view.step ? `, ${view.step}` : "");

function markNode() {
  markTables();
  markDepth();
  markRow();
  drawDetail();
}

function choose(choice) {
  const { result, step } = view;
  Object.assign(view, choice);
  if (view.result !== result) drawDump();
  if (view.result !== result || view.step !== step) { drawDepth(); drawWhole(); drawRows(); }
  markNode();
  if ("node" in choice) openDetail();
}

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") closeDetail();
  if (event.key === "/" && event.target !== byId("search") && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    byId("search").focus();
    byId("search").select();
  }
});

drawVerdict();
if (report) {
  const first = leading(view.result);
  if (first) view.node = depthOf.get(blamed(first)) ?? null;
  for (const draw of [drawTargets, drawSteps, drawDump, drawDepth, drawWhole, drawPrecision]) draw();
  if (report.cost) drawCost(report.cost);
}
drawGraph();
drawRows();
markNode();
