// The top of the page: the verdict, and for each target that did not pass, where and why.

function drawVerdict() {
  const about = [`Model: ${content.about}`, ...(report ? report.lines : [])].map((line) => faint(line));
  if (!report) return show("verdict", html("h1", {}, content.name), about);
  const status = ["failed", "crashed"].find((word) => results.some((result) => result.status === word)) || (report.passed ? "passed" : "inconclusive");
  show("verdict",
    html("h1", {}, content.name, ": ", html("span", { class: status }, status), remarks([...new Set(results.flatMap((result) => result.warnings))])),
    faint("Each tensor is compared with the ", html("dfn", {}, "golden"), `, graphc's reference run of the same spec${report.in_float64 ? " in float64" : ""}. `,
      "Errors are measured in yardsticks. One ", html("dfn", {}, "yardstick"), " is the rounding error that a correct kernel makes in the model's dtype."),
    results.filter((result) => result.status !== "passed" || result.warnings.length).map((result) =>
      html("div", { class: `outcome ${result.status === "passed" ? "inconclusive" : result.status}` }, explain(result))),
    about);
}

function explain(result) {
  if (result.status === "passed") return paragraph(`${result.target} passed. ${result.headline}`);
  if (result.status === "inconclusive") return explainDoubt(result);
  const crash = result.error !== null && [paragraph(html("b", {}, `${result.target} crashed.`)), html("pre", {}, result.error)];
  return [crash, leading(result)?.status === "failed" && explainFailure(result, leading(result))];
}

function explainFailure(result, bad) {
  const here = { result, step: null }, step = result.first_bad_step ? ` in ${result.first_bad_step}` : "";
  const why = paragraph(bad.cause ? `Cause: ${bad.cause}.` : sentence(bad.reason));
  if (result.gradients.includes(bad)) {
    return [
      paragraph(html("b", {}, `${result.target} computes a wrong gradient: ${bad.tensor}.`)), why,
      bad.node && paragraph("The last node that reads this tensor is ", link(bad.node, here), "."),
      paragraph("Gradients are not judged node by node. To find the wrong node, add ", flag("--repro DIR"), "."),
    ];
  }
  if (bad !== result.first_bad) {
    return [paragraph(html("b", {}, `${result.target} computes a wrong '${bad.tensor}' end to end${step}.`), " No single node was found wrong."), why];
  }
  const node = nodes[depthOf.get(blamed(bad))];
  return [
    paragraph(html("b", {}, `${result.target} first goes wrong${step} at `, link(blamed(bad), here), ".")), why,
    node?.line && specLine(node),
    blamed(bad) !== bad.node && paragraph("The result of that node was not recorded. The error is first seen at ", link(bad.node, here), "."),
    bad.dump_path && paragraph("In the dump, the wrong tensor is ", code(bad.dump_path), "."),
  ];
}

function explainDoubt(result) {
  const unsettled = leading(result);
  return [
    paragraph(html("b", {}, `The verdict on ${result.target} is inconclusive.`), " No tensor was found wrong, but this run does not show that the model is right."),
    result.missing_outputs.length > 0 && paragraph(`These outputs are missing: ${result.missing_outputs.join(", ")}.`),
    result.doubts.length > 0 && paragraph(`The dump has ${count(result.doubts.length, "doubtful match", "doubtful matches")}. A wrong tensor may be among them.`),
    unsettled && paragraph(linkTo(depthOf.get(unsettled.node), unsettled.tensor, { result, step: null }), ` could not be judged: ${unsettled.reason}.`),
    result.unjudged > 0 && paragraph(`${count(result.unjudged, "node was", "nodes were")} not judged.`),
  ];
}
