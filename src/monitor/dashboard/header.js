// The job as a whole: its verdict, its totals and its problems.

import { badge, element, fill, part, say, showFacts } from "./elements.js";
import { isStage } from "./lineage.js";
import { STATES, tablesOf, worstState } from "./states.js";
import { bytes, count, rate, span, sum } from "./text.js";

// The sources and tables that give a reason for their state.
function ailingOf(job) {
  const sources = job.dataflows.filter((dataflow) => dataflow.reason && !dataflow.tables.some((table) => table.error === dataflow.reason));
  return [...sources, ...tablesOf(job).filter((table) => table.error)];
}

// Each is a tone and a text.
function verdictsOf({ job, end, elsewhere, has_begun, is_standing_by }, isGone) {
  if (end) return [end.error ? ["stopped", "the job has failed"] : ["ended", "the job has ended"]];
  if (isGone) return [["stopped", "the job does not answer"]];
  if (is_standing_by) return [["starting", "standing by"]];
  const counted = (state) => [state, ailingOf(job).filter((one) => one.state === state).length];
  const verdicts = STATES.map(counted).filter(([, number]) => number).map(([state, number]) => [state, `${number} ${state}`]);
  if (elsewhere.length) verdicts.push(["stopped", `${elsewhere.length} in other processes`]);
  const state = worstState([...tablesOf(job), ...job.dataflows]) ?? (has_begun ? "running" : "starting");
  return verdicts.length ? verdicts : [[state, state]];
}

function showProblems({ job, end, elsewhere }) {
  const line = (tone, name, text) => element("p", tone, element("b", "", `${name}: `), text);
  const rejecting = tablesOf(job).filter((table) => table.rejected);
  const lines = [
    ...(end?.error ? [line("stopped", "the job", end.error)] : []),
    ...ailingOf(job).map((one) => line(one.state, one.name, one.reason ?? one.error)),
    ...elsewhere.map((text) => line("stopped", "another process", text)),
    ...rejecting.map((table) => line("warning", table.name, `${count(table.rejected)} rejected since the job started`)),
  ];
  fill(part("problems"), lines);
  part("problems").hidden = !lines.length;
}

// `age` is that of the figures, in seconds, once the job has gone.
export function showHeader(answer, age) {
  const [{ job }, isGone] = [answer, age != null];
  const verdicts = verdictsOf(answer, isGone);
  document.title = `${verdicts[0][0] === "running" ? "" : `${verdicts[0][1]} · `}${job.name} · lakerace`;
  say("name", job.name);
  say("age", isGone ? `The figures are ${span(age)} old.` : "");
  fill(part("verdict"), verdicts.map(([tone, text]) => badge(tone, text)));
  showProblems(answer);
  const sources = job.dataflows.filter((dataflow) => !isStage(dataflow));
  showFacts("totals", [
    ["Tables", tablesOf(job).length],
    ["Rows in", rate({ rate: sum(sources, (source) => source.records.rate) })],
    ...job.memory.map(([use, held]) => [use.replace("_", " "), isGone ? "–" : bytes(held)]),
    ["Budget", bytes(job.memory_budget)],
    [isGone ? "Was up for" : "Up for", span(job.uptime_seconds)],
  ]);
}
