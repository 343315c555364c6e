// The tables: targets, generation steps, matches in a dump, whole-model results and advice on precision.

const tally = (findings) => (findings.length ? `${findings.filter((f) => f.status === "passed").length} of ${findings.length}` : "-");
const choosers = [];
const strips = [];

function chooser(text, choice, isChosen) {
  const button = html("button", { onclick: () => choose(choice) }, text);
  choosers.push({ button, isChosen });
  return button;
}

// Every node in order, in runs of one status. A run that did not pass is widened until it can be seen and clicked.
function strip(result, step) {
  const all = judged(result, step), runs = [];
  all.forEach(({ status }, depth) => {
    if (runs.at(-1)?.status === status) runs.at(-1).last = depth;
    else runs.push({ status, first: depth, last: depth });
  });
  const under = (event, { first, last }) => {
    const box = bar.getBoundingClientRect();
    return clamp(Math.floor(((event.clientX - box.left) / box.width) * nodes.length), first, last);
  };
  const tip = svg("title", {}), marker = svg("rect", { class: "marker", y: 0, height: 1 });
  const cell = (run) => {
    const length = run.last - run.first + 1, width = Math.max(length, severity(run.status) > severity("passed") ? nodes.length / 120 : 0);
    return svg("rect", {
      class: `cell ${run.status}`, x: clamp(run.first - (width - length) / 2, 0, nodes.length - width), width, height: 1,
      onclick: (event) => choose({ result, step, node: under(event, run) }),
      onmousemove: (event) => { const depth = under(event, run); tip.textContent = `${nodes[depth].name}: ${STATUSES[all[depth].status]}`; },
    });
  };
  const onkeydown = (event) => {
    const from = view.node ?? -1, to = { ArrowLeft: from - 1, ArrowRight: from + 1, Home: 0, End: nodes.length - 1 }[event.key];
    if (to === undefined || event.altKey || !nodes.length) return;
    event.preventDefault();
    choose({ result, step, node: clamp(to, 0, nodes.length - 1) });
  };
  const bar = svg("svg", { viewBox: `0 0 ${nodes.length} 1`, preserveAspectRatio: "none" },
    tip, runs.sort((a, b) => severity(a.status) - severity(b.status)).map(cell), marker);
  const slider = html("div", {
    class: "strip", tabindex: 0, role: "slider", "aria-label": `Every node in order, on ${result.target}${step ? ` in ${step}` : ""}`,
    "aria-valuemin": 0, "aria-valuemax": nodes.length - 1, onkeydown,
  }, bar);
  strips.push({ slider, marker, result, step });
  return slider;
}

function markTables() {
  for (const { button, isChosen } of choosers) button.setAttribute("aria-pressed", isChosen());
  for (const { slider, marker, result, step } of view.node === null ? [] : strips) {
    fill(marker, { x: view.node, width: result === view.result && step === view.step ? 1 : 0 }, []);
    fill(slider, { "aria-valuenow": view.node, "aria-valuetext": nodes[view.node].name }, []);
  }
}

// Under each row comes a line across the whole table.
const tableWithLines = (headings, rows) => html("table", { class: "listing" }, headingRow(headings), rows.map(([row, line]) =>
  html("tbody", {}, cells(headings, row), html("tr", { class: "across" }, html("td", { colspan: headings.length }, line)))));

function statusKey(statuses) {
  const present = new Set(statuses), texts = { ...STATUSES, unjudged: "grey: not judged" };
  return key([...SEVERITY].reverse().filter((status) => present.has(status)).map((status) => [status, texts[status]]));
}

function drawTargets() {
  const graded = results.some((result) => result.gradients.length);
  const headings = ["target", "device", "verdict", "end to end", "node by node", ...(graded ? ["gradients"] : []), "first bad node"];
  const rows = results.map((result) => [
    [
      chooser(result.target, { result, step: null }, () => result === view.result), result.device || "-",
      [verdictWord(result.status), remarks(result.warnings)], tally(result.end_to_end), tally(result.nodes),
      ...(graded ? [tally(result.gradients)] : []), result.first_bad ? link(blamed(result.first_bad), { result, step: null }) : "-",
    ],
    [strip(result, null), [result.headline, ...result.notes].map((note) => note && faint(note))],
  ]);
  const statuses = results.flatMap((result) => judged(result, null).map((node) => node.status));
  show("targets", tableWithLines(headings, rows), statusKey(statuses),
    faint("The table counts the tensors that passed. Each strip shows every node, in order. Click a strip to see a node."),
    results.some((result) => result.nodes.some((finding) => finding.span.length > 1)) &&
      faint("A ", html("dfn", {}, "span"), " is a group of nodes that were judged together, because the tensors between them were not recorded. ",
        "A node that is judged alone gets a stricter limit."));
}

