// Asks the job for its report every second, and shows it.

import { drawGraph } from "./graph.js";
import { bytes, count, element, fill, meter, percent, rate, rows, span, sum } from "./text.js";

const PERIOD_MS = 1000;
const STATES = ["stopped", "retrying", "waiting", "loading", "starting", "running", "ended"];
// The operators that rows do not pass through.
const ASIDE = ["Compactor", "Cleaner", "Archiver", "IndexBootstrap"];

const part = (id) => document.getElementById(id);
const say = (id, text) => fill(part(id), [new Text(text)]);
const size = (table) => table.files.base_bytes + table.files.log_bytes;
const badge = (state, text = state) => element("span", `badge ${state}`, text);

// Each has its title, what it sorts by, and its cell.
const COLUMNS = [
  ["Table", (table) => table.name, (table) => element("button", "link", table.name)],
  ["State", (table) => STATES.indexOf(table.state), stateCell],
  ["Rows in", (table) => -table.rows_in.rate, (table) => rate(table.rows_in)],
  ["Written", (table) => -rows(table.written), (table) => count(rows(table.written))],
  ["Lag", (table) => -table.lag_seconds, (table) => span(table.lag_seconds)],
  ["Last commit", (table) => -table.commit_age_seconds, (table) => span(table.commit_age_seconds)],
  ["Size", (table) => -size(table), (table) => bytes(size(table))],
];

const view = { answer: null, table: null, timeline: [], sortBy: 1 };

function stateCell({ state, load }) {
  if (!load) return badge(state);
  const left = load.seconds_left == null ? "" : ` ${span(load.seconds_left)} left`;
  return element("span", "load", meter(load.fraction), percent(load.fraction) + left);
}

function showFacts(id, facts) {
  fill(part(id), facts.map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value))));
}

function showHeader(job, tables) {
  document.title = `${job.name} · lakerace`;
  say("name", job.name);
  const ailing = [...job.dataflows.filter((one) => one.reason), ...tables.filter((table) => table.error)];
  const problem = (one) => element("p", "", element("b", "", `${one.name}: `), one.reason ?? one.error);
  fill(part("problems"), ailing.map(problem));
  part("problems").hidden = !ailing.length;
  const state = STATES.find((state) => [...tables, ...job.dataflows].some((one) => one.state === state)) ?? "starting";
  fill(part("verdict"), [badge(state, ailing.length ? `${ailing.length} ${state}` : state)]);
  showFacts("totals", [
    ["Tables", tables.length],
    ["Rows in", rate({ rate: sum(tables, (table) => table.rows_in.rate) })],
    ...job.memory.map(([use, held]) => [use.replace("_", " "), bytes(held)]),
    ["Budget", bytes(job.memory_budget)],
    ["Up for", span(job.uptime_seconds)],
  ]);
}

function showTables(tables) {
  const heading = ([title], at) => {
    const button = element("button", at === view.sortBy ? "link sorted" : "link", title);
    button.dataset.sort = at;
    return element("th", "", button);
  };
  fill(part("tables").tHead.rows[0], COLUMNS.map(heading));
  const [wanted, key] = [part("filter").value.toLowerCase(), COLUMNS[view.sortBy][1]];
  const shown = tables.filter((table) => table.name.toLowerCase().includes(wanted));
  shown.sort((a, b) => (key(a) > key(b)) - (key(a) < key(b)));
  const row = (table) => {
    const cells = COLUMNS.map(([, , cell]) => element("td", "", cell(table)));
    const made = element("tr", table.name === view.table ? "selected" : "", ...cells);
    made.dataset.table = table.name;
    return made;
  };
  fill(part("tables").tBodies[0], shown.map(row));
}

function showChain(dataflow) {
  const retained = dataflow?.retained_bytes == null ? "" : `, whose slot retains ${bytes(dataflow.retained_bytes)}`;
  say("chain-title", dataflow ? `Operators of ${dataflow.name}${retained}` : "");
  const step = (name, text, share) =>
    element("li", ASIDE.includes(name) ? "aside" : "", element("b", "", name), element("span", "faint", text), meter(share));
  const operator = ([name, { rate }]) => step(name, rate > 1 ? `${rate.toFixed(1)} threads` : `${percent(rate)} busy`, rate);
  const inOrder = dataflow?.operators.toSorted(([a], [b]) => ASIDE.indexOf(a) - ASIDE.indexOf(b));
  const waiting = dataflow?.backpressure.rate;
  const steps = dataflow && [step("Source", `${percent(waiting)} held back`, waiting), ...inOrder.map(operator)];
  fill(part("chain"), steps ?? []);
}

