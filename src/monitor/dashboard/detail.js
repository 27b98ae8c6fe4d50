// The chosen table: its state, what it reads and what reads it, its files, its timeline, and its dataflow's operators.

import { badge, element, fill, meter, part, say, showFacts, withData } from "./elements.js";
import { inputsOf, nameOf, readersOf, tableId } from "./lineage.js";
import { bytes, count, percent, span } from "./text.js";

// The operators that rows do not pass through.
const ASIDE = ["Compactor", "Cleaner", "Archiver", "Clusterer", "Publisher", "MetadataTable", "IndexBootstrap"];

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

function showLineage(dataflows, table) {
  const [inputs, id] = [inputsOf(dataflows), tableId(table.name)];
  const link = (other) =>
    inputs.has(other) ? withData(element("button", "link", nameOf(other)), { table: nameOf(other) }) : element("span", "", nameOf(other));
  const readers = readersOf(inputs, id).map(link);
  showFacts("lineage", [["Reads", ...inputs.get(id).map(link)], ["Read by", ...(readers.length ? readers : ["no stage"])]]);
}

function showFigures(table, timeline) {
  const { files, kept_state: state } = table;
  const figure = state.lookups.rate ? "rate" : "total";
  const [lookups, misses] = [state.lookups[figure], state.misses[figure]];
  const last = (action) => {
    const found = timeline.find((instant) => instant.action === action && instant.seconds != null);
    return found ? `${span(found.age_seconds)} ago` : "–";
  };
  showFacts("detail-facts", [
    ["Commits", count(table.commits)],
    ["Last took", span(table.commit_seconds)],
    ["Last compaction", last("compaction")],
    ["Last clean", last("clean")],
    ["Stale", count(table.stale)],
    ["Rejected", count(table.rejected)],
    ["Base files", bytes(files.base_bytes)],
    [`${count(files.log_files)} logs`, bytes(files.log_bytes)],
    ["State in memory", bytes(state.memory_bytes)],
    ["State in files", bytes(state.file_bytes)],
    ["State hit rate", lookups ? percent(Math.max(0, 1 - misses / lookups)) : "–"],
    ["Snapshot age", span(state.snapshot_age_seconds)],
  ]);
}

function showSizes({ sizes }, bounds) {
  const column = (slices, at) => {
    const bar = element("span", "bar");
    bar.style.height = `${(48 * slices) / Math.max(1, ...sizes)}px`;
    const label = at < bounds.length ? `≤ ${bytes(bounds[at])}` : "more";
    return element("div", "", slices ? count(slices) : "", bar, element("span", "faint", label));
  };
  fill(part("sizes"), sizes.map(column));
}

// It stands still while someone points at it or has scrolled it.
function showTimeline(table, timeline) {
  const [frame, body] = [part("timeline-view"), part("timeline").tBodies[0]];
  const isRead = frame.matches(":hover") || frame.scrollTop > 0;
  const isPaused = isRead && body.dataset.of === table.name && body.rows.length > 0;
  say("paused", isPaused ? "(paused while you read it)" : "");
  if (isPaused) return;
  const row = ({ instant, action, state, age_seconds, seconds, counts }) => {
    const changes = ["inserts", "updates", "deletes"].map((change) => (counts ? count(counts[change]) : ""));
    const cells = [instant, badge(action), span(age_seconds), seconds == null ? state : span(seconds), ...changes];
    return withData(element("tr", "", ...cells.map((cell) => element("td", "", cell))), { key: `${instant} ${action}` });
  };
  fill(withData(body, { of: table.name }), timeline.map(row));
}

export function showDetail({ job, size_bounds }, name, timeline) {
  const dataflow = job.dataflows.find((one) => one.tables.some((table) => table.name === name));
  const table = dataflow?.tables.find((one) => one.name === name);
  showChain(dataflow);
  part("detail").hidden = !table;
  if (!table) return;
  say("detail-name", table.name);
  fill(part("detail-state"), [badge(table.state)]);
  say("location", table.location);
  say("detail-error", table.error ?? dataflow.reason ?? "");
  showLineage(job.dataflows, table);
  showFigures(table, timeline);
  showSizes(table.files, size_bounds);
  showTimeline(table, timeline);
}
