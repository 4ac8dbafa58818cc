// The allocation over time, its peak, and what that is made of.
import { ranking } from "./bars.js";
import { axis, chart, plain, unitAxis } from "./chart.js";
import { colour, themed } from "./colours.js";
import { busy, fillLater, h } from "./dom.js";
import * as f from "./format.js";
import { ABOVE_START } from "./glossary.js";
import { moduleNames } from "./names.js";
import { outOfMemory } from "./out_of_memory.js";
import { failedAllocations, fragmentation, heldByLine } from "./snapshot.js";
import { lineColumn } from "./source.js";
import { numbers, table, texts } from "./table.js";
import { card, choice, columns, lacking, note, swatch, tiles, toolbar } from "./widgets.js";

const role = (name) => (name === "before" ? "allocated earlier" : name);

export function peakTile({ device, bytes, above_start: aboveStart, reserved_bytes: reserved }) {
  if (aboveStart) return [`Growth on ${device}`, bytes, f.size, "at the peak, above the start"];
  return [`Peak on ${device}`, bytes, f.size, reserved && `${f.size(reserved)} reserved`];
}

export function memory(context) {
  const { trace: { peaks, memory: all, missing, snapshot }, place, getOnce } = context;
  if (!peaks.length) return lacking(missing.memory);
  const top = peaks.find((one) => one.device === place.state.device) ?? peaks[0];
  const { device, above_start: aboveStart } = top;
  const used = all[device];
  const dumped = snapshot?.[device];
  const { step, phase, operator, module, line } = used.peak ?? {};
  const named = moduleNames(context.trace);
  const where = [step && `step ${step}`, phase, operator, named(module), line].filter(Boolean).join(
    ", ",
  );
  const drawn = getOnce("memory").then((curves) => curve(context, top, used, curves));
  const devices = peaks.map((one) => [one.device, one.device]);
  return [
    peaks.length > 1 &&
    toolbar(choice("Device", devices, device, (chosen) => place.change({ device: chosen }))),
    tiles(
      !aboveStart && ["Peak allocation", top.bytes, f.size, "with all that was held before"],
      ["At the start", top.start_bytes, f.size],
      ["Growth to the peak", used.growth_bytes, f.size, "above the start"],
      ["Most reserved", top.reserved_bytes, f.size],
      ["Out-of-memory events", used.out_of_memory_events || null, f.count],
    ),
    outOfMemory(context.trace),
    aboveStart && note(`${ABOVE_START} \`tracekit record\` measures the whole peak.`),
    card(
      `${aboveStart ? "Growth" : "Allocated"} on ${device}`,
      where && `peaks in ${where}`,
      fillLater(h("div"), drawn),
    ),
    dumped
      ? [
        failedAllocations(context, dumped),
        columns(heldByLine(context, dumped), blocks(context, used)),
        fragmentation(dumped),
      ]
      : [
        columns(composition(top, used), blocks(context, used)),
        used.out_of_memory.length > 0 && failures(context, used),
      ],
  ];
}

function curve({ source, get }, top, used, whole) {
  const own = whole.by_device[top.device];
  if (!own) return note("No allocation succeeded on this device, so there is no curve.");
  const [xaxis, us] = unitAxis(f.timeUnit, own.time_us, { fixedrange: false, showgrid: false });
  const [yaxis, bytes] = unitAxis(f.sizeUnit, [top.bytes]);
  const traces = (curves) => [
    ...shading(curves.bands, us),
    ...levels(curves.by_device[top.device], us, bytes),
    peak(top, used.peak, us, bytes),
  ];
  let asked;
  const relayout = async (change) => {
    const [from, to] = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
    if (!source.live || (from == null && !change["xaxis.autorange"])) return;
    const ns = (value) => Math.max(Math.round(value * us * 1000), 0);
    const turn = from == null
      ? Promise.resolve(whole)
      : get("memory", { start: ns(from), end: ns(to) });
    asked = turn;
    const curves = await busy(turn.catch(() => whole));
    if (turn === asked && element.isConnected) {
      window.Plotly.react(element, traces(curves), element.layout);
    }
  };
  const layout = {
    xaxis,
    yaxis: { ...yaxis, overlaying: "y2", tickmode: "auto" },
    yaxis2: axis({ range: [0, 1], visible: false }),
    showlegend: true,
    dragmode: "zoom",
  };
  const element = chart(340, traces(whole), layout, { relayout });
  const thinned = own.events > own.time_us.length &&
    ` Its ${f.count(own.events)} events are thinned, keeping the highs and lows.`;
  const help = own.events
    ? "Drag to zoom, and double-click to see all."
    : "The traced steps allocate and free nothing.";
  return [element, note(help, thinned)];
}