function showDetail(table, bounds) {
  part("detail").hidden = !table;
  if (!table) return;
  const { files, kept_state: state } = table;
  const figure = state.lookups.rate ? "rate" : "total";
  const [lookups, misses] = [state.lookups[figure], state.misses[figure]];
  say("detail-name", table.name);
  say("location", table.location);
  showFacts("detail-facts", [
    ["Commits", count(table.commits)],
    ["Last took", span(table.commit_seconds)],
    ["Stale", count(table.stale)],
    ["Rejected", count(table.rejected)],
    ["Base files", bytes(files.base_bytes)],
    [`${count(files.log_files)} logs`, bytes(files.log_bytes)],
    ["State in memory", bytes(state.memory_bytes)],
    ["State in files", bytes(state.file_bytes)],
    ["State hit rate", lookups ? percent(Math.max(0, 1 - misses / lookups)) : "–"],
    ["Snapshot age", span(state.snapshot_age_seconds)],
  ]);
  const column = (slices, at) => {
    const bar = element("span", "bar");
    bar.style.height = `${(48 * slices) / Math.max(1, ...files.sizes)}px`;
    const label = at < bounds.length ? `≤ ${bytes(bounds[at])}` : "more";
    return element("div", "", slices ? count(slices) : "", bar, element("span", "faint", label));
  };
  fill(part("sizes"), files.sizes.map(column));
  const row = ({ instant, action, state, age_seconds, seconds, counts }) => {
    const changes = counts ? `+${count(counts.inserts)} ~${count(counts.updates)} −${count(counts.deletes)}` : "";
    const cells = [instant, badge(action), span(age_seconds), seconds == null ? state : span(seconds), changes];
    return element("tr", "", ...cells.map((cell) => element("td", "", cell)));
  };
  fill(part("timeline").tBodies[0], view.timeline.map(row));
}

function showJournal(entries) {
  const line = ({ time, level, message }) =>
    element("li", "", element("time", "faint", new Date(time).toLocaleString()), badge(level), element("span", "", message));
  fill(part("journal"), entries.length ? entries.map(line) : [element("li", "faint", "None so far.")]);
}

function show() {
  if (!view.answer) return;
  const { job, journal, size_bounds } = view.answer;
  const tables = job.dataflows.flatMap((dataflow) => dataflow.tables);
  const table = tables.find((table) => table.name === view.table);
  showHeader(job, tables);
  drawGraph(part("graph"), job.dataflows, view.table);
  showChain(job.dataflows.find((dataflow) => dataflow.tables.includes(table)));
  showTables(tables);
  showDetail(table, size_bounds);
  showJournal(journal);
}

async function ask(path) {
  const response = await fetch(`dashboard/${path}`, { signal: AbortSignal.timeout(10 * PERIOD_MS) });
  if (!response.ok) throw new Error(response.statusText);
  return response.json();
}

async function refresh() {
  try {
    view.answer = await ask("job");
    const names = view.answer.job.dataflows.flatMap((dataflow) => dataflow.tables.map((table) => table.name));
    const table = (view.table = names.includes(view.table) ? view.table : names[0]);
    const timeline = table == null ? [] : await ask(`timeline/${encodeURIComponent(table)}`);
    if (table === view.table) view.timeline = timeline;
  } catch {
    document.body.classList.add("gone");
    return fill(part("verdict"), [badge("stopped", "the job does not answer")]);
  }
  document.body.classList.remove("gone");
  show();
}

document.addEventListener("click", ({ target }) => {
  const { table, sort } = target.closest("[data-table], [data-sort]")?.dataset ?? {};
  if (sort != null) view.sortBy = Number(sort);
  if (table != null && table !== view.table) Object.assign(view, { table, timeline: [] });
  if ((sort ?? table) != null) refresh();
});
part("filter").addEventListener("input", show);

for (;;) {
  if (!document.hidden || !view.answer) await refresh();
  await new Promise((resume) => setTimeout(resume, PERIOD_MS));
}
