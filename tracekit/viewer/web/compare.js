// Two runs or traces: the verdict on each case, and what changed.
import { axis, chart, rowAxis } from "./chart.js";
import { colour, themed } from "./colours.js";
import { fill, fillLater, h } from "./dom.js";
import * as f from "./format.js";
import { ASSUMED_SPREAD, COMPARED_TIMES } from "./glossary.js";
import { laterRuns, runName, runOf } from "./news.js";
import { numbers, table, texts } from "./table.js";
import { badge, card, empty, facts, menu, note, notices, toolbar } from "./widgets.js";

const TONES = { slower: "slower", faster: "faster", same: "plain", inconclusive: "warning" };
const exactly = (value) => `${value.toFixed(value < 10 ? 3 : 1)}×`;
const direction = (delta) => colour(delta > 0 ? "slower" : "faster");
const verdictBadge = ({ verdict, memory_only: memoryOnly }) =>
  memoryOnly ? badge("memory only") : badge(verdict, TONES[verdict]);
const FEW_CASES = 6;
const ORDERS = { role: "Their names say which is which.", time: "The earlier one is Before." };

export async function compare(context) {
  return context.source.live ? chosenSides(context) : storedSides(context);
}

/** Word of the runs that came after both sides. */
export function aboutComparison(index, place) {
  const { before, after } = place.state;
  const link = () => h("a", place.link(place.of("compare")), "Compare the newest");
  const [first, second] = [before, after].map((path) => runOf(index, path));
  const isSwapped = first?.script === second?.script && first?.started > second?.started;
  return laterRuns(index, isSwapped ? before : after, link);
}

async function storedSides({ source, place, index }) {
  if (!index.comparisons.length) {
    return empty(
      "This report holds no comparison. A report of a folder leaves out a script's earlier runs: ",
      "`tracekit summarize FOLDER --all-runs --output report.html` compares the last two, and ",
      "`tracekit compare BEFORE AFTER --output report.html` any two runs or traces.",
    );
  }
  const swappable = index.comparisons.includes("swapped");
  const swapped = swappable && !!place.state.swapped;
  const onclick = () => place.change({ swapped: !swapped && "1" });
  return [
    swappable &&
    toolbar(h("button", { onclick }, "Swap sides"), !swapped && note(ORDERS[index.ordered_by])),
    result(await source.get(swapped ? "swapped" : "compare"), { index, place }),
  ];
}

async function chosenSides({ source, place, index, left }) {
  const { runs, traces, pair } = await source.get("sides");
  if (left.aborted) return null;
  // Written down, the sides no longer move when other runs come.
  if (pair && !place.state.before && !place.state.after) {
    place.note({ view: "compare", before: pair.before, after: pair.after });
  }
  const { before, after } = place.state;
  const entries = (paths) => paths.map((path) => [path, path]);
  const groups = [["", [["", "Choose…"]]], ["Runs", entries(runs)], ["Traces", entries(traces)]]
    .filter(([, options]) => options.length);
  const side = (name, current) => {
    const choose = (path) => place.change({ [name.toLowerCase()]: path, case: null });
    return h("label", name, menu(name, groups, current, choose));
  };
  const onclick = () => place.change({ before: after, after: before });
  const body = h(
    "div.stack",
    empty(before && after ? "Comparing…" : "Choose two runs, or two traces."),
  );
  if (before && after) {
    const compared = source.get("compare", { before, after });
    fillLater(body, compared.then((found) => result(found, { index, place })));
  }
  return [
    toolbar(
      side("Before", before),
      h("button", { onclick }, "Swap sides"),
      side("After", after),
      pair && pair.before === before && pair.after === after && note(ORDERS[pair.ordered_by]),
    ),
    body,
  ];
}

function result(comparison, { index, place }) {
  const { cases, gate, skipped, most_changed: mostChanged } = comparison;
  const details = h("div.stack");
  const chosen = () => cases.find((one) => one.label === place.state.case) ?? cases[mostChanged[0]];
  const choose = (one) => {
    place.note({ case: one.label });
    verdicts.redraw();
    fill(details, changes(one)).scrollIntoView({ block: "nearest" });
  };
  const verdicts = verdictTable(comparison, choose, (one) => one === chosen());
  const alone = (side, labels) =>
    notices(
      "warning",
      `${labels.length} cases only ${side}`,
      labels.map((label) => `Only ${side}: ${label}`),
    );
  const named = (path) => (runOf(index, path) ? runName(index, path) : path);
  const bases = new Set(cases.map((one) => one.basis));
  return [
    gate && notices(gate.outcome === "passed" ? "plain" : "problem", null, [
      [`The limit of ${gate.percent}%: ${gate.outcome}.`, ...gate.notes].join(" "),
    ]),
    notices(
      "problem",
      `${skipped.length} files or cases were skipped`,
      skipped.map((one) => `${one.path}: ${one.reason}`),
    ),
    cases.length === 0 ? empty("The two sides have no case in common.") : card(
      cases.every((one) => one.memory_only) ? "Memory snapshots" : "Step time",
      tally(comparison),
      facts({ Before: named(comparison.before), After: named(comparison.after) }),
      intervals(comparison),
      verdicts,
      cases.some((one) => one.spread === "assumed") && note(ASSUMED_SPREAD),
      [...bases].map((basis) => basis && note(COMPARED_TIMES[basis])),
    ),
    alone("before", comparison.only_before),
    alone("after", comparison.only_after),
    fill(details, chosen() && changes(chosen())),
    comparison.notes.map((text) => note(text)),
  ];
}