function drawSteps() {
  show("steps", results.filter((result) => result.steps.length).map((result) => {
    const prompted = result.steps.some((step) => step.positions), ifPrompted = (...items) => (prompted ? items : []);
    const headings = ["step", "verdict", ...ifPrompted("positions", "next token", "golden's token", "logits error"), "first bad node"];
    const rows = result.steps.map((step) => [
      [
        chooser(step.name, { result, step: step.name }, () => result === view.result && view.step === step.name), verdictWord(step.status),
        ...ifPrompted([...new Set(step.positions)].join(" to ") || "-",
          html(step.token === null || step.token === step.golden_token ? "span" : "mark", {}, step.token ?? "-"), step.golden_token ?? "-", figure(step.drift)),
        step.blamed ? link(step.blamed, { result, step: step.name }) : "-",
      ],
      strip(result, step.name),
    ]);
    return folded(html("h2", {}, `Steps on ${result.target}`), () => [
      tableWithLines(headings, rows),
      faint("Choose a step to see only its results, or ", chooser("all steps", { result, step: null }, () => result === view.result && view.step === null), ".",
        prompted && " The logits error is the relative L2 distance from the golden's logits. Neither it nor the next token changes the verdict."),
    ], result === view.result);
  }));
}

function drawDump() {
  const { doubts, dump_paths: paths, unmatched } = view.result;
  if (!doubts.length && !paths.length && !unmatched.length) return show("dump");
  const tensor = (name) => linkTo(writerOf.get(name), name);
  show("dump", html("h2", {}, "Matches in the dump"),
    doubts.length > 0 && [
      paragraph(html("b", { class: "inconclusive" }, `${count(doubts.length, "match is", "matches are")} doubtful, and not judged.`),
        " To decide a match, edit the file that ", flag("--save-mapping"), " writes, and pass it to ", flag("--mapping"), "."),
      firstRows(["tensor", "possible paths in the dump", "why it is doubtful"], doubts, (doubt) => [tensor(doubt.tensor), doubt.paths.map((path) => paragraph(code(path))), doubt.reason]),
    ],
    paths.length > 0 && folded(`${count(paths.length, "tensor")} matched to the graph`, () =>
      table(["tensor", "path in the dump"], paths.map(([name, path]) => [tensor(name), code(path)]))),
    unmatched.length > 0 && folded(`${count(unmatched.length, "tensor")} with no match in the graph`, () => html("pre", {}, unmatched.join("\n"))));
}

// The outputs, the state and the gradients. Those that did not pass come first.
function drawWhole() {
  const headings = ["tensor", "verdict", "relative L2 error", "data", "reason"];
  const row = (f) => [linkTo(depthOf.get(f.node), f.tensor), verdictWord(f.status), figure(f.relative_error), round(f) || "-", f.reason || "-"];
  const stages = [["End to end", inStep(view.result.end_to_end, view.step)], ["Gradients, from the outputs backwards", view.result.gradients]];
  const lists = stages.filter(([, findings]) => findings.length).map(([name, findings]) =>
    folded(`${name}: ${tally(findings)} passed`, () => firstRows(headings, [...findings].sort((a, b) => severity(b.status) - severity(a.status)), row),
      !view.result.first_bad && findings.some((finding) => finding.status !== "passed")));
  show("whole", lists.length > 0 && [html("h2", {}, `The whole model on ${chosenName()}`), lists]);
}

function drawPrecision() {
  const { remedy, advice } = report;
  show("precision", (remedy || advice.length > 0) && html("h2", {}, "Precision"),
    remedy && [paragraph(remedy.message), remedy.option && html("pre", {}, remedy.option)],
    advice.length > 0 && folded("The nodes that need a wider dtype first", () => advice.map(({ nodes: [first, ...others], message }) =>
      paragraph(link(first), others.length > 0 && ` and ${count(others.length, "more node")} from the same spec line`, `: ${message}`))));
}
