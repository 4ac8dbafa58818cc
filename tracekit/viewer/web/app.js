// The frame around the views: tabs, the choice of trace, progress, news and problems.
import { releaseCharts, useCharts } from "./chart.js";
import { aboutComparison, compare } from "./compare.js";
import { busy, fill, fillLater, h } from "./dom.js";
import { counted } from "./format.js";
import { history, ofSameLoop } from "./history.js";
import { kernels } from "./kernels.js";
import { memory } from "./memory.js";
import { modules } from "./modules.js";
import { aboutTrace, runOf } from "./news.js";
import { operators } from "./operators.js";
import { overview, untraced } from "./overview.js";
import { Place } from "./place.js";
import { ranks } from "./ranks.js";
import { nothingToShow, runs } from "./runs.js";
import { source } from "./source.js";
import { timeline } from "./timeline.js";
import { jobOf } from "./timeline_ranks.js";
import { tune } from "./tune.js";
import { watch } from "./watch.js";
import { checkbox, empty, menu, note, notices } from "./widgets.js";

// A view is a function from a context to elements. To add one, list it here.
const OF_ONE_TRACE = { overview, history, source, operators, kernels, modules, memory, timeline };
// For an entry that holds only a history, or only a failed allocation.
const WITHOUT_A_TRACE = { overview, history, memory: overview };
const VIEWS = { runs, ...OF_ONE_TRACE, ranks, compare, tune };

export function start(figures) {
  useCharts(figures.loadCharts);
  new App(figures);
}

class App {
  header = h("header");
  progress = h("div.progress", { role: "status" });
  problems = h("div.problems");
  news = h("div.news", { role: "status" });
  main = h("main");
  footer = h("footer");

  constructor(source) {
    this.source = source;
    this.place = new Place(source.address, () => this.show());
    const { header, progress, problems, news, main, footer } = this;
    fill(window.document.body, header, progress, problems, news, main, footer);
    this.applyTheme();
    source.onTheme(() => this.applyTheme() && this.show());
    if (source.live) this.watcher = watch(source, this);
    else busy(source.get("index").then((index) => this.setIndex(index, false)));
  }

  applyTheme() {
    const theme = this.source.isDark() ? "dark" : "light";
    const { dataset } = window.document.documentElement;
    return dataset.theme !== theme && (dataset.theme = theme);
  }

  /** A view is left alone when traces that it does not show come and go. */
  setIndex(index, loading) {
    Object.assign(this, { index, loading });
    this.showProblems();
    if (this.subject() === this.shown) this.showFrame();
    else this.show();
  }

  get view() {
    const { view } = this.place.state;
    const { traces, scenarios, jobs, tunings, opens_at: opening } = this.index;
    if (Object.hasOwn(VIEWS, view) && (view !== "tune" || tunings.length)) return view;
    if (opening) return opening;
    if (tunings.length && !traces.length && !this.loading) return "tune";
    if (jobs[0]?.ranks.length > 1 && !scenarios.length) return "ranks";
    if (traces.length !== 1 || this.loading) return "runs";
    return traces[0].history && !traces[0].traced ? "history" : "overview";
  }

  get brief() {
    const { index } = this;
    const { trace } = this.place.state;
    // A history stands for its run until the first trace is taken, beside it.
    const folder = trace?.match(/^(.*\/)?history\.json$/) && trace.replace(/[^/]*$/, "");
    const follows = (one) => one.history && one.path.replace(/[^/]*$/, "") === folder;
    if (trace) return index.traces.find((one) => one.path === trace) ?? index.traces.find(follows);
    return index.traces.find((one) => !runOf(index, one.run)?.superseded) ?? index.traces[0];
  }

  /** The job of the chosen trace, so that it stays chosen from view to view. */
  get job() {
    return jobOf(this.index, this.place.state.trace) ?? this.index.jobs[0];
  }

  /** Changes when the view must be drawn again. */
  subject() {
    const { view, brief, index, place: { state } } = this;
    if (view === "compare" && state.before && state.after) {
      const own = (path) => [runOf(index, path)?.unfinished, index.stamps?.[path]];
      return JSON.stringify([index.runs.length, own(state.before), own(state.after)]);
    }
    if (view === "tune") return JSON.stringify(index.tunings);
    if (!(view in OF_ONE_TRACE && brief)) return {};
    return this.versionOf(brief, view in WITHOUT_A_TRACE);
  }

  /** A trace's findings also change as its run takes further traces, and as it ends. */
  versionOf(brief, withItsRun) {
    const { index } = this;
    const ofRun = withItsRun && brief.history && [brief.history, ofSameLoop(index, brief).length];
    return `${brief.path} ${index.stamps?.[brief.path]} ${ofRun}`;
  }

