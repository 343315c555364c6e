// The page's data, and what it says about each node. A node's depth is its place in the order of the nodes.

const content = JSON.parse(byId("content").textContent);
const { nodes, report } = content;
const results = report ? report.results : [];
const depthOf = new Map(nodes.map((node, depth) => [node.name, depth]));
const writerOf = new Map(nodes.flatMap((node, depth) => node.out.map(([name]) => [name, depth])));
const startOfCall = new Map(nodes.flatMap((node, depth) => node.calls.map(([path]) => [path, depth])).reverse());

// What the reader has chosen. A step of null stands for all steps.
const view = { result: results.find((result) => result.status !== "passed") || results[0], step: null, node: null };

// The mildest comes first.
const STATUSES = {
  unjudged: "not judged",
  spanned: "passed as part of a span",
  passed: "passed",
  inconclusive: "inconclusive",
  suspect: "part of a span that failed",
  failed: "failed",
};
const SEVERITY = Object.keys(STATUSES);
const IN_A_SPAN = { passed: "spanned", inconclusive: "unjudged", failed: "suspect" };
const severity = (status) => SEVERITY.indexOf(status);
const worst = (statuses) => statuses.reduce((a, b) => (severity(b) > severity(a) ? b : a), "unjudged");
const blamed = (finding) => finding.cause_node || finding.node;
const inStep = (findings, step) => findings.filter((finding) => step === null || finding.step === step);

// For each node: its findings, the worst finding of a span that the node is inside, and its status.
// A finding whose cause is earlier in its span belongs to that node too.
function judged(result = view.result, step = view.step) {
  result.judged ??= new Map();
  if (!result.judged.has(step)) {
    const all = nodes.map(() => ({ findings: [], span: null }));
    for (const finding of inStep(result.nodes, step)) {
      for (const name of new Set([finding.node, blamed(finding)])) all[depthOf.get(name)]?.findings.push(finding);
      for (const name of finding.span) {
        const node = all[depthOf.get(name)];
        if (node && (!node.span || severity(IN_A_SPAN[finding.status]) > severity(IN_A_SPAN[node.span.status]))) node.span = finding;
      }
    }
    for (const node of all) {
      node.status = node.findings.length ? worst(node.findings.map((finding) => finding.status)) : node.span ? IN_A_SPAN[node.span.status] : "unjudged";
    }
    result.judged.set(step, all);
  }
  return result.judged.get(step);
}

// The finding to read first. The gradients are in order from the outputs backwards.
function leading(result) {
  const all = [...result.nodes, ...result.end_to_end, ...result.gradients];
  return result.first_bad || (result.status !== "passed" && ["failed", "inconclusive"].map((status) => all.find((f) => f.status === status)).find(Boolean));
}

function dumpPaths(node) {
  if (!report) return [];
  const paths = (view.result.pathOf ??= new Map(view.result.dump_paths));
  return node.out.filter(([name]) => paths.has(name)).map(([name]) => [name, paths.get(name)]);
}

// A button that chooses a node. A name that has no node on the page stays plain text.
const linkTo = (depth, text, more) => (depth === undefined ? text : html("button", { onclick: () => choose({ ...more, node: depth }) }, text));
const link = (name, more) => linkTo(depthOf.get(name) ?? startOfCall.get(name), name, more);
const specLine = (node) => node?.place && html("pre", {}, `${node.place}  ${node.line}`, node.line.endsWith(",") && " \u2026");
const verdictWord = (status) => html("b", { class: status }, status);
const remarks = (warnings) => warnings.length > 0 && html("span", { class: "inconclusive" }, ` (${warnings.join(", ")})`);
const round = (finding) => [finding.step, finding.sizes].filter(Boolean).join(", ");
const sentence = (text) => text && `${text[0].toUpperCase()}${text.slice(1)}.`;
