// Asks the job for its report every second, and shows it.

import { showDetail } from "./detail.js";
import { badge, element, fill, meter, part, withData } from "./elements.js";
import { drawGraph, revealSelected } from "./graph.js";
import { showHeader } from "./header.js";
import { STATES, tablesOf, withoutLiveFigures } from "./states.js";
import { bytes, count, percent, rate, rows, span } from "./text.js";

const [PERIOD_MS, TIMEOUT_MS] = [1000, 4000];

const size = (table) => table.files.base_bytes + table.files.log_bytes;

// Each has its title, what it sorts by, and its cell. A narrow screen has the first three.
const COLUMNS = [
  ["Table", (table) => table.name, (table) => element("button", "link", table.name)],
  ["State", (table) => STATES.indexOf(table.state), stateCell],
  ["Lag", (table) => -table.lag_seconds, (table) => span(table.lag_seconds)],
  ["Rows in", (table) => -table.rows_in.rate, (table) => rate(table.rows_in)],
  ["Written", (table) => -rows(table.written), (table) => count(rows(table.written))],
  ["Last commit", (table) => -table.commit_age_seconds, (table) => span(table.commit_age_seconds)],
  ["Size", (table) => -size(table), (table) => bytes(size(table))],
];

const view = { answer: null, answeredAt: 0, isGone: false, table: null, timeline: [], sortBy: 1 };

function stateCell({ state, load }) {
  if (!load) return badge(state);
  const left = load.seconds_left == null ? "" : ` ${span(load.seconds_left)} left`;
  return element("span", "load", meter(load.fraction), percent(load.fraction) + left);
}

function showTables(tables) {
  const heading = ([title], sort) =>
    element("th", "", withData(element("button", sort === view.sortBy ? "link sorted" : "link", title), { sort }));
  fill(part("tables").tHead.rows[0], COLUMNS.map(heading));
  const [wanted, key] = [part("filter").value.toLowerCase(), COLUMNS[view.sortBy][1]];
  const shown = tables.filter((table) => table.name.toLowerCase().includes(wanted));
  shown.sort((a, b) => (key(a) > key(b)) - (key(a) < key(b)));
  const row = (table) => {
    const cells = COLUMNS.map(([, , cell]) => element("td", "", cell(table)));
    const made = element("tr", table.name === view.table ? "selected" : "", ...cells);
    return withData(made, { key: table.name, table: table.name });
  };
  fill(part("tables").tBodies[0], shown.map(row));
}

function showJournal(entries) {
  const line = ({ time, level, message }) =>
    element("li", "", element("time", "faint", new Date(time).toLocaleString()), badge(level), element("span", "", message));
  fill(part("journal"), entries.length ? entries.map(line) : [element("li", "faint", "None so far.")]);
}

// That of the address, or else the first.
function chosenTable(tables) {
  const wanted = new URLSearchParams(location.hash.slice(1)).get("table") ?? view.table;
  return (tables.find((table) => table.name === wanted) ?? tables[0])?.name;
}

function show() {
  document.body.classList.toggle("gone", view.isGone);
  if (!view.answer) return fill(part("verdict"), [badge("stopped", "the job does not answer")]);
  const { job: last, end } = view.answer;
  const job = view.isGone ? withoutLiveFigures(last, end ? "ended" : "unknown") : last;
  const [answer, focused, table] = [{ ...view.answer, job }, document.activeElement, chosenTable(tablesOf(job))];
  const isAnother = table !== view.table;
  if (isAnother) Object.assign(view, { table, timeline: [] });
  showHeader(answer, view.isGone ? (Date.now() - view.answeredAt) / 1000 : null);
  drawGraph(part("graph"), job.dataflows, table);
  showTables(tablesOf(job));
  showDetail(answer, table, view.timeline);
  showJournal(answer.journal);
  // An element that is moved loses the focus.
  if (focused !== document.activeElement) focused?.focus({ preventScroll: true });
  if (isAnother) {
    revealSelected(part("graph"));
    refreshTimeline();
  }
}

async function ask(path) {
  const response = await fetch(`dashboard/${path}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error(response.statusText);
  return response.json();
}

async function refreshTimeline() {
  const { table } = view;
  if (table == null || view.isGone || document.hidden) return;
  const timeline = await ask(`timeline/${encodeURIComponent(table)}`).catch(() => null);
  if (!timeline || table !== view.table) return;
  view.timeline = timeline;
  show();
}

document.addEventListener("click", ({ target }) => {
  const { table, sort } = target.closest("[data-table], [data-sort]")?.dataset ?? {};
  if (sort != null) view.sortBy = Number(sort);
  if (table != null) history.replaceState(null, "", `#${new URLSearchParams({ table })}`);
  if ((sort ?? table) != null) show();
});
window.addEventListener("hashchange", show);
part("filter").addEventListener("input", show);

// The job holds each request for `next` for a second, or until it ends, so that its last words arrive.
for (;;) {
  const answer = await ask(view.answer && !view.isGone ? "next" : "job").catch(() => null);
  if (answer) Object.assign(view, { answer, answeredAt: Date.now() });
  view.isGone = !answer || answer.end != null;
  show();
  refreshTimeline();
  if (view.isGone) await new Promise((resume) => setTimeout(resume, PERIOD_MS));
}
