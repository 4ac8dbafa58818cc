// The Overview's lead: what bounds the step, and the critical path's split.
import { colour } from "./colours.js";
import { fill, h } from "./dom.js";
import * as f from "./format.js";
import { PATH_CAUSES } from "./glossary.js";
import { linkTo } from "./links.js";
import { moduleNames } from "./names.js";
import { placeOf } from "./source.js";
import { numbers, table, texts } from "./table.js";
import { card, choice, note, swatch, toolbar } from "./widgets.js";

const SPLITS = {
  top: ["Events", "event, by its own time"],
  by_line: ["Lines", "line"],
  by_operator: ["Operators", "operator, with its kernels"],
  by_module: ["Modules", "module, without its children"],
  by_phase: ["Phases", "phase"],
};
const ROWS_OF = {
  kernel: "kernel",
  copy: "kernel",
  operator: "operator",
  annotation: "operator",
  runtime: "operator",
  module: "module",
  line: "line",
};

/** `halve` is given the name of an event to try at half its time, where that can be answered. */
export function criticalPath(context, halve) {
  const { trace: { critical_path: path }, place } = context;
  if (!path) return null;
  const causes = Object.entries(path.by_cause_us).filter(([, us]) => us).sort((a, b) =>
    b[1] - a[1]
  );
  const tint = (cause) => colour(`path: ${cause}`);
  const share = ([cause, us]) =>
    h("i", { style: `flex:${us / path.total_us};background:${tint(cause)}`, title: cause });
  const named = ([cause, us]) =>
    h(
      "span",
      swatch(tint(cause)),
      h("abbr", { title: PATH_CAUSES[cause] }, cause),
      " ",
      h("data", { value: us }, `${f.share(us / path.total_us)}, ${f.time(us)}`),
    );
  return card(
    "Critical path",
    "the chain of work that sets the time",
    h("p.lead", path.sentence),
    path.sentence_by_cause_us && note(`The ${path.sentence_path}: ${shares(path)}.`),
    note(
      `As traced, over the ${f.time(path.total_us)} recorded. `,
      h("a", place.link(place.of("timeline")), "See it on the timeline"),
    ),
    h("div.split", causes.map(share)),
    h("div.legend.causes", causes.map(named)),
    largestParts(context, halve),
    path.note && note(f.said(path.note)),
  );
}

/** The split that the sentence goes by. */
function shares({ sentence_by_cause_us: split }) {
  const causes = Object.entries(split).filter(([, us]) => us).sort((a, b) => b[1] - a[1]);
  const whole = causes.reduce((sum, [, us]) => sum + us, 0);
  return causes.map(([cause, us]) => `${cause} ${f.share(us / whole)}`).join(", ");
}

function largestParts({ trace, labels, place }, halve) {
  const { critical_path: path, lines } = trace;
  const named = moduleNames(trace);
  const offered = Object.entries(SPLITS).filter(([key]) => path[key]?.length);
  const element = h("div");
  const code = new Map(lines?.map((row) => [placeOf(row), row.text]));
  const cell = ({ kind, name }, text) =>
    kind in ROWS_OF && linkTo(place, ROWS_OF[kind], name, text);
  const tryIt = ({ kind, name }) =>
    !["gap", "runtime"].includes(kind) &&
    h("button.link", { onclick: () => halve(name), "data-key": name }, "halve it");
  const draw = () => {
    const [key, [, title]] = offered.find(([one]) => one === place.state.split) ?? offered[0];
    const label = ({ kind, name }, i) =>
      kind === "module" ? named(name) : key === "top" ? labels[i] : null;
    const rows = path[key].map((part, i) => ({ ...part, label: label(part, i) }));
    const choose = (split) => draw(place.note({ split }));
    const options = offered.map(([one, [label]]) => [one, label]);
    return fill(
      element,
      toolbar(choice("Split the path by", options, key, choose)),
      table(rows, [
        texts(title, (row) => row.label ?? row.name, { wide: key !== "by_line", cell }),
        texts("code", (row) => row.kind === "line" ? code.get(row.name) : null, {
          wide: true,
          cell: (_, text) => h("span.code", text),
        }),
        numbers("on the path", "us", f.time, { bar: true, scale: path.total_us }),
        numbers("share", (row) => row.us / path.total_us, f.share),
        halve && ["top", "by_operator"].includes(key) &&
        texts("what if", () => "", { cell: tryIt }),
      ], { page: 5 }),
    );
  };
  return offered.length > 0 && draw();
}