  show() {
    if (!this.index) return;
    const { view, brief, job, place } = this;
    // Written down, the defaults no longer move when other traces come.
    if (view in OF_ONE_TRACE && brief) place.note({ view, trace: brief.path });
    if (view === "ranks" && job && !this.loading && !place.state.trace) {
      place.note({ view, trace: job.per_rank[0].path });
    }
    this.shown = this.subject();
    this.showFrame();
    this.watcher?.lookAgain();
    this.leaving?.abort();
    this.leaving = new AbortController();
    if (this.shownView !== view) {
      fill(this.main);
      window.scrollTo(0, 0);
    }
    this.shownView = view;
    const drawn = () => {
      releaseCharts();
      this.showNews();
    };
    fillLater(this.main, this.content(this.leaving.signal).finally(drawn));
  }

  async content(left) {
    const { source, place, index, view, brief, job } = this;
    const waiting = this.loading || this.watcher?.isBehind();
    const context = { source, place, index, left };
    if (view === "compare") return waiting && !place.state.after ? null : compare(context);
    if (view === "tune") return tune(context);
    if (waiting && (view === "ranks" || !index.traces.length)) return null;
    if (!index.traces.length) return nothingToShow(index);
    if (!(view in OF_ONE_TRACE)) return VIEWS[view]({ ...context, job });
    if (!brief) {
      return !waiting &&
        empty(`There is no trace ${place.state.trace} here. Choose another above.`);
    }
    const get = (route, query) => source.get(route, { trace: brief.path, ...query });
    const subject = this.versionOf(brief, true);
    if (this.page?.subject !== subject) this.page = { subject, answers: new Map() };
    const { answers } = this.page;
    const getOnce = (route) => {
      if (!answers.has(route)) answers.set(route, get(route));
      answers.get(route).catch(() => answers.delete(route));
      return answers.get(route);
    };
    const { summary, module_names: names, ...page } = await getOnce("trace");
    const trace = { ...summary, moduleNames: new Map(Object.entries(names)) };
    const draw = (trace.traced ? VIEWS : WITHOUT_A_TRACE)[view] ?? untraced;
    return !left.aborted && draw({ ...context, trace, ...page, get, getOnce });
  }

  showFrame() {
    const { place, index, view } = this;
    const needs = {
      ranks: index.jobs,
      tune: index.tunings,
      history: index.traces.filter((one) => one.history),
    };
    const offered = Object.keys(VIEWS).filter((name) => needs[name]?.length !== 0);
    const tab = (name) => {
      const state = name in OF_ONE_TRACE && name !== view ? place.asLeft(name) : place.of(name);
      const attributes = { ...place.link(state), "aria-current": name === view && "page" };
      return h("a", attributes, name[0].toUpperCase() + name.slice(1));
    };
    const older = (on) => place.change({ older: on && "1" });
    fill(
      this.header,
      h("b.brand", "tracekit"),
      h("nav", offered.map(tab)),
      view in OF_ONE_TRACE && index.traces.length > 0 && this.traceMenu(),
      view === "runs" && this.source.live && checkbox("Older runs", !!place.state.older, older),
    );
    this.showNews();
  }

  showNews() {
    const { place, index, view } = this;
    const ofJob = view === "ranks" && this.job &&
      (jobOf(index, this.brief?.path) ? this.brief.path : this.job.per_rank[0].path);
    const brief = view in OF_ONE_TRACE ? this.brief : index.traces.find((t) => t.path === ofJob);
    fill(
      this.news,
      brief && aboutTrace(index, place, view, brief),
      view === "compare" && aboutComparison(index, place),
    );
  }

  traceMenu() {
    const groups = new Map(this.brief ? [] : [["", [["", "Choose a trace"]]]]);
    for (const { path, label, run, scenario, rank } of this.index.traces) {
      const text = scenario ? label + (rank == null ? "" : `, process rank ${rank}`) : path;
      const heading = run && run !== "." ? run : "";
      if (!groups.has(heading)) groups.set(heading, []);
      groups.get(heading).push([path, text]);
    }
    const choose = (trace) => {
      // With the focus, the menu would take the timeline's keys.
      if (this.view === "timeline") window.document.activeElement?.blur();
      this.place.go(this.place.of(this.view, { trace }));
    };
    return menu("Trace", groups, this.brief?.path, choose);
  }

  showProblems() {
    const { skipped, left_out: leftOut = [] } = this.index;
    const errors = skipped.filter((one) => one.error).map((one) => `${one.path}: ${one.reason}`);
    const summary = `${counted(errors.length, "file")} could not be read`;
    fill(this.problems, notices("problem", summary, errors, errors.length < 4));
    fill(this.footer, leftOut.length > 0 && note("Left out of this report: ", leftOut.join(" ")));
  }
}