function shading(bands, us) {
  return [...new Set(bands.map((band) => band.phase))].map((phase) => {
    const own = bands.filter((band) => band.phase === phase);
    return {
      name: plain(phase),
      x: own.flatMap((band) =>
        [band.start_us, band.start_us, band.end_us, band.end_us].map((time) => time / us)
      ),
      y: own.flatMap(() => [0, 1, 1, 0]),
      yaxis: "y2",
      mode: "none",
      fill: "toself",
      fillcolor: `${colour(phase)}38`,
      hoverinfo: "skip",
    };
  });
}

function levels(
  { time_us: times, allocated_bytes: allocated, reserved_bytes: reserved },
  us,
  bytes,
) {
  const line = (name, values, style) => ({
    name,
    x: times.map((time) => time / us),
    y: values.map((value) => value / bytes),
    mode: "lines",
    line: { shape: "hv", width: 1.4, ...style },
    hovertext: values.map((value, i) => `${f.size(value)} ${name} at ${f.time(times[i])}`),
    hoverinfo: "text",
  });
  const total = line("allocated", allocated, { color: themed("text") });
  return reserved
    ? [line("reserved", reserved, { color: themed("muted"), dash: "dot" }), total]
    : [total];
}

function peak({ bytes: height, above_start: aboveStart }, where, us, bytes) {
  return {
    x: [(where?.time_us ?? 0) / us],
    y: [height / bytes],
    text: [height == null ? "" : `${aboveStart ? "growth" : "peak"} ${f.size(height)}`],
    mode: "markers+text",
    textposition: where ? "top center" : "top right",
    textfont: { color: themed("text") },
    marker: { color: colour("slower"), size: 9 },
    cliponaxis: false,
    showlegend: false,
    hoverinfo: "skip",
  };
}

function composition({ by_role: parts }, { growth_bytes: growth }) {
  if (!parts) {
    const why = "This trace has no addresses, so its blocks cannot be followed.";
    return growth > 0 && card("At the peak", null, note(why));
  }
  const held = Object.entries(parts)
    .filter(([, size]) => size)
    .sort((a, b) => b[1] - a[1]);
  const tints = new Map(held.map(([name]) => [role(name), colour(name)]));
  const options = { format: f.size, tint: (name) => tints.get(name) };
  return held.length > 0 && card(
    "At the peak",
    "by role",
    ranking(
      held.map(([name, size]) => [role(name), size]),
      options,
    ),
  );
}

function moduleColumn({ trace }) {
  const named = moduleNames(trace);
  return texts("module", (row) => named(row.module), { wide: true });
}

function blocks(context, { largest_blocks: rows }) {
  return (
    rows.length > 0 &&
    card(
      "Largest blocks",
      "alive at the peak",
      table(rows, [
        texts("block", (row) => row.name ?? row.operator ?? "–", { wide: true }),
        moduleColumn(context),
        lineColumn(context),
        texts("role", "role", { cell: (row) => [swatch(colour(row.role)), row.role] }),
        numbers("size", "bytes", f.size),
      ]),
    )
  );
}

function failures(context, { out_of_memory: rows }) {
  return card(
    "Out of memory",
    null,
    table(rows, [
      texts("operator", "operator"),
      texts("phase", "phase"),
      moduleColumn(context),
      lineColumn(context),
      numbers("at", "time_us", f.time),
      numbers("asked for", "requested_bytes", f.size),
      numbers("allocated", "allocated_bytes", f.size),
      numbers("reserved", "reserved_bytes", f.size),
    ]),
  );
}