function verdictTable(comparison, choose, isChosen) {
  const { confidence } = comparison;
  const cell = (one, text) => h("button.link", { onclick: () => choose(one) }, text);
  return table(inOrder(comparison), [
    texts("case", "label", { wide: true, cell }),
    texts("verdict", "verdict", { cell: verdictBadge }),
    numbers("before", (one) => one.before.step_us, f.time),
    numbers("after", (one) => one.after.step_us, f.time),
    numbers("after ÷ before", "ratio", exactly),
    numbers(`${f.percent(confidence)} interval`, (one) => one.interval?.[0], exactly, {
      cell: (one) => one.interval.map(exactly).join(" to "),
    }),
    texts("clock", "basis"),
  ], { isChosen, isOpen: isChosen, page: FEW_CASES });
}

/** Few cases keep their own order. Of many, those that changed most come first. */
function inOrder({ cases, most_changed: mostChanged }) {
  return cases.length > FEW_CASES ? mostChanged.map((place) => cases[place]) : cases;
}

function tally({ cases }) {
  const counts = Object.keys(TONES).map((
    verdict,
  ) => [verdict, cases.filter((one) => one.verdict === verdict).length]);
  const words = counts.filter(([, count]) => count).map(([verdict, count]) =>
    `${count} ${verdict}`
  );
  return cases.length > 1 &&
    words.join(", ") + (cases.length > FEW_CASES ? "; most changed first" : "");
}

function intervals(comparison) {
  const { tolerance } = comparison;
  const cases = inOrder(comparison).slice(0, FEW_CASES).filter((one) => one.ratio);
  if (!cases.length) return null;
  const traces = cases.map(({ ratio, interval, verdict }, row) => {
    const [low, high] = interval ?? [ratio, ratio];
    const color = colour(verdict === "slower" || verdict === "faster" ? verdict : "other");
    const error = {
      array: [high - ratio],
      arrayminus: [ratio - low],
      symmetric: false,
      color,
      width: 0,
      thickness: 3,
    };
    return {
      x: [ratio],
      y: [row],
      mode: "markers",
      marker: { color, size: 10 },
      error_x: error,
      hovertext: exactly(ratio),
      hoverinfo: "text",
    };
  });
  const ends = cases
    .flatMap((one) => one.interval ?? [one.ratio])
    .map((value) => Math.abs(Math.log10(value)));
  const reach = Math.min(Math.max(...ends, 0.08) * 1.1, 3);
  const steps = reach > 1 ? [10, 100] : reach > 0.3 ? [2, 5, 10] : [1.1, 1.25, 1.5, 2];
  const xaxis = axis({
    type: "log",
    range: [-reach, reach],
    tickvals: [1, ...steps, ...steps.map((step) => 1 / step)],
    ticktext: [
      "same",
      ...steps.map((step) => `${step}× slower`),
      ...steps.map((step) => `${step}× faster`),
    ],
  });
  const same = {
    type: "rect",
    x0: 1 - tolerance,
    x1: 1 + tolerance,
    yref: "paper",
    y0: 0,
    y1: 1,
    layer: "below",
  };
  const shapes = [{ ...same, fillcolor: themed("line"), line: { width: 0 } }];
  return chart(cases.length * 28 + 56, traces, {
    xaxis,
    yaxis: rowAxis(cases.map((one) => one.label)),
    shapes,
  });
}

/** An edited line also gives its earlier text. */
function code({ before_text: earlier, before_line: place, text: now }, text) {
  const wasEdited = earlier && now && earlier !== now;
  return [h("code", text), wasEdited && note("was ", place, ": ", h("code", earlier))];
}

function changes(one) {
  const times = (title, noun, rows, ...further) =>
    rows.length > 0 &&
    card(
      title,
      "a step",
      table(
        rows,
        [
          texts(noun, "name", {
            wide: true,
            cell: (row, text) => [row.status !== "changed" && [badge(row.status), " "], text],
          }),
          ...further,
          texts("clock", "clock"),
          numbers("before", "before_us", f.time),
          numbers("after", "after_us", f.time),
          numbers("change", "delta_us", f.signed(f.time), {
            bar: true,
            tint: (row) => direction(row.delta_us),
          }),
        ],
        { page: 8 },
      ),
    );
  const memory = (change) =>
    card(
      "Memory",
      (change.shapes_vary ? "inputs vary in size, so this is partly chance; " : "") +
        (change.measure === "growth"
          ? `growth above the start, on ${change.device}`
          : change.device),
      table(
        [{ ...change, name: change.measure }, ...change.parts],
        [
          texts("part", "name", { wide: true }),
          numbers("before", "before_bytes", f.size),
          numbers("after", "after_bytes", f.size),
          numbers("change", "delta_bytes", f.signed(f.size), {
            bar: true,
            tint: (row) => direction(row.delta_bytes),
          }),
        ],
      ),
    );
  const loops = new Set([one.before, one.after].map((side) => side.loop?.description));
  const remarks = [one.remedy, loops.size === 1 && [...loops][0], ...one.differences, ...one.notes]
    .filter(Boolean);
  return [
    card(
      ["What changed in ", one.label, " ", verdictBadge(one)],
      null,
      remarks.map((text) => note(text)),
    ),
    times("Lines", "line", one.lines, texts("code", "text", { wide: true, cell: code })),
    h(
      "div.columns.pairs",
      times("Phases", "phase", one.phases),
      times("Modules", "module", one.modules),
      times("Operators", "operator", one.operators),
      times("Kernels", "kernel", one.kernels),
      one.memory.map(memory),
    ),
  ];
}
